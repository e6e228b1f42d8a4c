"""Collectives on tensors for the layers and losses in this package."""

from typing import Any

import numpy as np
import torch

from dpar.comm.arrays import buffer_of, empty_like
from dpar.comm.group import Group, Notes
from dpar.nn.vectors import Vector, as_vector
from dpar.sync.communicating import Communicating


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
        with group.scope(buffer.gpu, torch_stream=True):
            group.backend_for(buffer.gpu).allreduce(buffer, "sum")
        return notes, mine


def sum_of_copies(group: Group, label: str, copy: torch.Tensor) -> Vector:
    """The sum of a contiguous tensor, which it may overwrite. Ranks compare shapes and dtypes."""
    return sum_over_ranks(group, f"{label} of {copy.dtype}{list(copy.shape)}", as_vector(copy))[1]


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
        total = sum_of_copies(group, label, tensor.clone(memory_format=torch.contiguous_format))
        return torch.as_tensor(total, device=tensor.device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return SumOverRanks.apply(gradient, ctx.group, f"{ctx.label} backward"), None, None
