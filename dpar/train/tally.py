"""Totals and counts of the loss and the metrics, over batches and then over ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpar.train.job import Job
from dpar.train.measures import Sums


class Tally:
    """Adds up what `Job.measure` returns."""

    def __init__(self) -> None:
        self._sums: list[Tensor | float] = []

    def add(self, measured: dict[str, Sums]) -> None:
        values = [_for_adding(value) for pair in measured.values() for value in pair]
        self._sums = (
            [a + b for a, b in zip(self._sums, values, strict=True)] if self._sums else values
        )

    def over_ranks(self, job: Job, *extras: Tensor | float) -> list[float]:
        """The sums and then the extras, each added up over the ranks. Collective."""
        sums = self._sums or [0.0] * (2 * len(job.measure_names))
        vector = torch.tensor([float(value) for value in (*sums, *extras)], dtype=torch.float64)
        return job.comm.allreduce(vector).tolist()


def means(names: Sequence[str], sums: Sequence[float], prefix: str) -> dict[str, float | None]:
    """Each measure's total over its count, under `prefix` and its name."""
    pairs = zip(names, sums[::2], sums[1::2], strict=True)
    return {prefix + name: total / count if count else None for name, total, count in pairs}


def _for_adding(value: Tensor | float) -> Tensor | float:
    """A value on a GPU stays there, so that the host need not wait for it yet."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().double() if value.is_cuda else value.item()
