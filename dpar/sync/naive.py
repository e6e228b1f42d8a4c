"""The specification of reducer.py: the same gradients, with nothing done for speed.

dpar never runs this. The tests hold the fast reducer to it, on random backward passes.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class NaiveReducer:
    """Averages the gradients of `parameters`, one at a time, with a Communicator's own methods."""

    def __init__(self, parameters: Iterable[Tensor], comm: Any) -> None:
        self._parameters, self._comm = list(parameters), comm
        self._previous: list[Tensor | None] = [None] * len(self._parameters)

    def average(self) -> None:
        """What a backward pass outside `no_sync()` ends with."""
        for parameter in self._parameters:
            parameter.grad = self._mean(parameter)

    def average_one_step_late(self) -> None:
        """What `step()` begins with under `double_buffering`."""
        means = [self._mean(parameter) for parameter in self._parameters]
        for parameter, previous in zip(self._parameters, self._previous, strict=True):
            parameter.grad = previous
        self._previous = means

    def _mean(self, parameter: Tensor) -> Tensor | None:
        """A missing gradient counts as zero, and stays missing only if it is on every rank."""
        gradient, comm = parameter.grad, self._comm
        if not any(comm.allgather_object(gradient is not None)):
            return None
        mine = torch.zeros_like(parameter) if gradient is None else gradient
        # Widening and dividing before the sum keeps 16-bit gradients in range.
        term = mine.to(torch.promote_types(mine.dtype, torch.float32)) * (1 / comm.size)
        return comm.allreduce(term).to(mine.dtype)
