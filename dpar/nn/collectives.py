"""Collectives on tensors for the layers and losses in this package."""

import time
from typing import Any

import numpy as np
import torch

from dpar.comm.arrays import buffer_of, empty_like
from dpar.comm.channel import Channel
from dpar.nn.torch_private import is_profiling
from dpar.nn.vectors import Vector, as_vector


class Span:
    """Counts a block as communication, and names it in a profiler trace."""

    def __init__(self, channel: Channel, name: str) -> None:
        self._group = channel.group
        self._record = torch.profiler.record_function(f"dpar: {name}") if is_profiling() else None

    def __enter__(self) -> None:
        if self._record is not None:
            self._record.__enter__()
        self._origin = self._group.communication_s - time.monotonic()

    def __exit__(self, *exception: Any) -> None:
        self._group.communication_s = self._origin + time.monotonic()
        if self._record is not None:
            self._record.__exit__(*exception)


def sum_over_ranks(
    channel: Channel, label: str, mine: Vector, note: int = 0
) -> tuple[list[int], Vector]:
    """`channel.begin`'s notes, and the sum of a contiguous vector, which it may overwrite."""
    with Span(channel, label):
        notes, rows = _begin_with(channel, label, mine, note)
        if rows is not None:
            with np.errstate(all="ignore"):
                return notes, rows.sum(0)
        buffer = buffer_of(mine)
        with channel.scope(buffer.gpu, mine):
            channel.backend_for(buffer.gpu).allreduce(buffer, "sum")
        return notes, mine


def stack_over_ranks(
    channel: Channel, label: str, mine: Vector, note: int = 0
) -> tuple[list[int], Vector]:
    """`channel.begin`'s notes, and every rank's contiguous vector."""
    with Span(channel, label):
        notes, rows = _begin_with(channel, label, mine, note)
        return notes, gather_rows(channel, mine) if rows is None else rows


def gather_rows(channel: Channel, mine: Vector) -> Vector:
    """Stack a contiguous vector over the ranks. The caller has called `channel.begin`."""
    buffer, rows = buffer_of(mine), empty_like(mine, (channel.size, *mine.shape))
    with channel.scope(buffer.gpu, mine):
        channel.backend_for(buffer.gpu).allgather(buffer, buffer_of(rows))
    return rows


def _begin_with(
    channel: Channel, label: str, mine: Vector, note: int
) -> tuple[list[int], np.ndarray | None]:
    """In shared memory a small array travels with the header, which saves a barrier."""
    shm = channel.streaming
    if shm is not None and isinstance(mine, np.ndarray) and shm.post(mine):
        return channel.begin(label, note), shm.posted(mine)
    return channel.begin(label, note), None


class SumOverRanks(torch.autograd.Function):
    """Differentiable to any order: every rank uses the sum, so its adjoint is the same sum."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, channel: Channel, label: str) -> torch.Tensor:
        ctx.channel, ctx.label = channel, label
        mine = as_vector(tensor.clone(memory_format=torch.contiguous_format))
        _, total = sum_over_ranks(channel, f"{label} of {tensor.dtype}{list(tensor.shape)}", mine)
        return torch.as_tensor(total, device=tensor.device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return SumOverRanks.apply(gradient, ctx.channel, f"{ctx.label} backward"), None, None
