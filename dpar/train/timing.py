"""Splits the steps' time into data, compute and communication, and finds a slow rank."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from dpar import Communicator

Item = TypeVar("Item")

# A rank is slow if it works this much longer than the median of the others.
_SLOW_RATIO, _SLOW_MARGIN_S = 1.5, 0.005


class Split(NamedTuple):
    """Means over the steps and the ranks. Waiting for other ranks counts as communication."""

    data_ms: float
    compute_ms: float
    communication_ms: float
    slow_rank: str | None

    @property
    def step_ms(self) -> float:
        return self.data_ms + self.compute_ms + self.communication_ms


class Stopwatch:
    """Times one pass over a loader."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._data_s = self._communication_s = self._total_s = 0.0
        self.steps = self.samples = 0

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        self._mark = self._now()
        for batch in batches:
            total_s, communication_s = self._lap()
            self._data_s += total_s - communication_s
            yield batch
            self._mark = self._now()  # Reports and checkpoints are no part of a step.

    def step_done(self) -> None:
        self._lap()
        self.steps += 1

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Counts a wait between steps, for work that they left queued on a GPU."""
        self._mark = self._now()
        yield
        self._lap()

    def split(self) -> Split:
        """Collective."""
        compute_s = self._total_s - self._data_s - self._communication_s
        mine = np.array([self._data_s, compute_s, self._communication_s]) / max(1, self.steps)
        ranks = self._comm.allgather(mine)
        data_ms, compute_ms, communication_ms = (1000 * ranks.mean(0)).tolist()
        return Split(data_ms, compute_ms, communication_ms, self._slow_rank(ranks))

    def _slow_rank(self, ranks: np.ndarray) -> str | None:
        if len(ranks) == 1:
            return None
        slowest = int(ranks[:, :2].sum(1).argmax())
        own, usual = ranks[slowest, :2], np.median(np.delete(ranks, slowest, 0)[:, :2], axis=0)
        if own.sum() < _SLOW_RATIO * usual.sum() + _SLOW_MARGIN_S:
            return None
        return (
            f"rank {slowest} on {self._comm.hosts[slowest]} is slow: it works "
            f"{1000 * own.sum():.0f} ms a step and the others {1000 * usual.sum():.0f} ms. "
            f"Most of the difference is in {('data', 'compute')[int((own - usual).argmax())]}."
        )

    def _now(self) -> tuple[float, float]:
        return time.monotonic(), self._comm.communication_s

    def _lap(self) -> tuple[float, float]:
        before, self._mark = self._mark, self._now()
        total_s, communication_s = self._mark[0] - before[0], self._mark[1] - before[1]
        self._total_s += total_s
        self._communication_s += communication_s
        return total_s, communication_s
