"""Turns a rank's part of a global batch into tensors, here or in a worker process."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from dpar.data.empty_batch import empty_batch
from dpar.errors import InputError
from dpar.util.seeding import DataSeeder, random_state_kept

_CONTAINERS = (list, tuple, range, np.ndarray, np.memmap, torch.Tensor, TensorDataset)
_PLAIN_VALUES = (bool, int, float, str, bytes, np.ndarray, np.memmap, torch.Tensor)


class Request(NamedTuple):
    """The samples of one batch."""

    epoch: int
    indices: np.ndarray
    # The batch is to hold no sample, and `indices` only shows what one looks like.
    is_empty: bool


class Fetcher(Dataset[Any]):
    """Reads and collates whole batches of `dataset`, seeding each sample from `seed`."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate, seed
        # Whether samples draw from NumPy's or Python's generator. The first batch shows it.
        self._needs_every_seed: bool | None = None

    def __getitem__(self, request: Request) -> Any:
        try:
            return self._fetch(request)
        except InputError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.

    def _fetch(self, request: Request) -> Any:
        if self._collate is None:
            batch = _take_at_once(self._dataset, request.indices[: 0 if request.is_empty else None])
            if batch is not None:
                return batch
            if not request.is_empty and _only_looks_up(self._dataset):
                samples = [self._dataset[index] for index in request.indices.tolist()]
                # Then nothing can draw, and saving the generators would cost more than the batch.
                if _is_plain(samples[0]):
                    return default_collate(samples)
        collate = self._collate or default_collate
        with random_state_kept():
            if request.is_empty:
                # Read afresh each time, since a collate function may change its samples.
                one, two, three = (self._read(request) for _ in range(3))
                return empty_batch(collate(one), collate(two + three))
            return collate(self._read(request))

    def _read(self, request: Request) -> list[Any]:
        dataset, indices = self._dataset, request.indices.tolist()
        seeder, (*others, last) = DataSeeder(self._seed, request.epoch), indices
        if _only_looks_up(dataset):
            samples = [dataset[index] for index in others]
        elif others and self._needs_every_seed is False:
            samples = self._read_with_torch_seeded(others, seeder)
        else:
            samples = self._read_with_all_seeded(others, seeder)
        seeder.seed(last)  # The collate function draws on from the last sample's seeds.
        return [*samples, dataset[last]]

    def _read_with_all_seeded(self, indices: list[int], seeder: DataSeeder) -> list[Any]:
        samples = []
        for index in indices:
            seeder.seed(index)
            samples.append(self._dataset[index])
            if not self._needs_every_seed:
                self._needs_every_seed = seeder.has_drawn_since(index)
        return samples

    def _read_with_torch_seeded(self, indices: list[int], seeder: DataSeeder) -> list[Any]:
        """Seeding NumPy and Python is most of the loader's cost, and few data sets use them."""
        samples = []
        seeder.seed(indices[0])
        for index in indices:
            seeder.seed_torch(index)
            samples.append(self._dataset[index])
        self._needs_every_seed = seeder.has_drawn_since(indices[0])
        return self._read_with_all_seeded(indices, seeder) if self._needs_every_seed else samples


def runs_no_code_of_the_users(dataset: Any) -> bool:
    """Whether its samples are stored, or come from one of dpar's readers."""
    return _only_looks_up(dataset) or type(dataset).__module__.startswith("dpar.")


def _only_looks_up(dataset: Any) -> bool:
    """Whether reading a sample runs none of the user's code. A subclass could run some."""
    if type(dataset) is Subset:
        return _only_looks_up(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_only_looks_up, dataset.datasets))
    return type(dataset) in _CONTAINERS


def _is_plain(sample: Any) -> bool:
    """Whether collating samples like this one runs none of the user's code, as a lazy one would."""
    if type(sample) in (tuple, list, dict):
        return all(map(_is_plain, sample.values() if type(sample) is dict else sample))
    return type(sample) in _PLAIN_VALUES or isinstance(sample, np.generic)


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
