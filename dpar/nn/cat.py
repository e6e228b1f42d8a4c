"""global_cat: the whole batch on every rank, for losses that couple samples.

The ranks' gradients are averaged, so they are those of the mean of the ranks' losses. Each rank's
loss depends on everyone's rows, so backward sums the gradients of a row over all the ranks.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar.comm.arrays import buffer_of, contiguous, numpy_dtype
from dpar.comm.group import Group
from dpar.communicator import Communicator, group_of
from dpar.errors import JobError, MismatchError
from dpar.nn.batch_norm_function import Layers
from dpar.nn.borrowing import Borrowing
from dpar.nn.collectives import gather_rows
from dpar.nn.fingerprints import fingerprints
from dpar.nn.logical.ranks import LOOP_OVER_PARTS
from dpar.sync.communicating import Communicating
from dpar.sync.reducer import Reducer


class _Call(NamedTuple):
    group: Group
    counts: list[int]  # Each rank's rows.
    number: int  # Tells it from the other calls that one backward pass reaches.


@torch.compiler.disable
def global_cat(tensor: Tensor, comm: Communicator) -> Tensor:
    """Every rank's rows in rank order, which is the order of the global batch.

    Collective, and differentiable: if every rank computes the whole batch's loss from the result, a
    wrapped optimizer's gradients are one process's.

    Args:
        tensor: This rank's rows, of which there may be any number. A rank with none may pass
            `torch.empty(0)`.
        comm: The ranks.
    """
    group = group_of(comm)
    if not (isinstance(tensor, Tensor) and tensor.ndim and tensor.layout is torch.strided):
        raise TypeError(
            "global_cat takes a dense tensor with a row for each sample. For one number, pass "
            "tensor[None] or use global_mean; for other values, use comm.allgather_object."
        )
    group.require_allowed("global_cat")
    if group.is_plain:
        return tensor
    numpy_dtype(tensor.dtype)  # Refuses one that cannot travel.
    if group.shared(Borrowing).take_into_account():
        tensor = tensor[:0]

    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    with Communicating(group, "global_cat"):
        forms_differ = group.begin("global_cat", zlib.crc32(_form(tensor).encode())).differ
        number, notes = group.waiter.sequence, group.gather_notes(2 * len(tensor) + needs_gradient)
    counts, any_needs_gradient = [each // 2 for each in notes], any(each % 2 for each in notes)
    group.shared(Layers).may_get_gathered_rows = True
    if forms_differ:
        tensor = _like_the_others(group, tensor, counts)
    if any_needs_gradient and not needs_gradient:  # This rank must join backward all the same.
        tensor = tensor.detach().requires_grad_()
    return _Gather.apply(tensor, _Call(group, counts, number), _gather)


def attach_gathered(group: Group, row: Tensor, rows: Tensor) -> Tensor:
    """`global_cat(row)`, where the latest collective has already gathered the `rows`."""
    group.shared(Layers).may_get_gathered_rows |= row.ndim > 1
    row = row if row.requires_grad else row.detach().requires_grad_()
    return _Gather.apply(
        row, _Call(group, [1] * group.size, group.waiter.sequence), lambda *_: rows
    )


def _form(tensor: Tensor) -> str:
    return f"rows of {tensor.dtype}{list(tensor.shape[1:])} on {tensor.device.type}"


def _like_the_others(group: Group, tensor: Tensor, counts: list[int]) -> Tensor:
    """Only the ranks that have rows need agree on their form."""
    mine = _form(tensor), tensor.shape[1:], tensor.dtype, tensor.is_cpu
    everyone = group.allgather_object(mine, "global_cat, forms")
    forms = [form for form, count in zip(everyone, counts, strict=True) if count] or everyone[:1]
    if len(set(forms)) > 1:
        fix = "Rows must have one dtype and shape, so pad or pool sequences to one length."
        raise group.mismatch("the tensor for global_cat", [form[0] for form in everyone], fix)
    if len(tensor):
        return tensor
    _, shape, dtype, is_cpu = forms[0]
    device = "cpu" if is_cpu or group.gpu is None else f"cuda:{group.gpu.index}"
    return tensor.reshape(0, *shape).to(device, dtype)


def _gather(mine: Tensor, call: _Call) -> Tensor:
    group, counts = call.group, call.counts
    if not max(counts) * mine.shape[1:].numel():
        return mine.new_empty(sum(counts), *mine.shape[1:])
    with Communicating(group, "global_cat, rows"):
        group.begin("global_cat, rows")
        padded = gather_rows(group, _padded([mine], max(counts), mine.dtype)[0])
    return torch.cat([part[:count] for part, count in zip(padded, counts, strict=True)])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, call: _Call, gather: Callable[..., Tensor]) -> Tensor:
        ctx.call = call
        return gather(mine, call)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        group = ctx.call.group
        if group.logical_ranks:
            raise JobError(f"gathered rows belong to no part of a batch. {LOOP_OVER_PARTS}")
        if torch.is_grad_enabled():
            _require_own_losses(group, gradient)
        # This rank must join the gradient exchange even if it reaches no parameter.
        group.shared(Reducer).expect_gradients()
        return _SumAndScatter.apply(gradient, ctx.call), None, None


def _require_own_losses(group: Group, gradient: Tensor) -> None:
    """A loss that all ranks compute is summed once for each, and nothing here averages it."""
    [mine] = fingerprints([gradient])
    is_shared = not group.check("global_cat backward with create_graph", mine).differ
    if is_shared and group.size > 1 and gradient.any():
        raise JobError(
            "every rank differentiates the same function of gathered rows with create_graph=True, "
            "which would give comm.size times its gradient. For a gradient penalty, have each rank "
            "differentiate the sum over its own samples.",
            on_every_rank=True,
        )


class _SumAndScatter(torch.autograd.Function):
    """The adjoint of `_Gather`, as that is of this."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        group, counts = call.group, call.counts
        wide = torch.promote_types(whole.dtype, torch.float32)
        parts = _padded(whole.split(counts), max(counts), wide)
        mine = torch.empty_like(parts[0])
        with Communicating(group, "global_cat backward"):
            if group.begin("global_cat backward", call.number).differ:
                raise MismatchError(
                    "the ranks' backward passes reach different calls of global_cat or allgather. "
                    "Use each result in the loss on every rank, or detach it on every rank."
                )
            if mine.numel():
                source = buffer_of(parts)
                with group.scope(source.gpu, torch_stream=True):
                    group.backend_for(source.gpu).reduce_scatter(source, buffer_of(mine), "sum")
        return mine[: counts[group.rank]].to(whole.dtype)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(gradient, ctx.call, _gather), None


def _padded(parts: Sequence[Tensor], rows: int, dtype: torch.dtype) -> Tensor:
    """The parts stacked in C order, each filled up to `rows`. Collectives need equal shares."""
    first = parts[0]
    if all(len(part) == rows for part in parts):
        return contiguous(torch.stack(list(parts)).to(dtype))
    result = first.new_zeros(len(parts), rows, *first.shape[1:], dtype=dtype)
    for target, part in zip(result, parts, strict=True):
        target[: len(part)] = part
    return result
