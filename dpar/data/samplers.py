"""The order of an ordinary one-process sampler or batch sampler."""

import operator
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from dpar.communicator import Communicator
from dpar.data.checksums import checksum_of
from dpar.data.drawn import DrawnOrder
from dpar.data.order import Cutting, Place, batches_after, selection_of


class SamplerOrder(DrawnOrder):
    """A batch sampler's if `cutting` has no batch size."""

    def __init__(self, sampler: Any, dataset: Any, cutting: Cutting, comm: Communicator) -> None:
        kind = "sampler" if cutting.batch_size else "batch_sampler"
        if not isinstance(sampler, Iterable):
            raise TypeError(f"{kind} must be iterable, which a {type(sampler).__name__} is not")
        self._layers = [sampler]
        while isinstance(inner := getattr(self._layers[-1], "sampler", None), Iterable):
            self._layers.append(inner)
        if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in self._layers):
            raise ValueError(
                "a DistributedSampler gives one rank's samples, but create_loader shares each "
                "batch among the ranks itself. Pass shuffle=True, or the sampler of one process."
            )
        super().__init__(kind, sampler, cutting, comm, dataset)
        self._selection = selection_of(dataset)
        self._needs_history &= not all(map(_has_no_memory, self._layers))

    def settings(self) -> dict[str, Any]:
        return {"order": self._kind}

    def length(self, round: int) -> int:
        self._set_epoch(round)  # It may decide how many batches there are.
        return super().length(round)

    def set_aside(self, place: Place) -> Place:
        """Draws the rest now, so that the rounds use the sampler's generator in turn."""
        if self.cutting.batches_per_epoch is None and isinstance(self._source, Sized):
            with suppress(Exception):  # A place keeps it, for when that batch is asked for.
                deque(islice(batches_after(place), 2 * self.length(place.batch.round)), maxlen=0)
        return place

    def _set_epoch(self, round: int) -> None:
        for layer in self._layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(round)
                return

    def _take(self, items: Iterator[Any]) -> Any:
        if self.cutting.batch_size:
            return _as_keys(list(islice(items, self.cutting.batch_size)))
        for batch in items:
            if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
                raise TypeError(
                    f"a batch_sampler must yield lists of indices, but this one gave {batch!r}. "
                    "Pass it as sampler, with a batch_size."
                )
            if keys := batch.tolist() if hasattr(batch, "tolist") else list(batch):
                return _as_keys(keys)
        return ()

    def _checksum(self, keys: Any) -> int:
        return zlib.crc32(keys.data) if isinstance(keys, np.ndarray) else checksum_of(keys)

    def _provenance(self) -> str:
        return (
            f"from a {self._kind}{self._selection}, which must be built alike on every rank and "
            "make no unseeded generator"
        )


def _has_no_memory(sampler: Any) -> bool:
    """Apart from its generator. A subclass of one of torch's may have."""
    kind = type(sampler)
    return kind in (list, tuple, range, np.ndarray) or kind.__module__.startswith("torch.")


def _as_keys(keys: list[Any]) -> Any:
    """An array if they are integers. A data set may also take other keys, such as tuples."""
    try:
        return np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except (TypeError, OverflowError):
        return keys
