"""The order of an ordinary one-process sampler or batch sampler."""

import operator
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from dpar.communicator import Communicator
from dpar.data.drawn import DrawnOrder, checksum_of
from dpar.data.order import Batch, Cutting, selection_of


class SamplerOrder(DrawnOrder):
    """A batch sampler's if `cutting` has no batch size.

    A sampler may carry state from one round to the next, such as a list that it shuffles in place.
    Indices are cheap to draw, so a resumed job draws those of the earlier rounds again.
    """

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
        self._has_memory = not all(map(_has_no_memory, self._layers))
        self._history: list[list[int]] = []  # Each round that was opened, and the draws from it.
        self._latest: Iterator[Batch] = iter(())

    def settings(self) -> dict[str, Any]:
        return {"order": self._kind}

    def _snapshot(self) -> dict[str, Any]:
        return {**super()._snapshot(), "history": [list(each) for each in self._history]}

    def _return_to(self, snapshot: dict[str, Any]) -> None:
        opened = len(self._history)
        for index, (round, draws) in enumerate(snapshot["history"], 1):
            if index > opened:
                self._draw(round, 0, {})
            if index >= opened:
                deque(islice(self._latest, max(draws - self._history[-1][1], 0)), maxlen=0)
        super()._return_to(snapshot)

    def _draw(self, round: int, done: int, start: dict[str, Any]) -> Iterator[Batch]:
        batches = super()._draw(round, done, start)
        if self._has_memory:
            self._history.append([round, 0])
            batches = self._latest = _counted(batches, self._history[-1])
        return batches

    def _open(self, round: int) -> Iterator[Any]:
        for layer in self._layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(round)
                break
        return iter(self._source)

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


def _counted(batches: Iterator[Batch], record: list[int]) -> Iterator[Batch]:
    for batch in batches:
        record[1] += 1
        yield batch
    record[1] += 1  # The draw that finds the end runs the last lines of a generator.


def _as_keys(keys: list[Any]) -> Any:
    """An array if they are integers. A data set may also take other keys, such as tuples."""
    try:
        return np.fromiter(map(operator.index, keys), np.int64, len(keys))
    except (TypeError, OverflowError):
        return keys
