"""global_mean: the mean over all ranks' samples, however unevenly they are spread."""

from typing import Any

import numpy as np
import torch

from dpar.comm.group import Group
from dpar.communicator import Communicator, group_of
from dpar.errors import JobError
from dpar.nn.borrowing import Borrowing
from dpar.nn.collectives import SumOverRanks, Vector, sum_in_place, sum_over_ranks
from dpar.nn.logical.ranks import LOOP_OVER_PARTS, LogicalRanks
from dpar.sync.arriving import arriving, note_loss
from dpar.sync.reducer import Reducer

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Whether a total needs a gradient, and its dtype. The result is of the last kind that any rank has.
_KINDS = [(needs_gradient, dtype) for needs_gradient in (False, True) for dtype in _DTYPES]


@torch.compiler.disable
def global_mean(
    total: torch.Tensor | float, count: torch.Tensor | float, comm: Communicator
) -> torch.Tensor:
    """The sum of `total` over the ranks, divided by the sum of `count` (or by 1 if that is 0).

    Collective, and differentiable: after backward, a wrapped optimizer's gradients are those of
    this mean. In a loop over `Parts` it is not collective, and the mean comes after the loop.

    Args:
        total: This rank's sum, usually of its samples' losses. A rank with none may pass 0.
        count: The number of samples or tokens in that sum.
        comm: The ranks.
    """
    group = group_of(comm)
    if not isinstance(total, torch.Tensor):
        total = torch.tensor(total, dtype=torch.float64, device=comm.device)
    if total.is_complex():
        raise TypeError("global_mean takes a real total; pass torch.view_as_real(total)")
    if not total.is_floating_point():
        total = total.double()
    if isinstance(count, torch.Tensor):
        if count.numel() != 1 or count.requires_grad:
            raise ValueError("count must be one number, and cannot require a gradient")
        count = count.reshape(())
    elif not count >= 0:
        raise ValueError(f"count must be 0 or more, not {count}")
    if group.logical_ranks:
        if (in_a_part := group.shared(LogicalRanks).means) is not None:
            return in_a_part.mean(total, count)
        if total.requires_grad and torch.is_grad_enabled():
            raise JobError(f"this loss belongs to no part of a batch. {LOOP_OVER_PARTS}")
    if group.is_plain:
        return total / (count + (count == 0))

    if (borrowing := group.shared(Borrowing)).loans and borrowing.take_into_account(count):
        # Unlike a product with 0, this also clears a NaN.
        total, count = total.masked_fill(total.new_ones((), dtype=torch.bool), 0), 0
    if arriving.is_active:
        note_loss(total)
    # A rank with no samples may hold a constant of any dtype, yet must join backward.
    kind = _KINDS.index((total.requires_grad and torch.is_grad_enabled(), total.dtype))
    mine = _total_and_count(total, count, comm)
    kinds, sums = sum_over_ranks(group, f"global_mean of shape {list(total.shape)}", mine, kind)
    needs_gradient, dtype = _KINDS[kinds.high]
    if needs_gradient and not total.requires_grad:
        total = total.detach().requires_grad_()
    divisor = sums[-1]
    if _may_be_zero(count):
        divisor = divisor + (divisor == 0)
    return _GlobalMean.apply(total, sums[:-1], divisor, dtype, comm.device, group)


def _may_be_zero(count: torch.Tensor | float) -> bool:
    """Reading a tensor to find out would wait for the GPU."""
    return isinstance(count, torch.Tensor) or count == 0


def _total_and_count(
    total: torch.Tensor, count: torch.Tensor | float, comm: Communicator
) -> Vector:
    may_be_empty = _may_be_zero(count)
    if comm.device == "cpu" and not total.ndim and not may_be_empty:
        return np.array([total.item(), count], np.float64)
    mine = torch.empty(total.numel() + 1, dtype=torch.float64, device=comm.device)
    totals, counts = mine[:-1].view(total.shape), mine[-1]
    totals.copy_(total.detach())
    counts.fill_(count)
    if may_be_empty:  # `mean_loss * len(y)` is NaN on an empty batch.
        totals.masked_fill_((counts == 0) & totals.isnan(), 0)
    return mine.numpy() if mine.is_cpu else mine


def _quotient(
    sums: Vector, divisor: Vector, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if isinstance(sums, torch.Tensor):  # One launch divides and casts.
        return torch.div(sums, divisor, out=torch.empty_like(sums, dtype=dtype)).to(device)
    with np.errstate(all="ignore"):
        return torch.as_tensor(sums / divisor, dtype=dtype, device=device)


class _GlobalMean(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        total: torch.Tensor,
        sums: Vector,
        divisor: Vector,
        dtype: torch.dtype,
        device: str,
        group: Group,
    ) -> torch.Tensor:
        ctx.group, ctx.divisor = group, divisor
        ctx.dtype, ctx.device, ctx.rank_device = total.dtype, total.device, device
        return _quotient(sums.reshape(total.shape), divisor, dtype, total.device)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        group = ctx.group
        if torch.is_grad_enabled() and not gradient.requires_grad:
            raise JobError(
                "dpar does not support create_graph=True on a loss from global_mean, whose "
                "gradients are right only once they are averaged over the ranks. For a gradient "
                "penalty, differentiate this rank's own sum instead."
            )
        # This rank must join the gradient exchange even if it reaches no parameter.
        group.shared(Reducer).expect_gradients()
        label = "global_mean backward"
        if torch.is_grad_enabled():
            wide = gradient.to(ctx.rank_device, torch.float64, copy=True)
            result = SumOverRanks.apply(wide, group, label) / ctx.divisor
        else:  # Dividing first makes the copy that the sum needs, in the same launch.
            dtype = torch.float64 if gradient.dtype == torch.float64 else torch.float32
            result = torch.empty(gradient.shape, dtype=dtype, device=ctx.rank_device)
            torch.div(gradient.to(ctx.rank_device, dtype), ctx.divisor, out=result)
            sum_in_place(group, label, result)
        return result.to(ctx.device, ctx.dtype), None, None, None, None, None
