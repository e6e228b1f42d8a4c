"""Collectives on tensors for the layers and losses in this package."""

import time
from typing import Any

import torch

from dpar.comm.arrays import buffer_of
from dpar.comm.channel import Channel
from dpar.nn.torch_private import is_profiling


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


def sum_in_place(channel: Channel, tensor: torch.Tensor) -> None:
    """Sum a contiguous tensor over the ranks. The caller has called `channel.begin`."""
    buffer = buffer_of(tensor)
    with Span(channel, channel.group.collective), channel.scope(buffer.gpu, tensor):
        channel.backend_for(buffer.gpu).allreduce(buffer, "sum")


def gather_rows(channel: Channel, tensor: torch.Tensor) -> torch.Tensor:
    """Stack a contiguous tensor over the ranks. The caller has called `channel.begin`."""
    buffer, rows = buffer_of(tensor), tensor.new_empty((channel.size, *tensor.shape))
    with Span(channel, channel.group.collective), channel.scope(buffer.gpu, tensor):
        channel.backend_for(buffer.gpu).allgather(buffer, buffer_of(rows))
    return rows


class SumOverRanks(torch.autograd.Function):
    """Differentiable to any order: every rank uses the sum, so its adjoint is the same sum."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, channel: Channel, label: str) -> torch.Tensor:
        ctx.channel, ctx.label = channel, label
        total = tensor.clone(memory_format=torch.contiguous_format)
        channel.begin(f"{label} of {total.dtype}{list(total.shape)}")
        sum_in_place(channel, total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return SumOverRanks.apply(gradient, ctx.channel, f"{ctx.label} backward"), None, None
