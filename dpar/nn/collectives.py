"""Collectives on tensors for the layers and losses in this package."""

from typing import Any

import numpy as np
import torch

from dpar.comm.arrays import buffer_of, empty_like
from dpar.comm.group import Group, Notes
from dpar.sync.communicating import Communicating, current_stream

# A few numbers for each channel or loss. On the host that is a NumPy array, since a torch call
# costs several times as much, and on a GPU a tensor. Operators and indexing serve both.
Vector = Any


def sum_over_ranks(group: Group, label: str, mine: Vector, note: int = 0) -> tuple[Notes, Vector]:
    """`group.begin`'s notes, and the sum of a contiguous vector, which it may overwrite."""
    with Communicating(group, label):
        shm, detours = group.shm, group.detours
        # In shared memory a small array travels with the check, which saves a barrier.
        if shm is not None and isinstance(mine, np.ndarray) and shm.post(mine):
            notes = group.begin(label, note)
            if group.detours == detours:
                with np.errstate(all="ignore"):
                    return notes, np.add.reduce(shm.posted(mine))
        else:
            notes = group.begin(label, note)
        buffer = buffer_of(mine)
        if buffer.gpu is None:
            group.host.allreduce(buffer, "sum")
        else:
            group.sum_on_gpu(buffer, current_stream(group))
        return notes, mine


def sum_in_place(group: Group, label: str, tensor: torch.Tensor) -> None:
    """Of a contiguous tensor, in a call that steps repeat. Ranks compare shapes and dtypes."""
    label = f"{label} of {tensor.dtype}{list(tensor.shape)}"
    if tensor.is_cpu:
        array = tensor.numpy(force=True)
        array[...] = sum_over_ranks(group, label, array)[1]
    else:
        with Communicating(group, label):
            group.sum_routinely(label, buffer_of(tensor), current_stream(group))


def gather_rows(group: Group, mine: Vector) -> Vector:
    """Stack a contiguous vector over the ranks. The caller has called `group.begin`."""
    buffer, rows = buffer_of(mine), empty_like(mine, (group.size, *mine.shape))
    with group.scope(buffer.gpu, torch_stream=True):
        group.backend_for(buffer.gpu).allgather(buffer, buffer_of(rows))
    return rows


class SumOverRanks(torch.autograd.Function):
    """Differentiable to any order: every rank uses the sum, so its adjoint is the same sum."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Group, label: str) -> torch.Tensor:
        ctx.group, ctx.label = group, label
        total = tensor.clone(memory_format=torch.contiguous_format)
        sum_in_place(group, label, total)
        return total

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return SumOverRanks.apply(gradient, ctx.group, f"{ctx.label} backward"), None, None
