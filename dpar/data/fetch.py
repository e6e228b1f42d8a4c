"""Turns a rank's share of a global batch into tensors, here or in a worker process."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from dpar.data.empty_batch import empty_batch
from dpar.data.seeding import random_state_kept, seed_everything
from dpar.errors import InputError


class Share(NamedTuple):
    epoch: int
    indices: np.ndarray
    # If this rank has no sample, `indices` holds another rank's, to show what a batch looks like.
    borrowed: bool


class Fetcher(Dataset[Any]):
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int, stand_ins: bool
    ) -> None:
        self._dataset, self._collate, self._seed = dataset, collate, seed
        self._stand_ins = stand_ins

    def __getitem__(self, share: Share) -> Any:
        try:
            return self._fetch(share)
        except InputError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.

    def _fetch(self, share: Share) -> Any:
        empty = share.borrowed and not self._stand_ins
        if self._collate is None:
            batch = _take_at_once(self._dataset, share.indices[: 0 if empty else None])
            if batch is not None:
                return batch
        collate = self._collate or default_collate
        with random_state_kept():
            if empty:  # Read afresh each time, since a collate function may change its samples.
                one, two, three = (self._read(share) for _ in range(3))
                return empty_batch(collate(one), collate(two + three))
            return collate(self._read(share))

    def _read(self, share: Share) -> list[Any]:
        samples = []
        for index in share.indices.tolist():
            seed_everything(self._seed, share.epoch, index)
            samples.append(self._dataset[index])
        return samples


def _take_at_once(dataset: Any, indices: np.ndarray) -> Any:
    """The batch, if `dataset` is known to hold no randomness; else None."""
    if type(dataset) is TensorDataset:
        rows = torch.from_numpy(indices)
        return [tensor[rows] for tensor in dataset.tensors]
    if type(dataset) is Subset and type(dataset.dataset) in (TensorDataset, Subset):
        inner = np.array([dataset.indices[index] for index in indices.tolist()], np.int64)
        return _take_at_once(dataset.dataset, inner)
    if type(dataset).__module__.startswith("dpar.") and getattr(dataset, "take_batch", None):
        return dataset.take_batch(indices)
    return None
