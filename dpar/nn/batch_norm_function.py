"""Batch normalization by the statistics of the global batch: its collectives and its autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar.comm.arrays import gpu_of
from dpar.comm.group import Group
from dpar.errors import InputError
from dpar.nn.batch_norm_cpu import CpuPasses
from dpar.nn.batch_norm_cuda import CudaPasses
from dpar.nn.batch_norm_passes import Passes, Tracking
from dpar.nn.borrowing import Borrowing
from dpar.nn.collectives import SumOverRanks, sum_over_ranks
from dpar.nn.fingerprints import fingerprints
from dpar.sync.arriving import used_here
from dpar.util.text import warn

_EXAMINED = "_dpar_input_was_examined"


class Layers:
    """What the batch-norm layers of one group have in common. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._made = 0
        self.exclusions = 0  # The `excluded_from_batchnorm` blocks that this rank is in.
        self.may_get_gathered_rows = False  # `global_cat` has run.

    def next_number(self) -> int:
        self._made += 1
        return self._made


class _Call(NamedTuple):
    """One call of one layer."""

    group: Group
    name: str
    label: str
    dtype: torch.dtype  # Of the statistics.
    values: int  # How many this rank has in each channel, or 0 if it is excluded.
    eps: float
    passes: Passes


@torch.compiler.disable
def global_batch_norm(
    group: Group,
    name: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | None,
    eps: float,
    batches: Tensor | None = None,
) -> Tensor:
    """`F.batch_norm` in training mode, with one collective forward and one backward.

    It adds 1 to `batches`, and a `momentum` of None stands for the reciprocal of that count.
    """
    channels, device = input.shape[1], input.device
    for tensor in (running_mean, running_var, weight, bias):
        if tensor is not None and tensor.numel() != channels:
            raise ValueError(f"batch norm {name} has {tensor.numel()} channels, not {channels}")
    # The GPU's kernels get bare addresses, so nothing else would notice.
    for tensor in (running_mean, running_var, weight, bias, batches):
        if tensor is not None and tensor.device != device:
            raise RuntimeError(f"batch norm {name} is on {tensor.device}, its input on {device}")
    if running_mean is None or running_var is None:
        running_mean = running_var = None
    elif group.shared(Layers).may_get_gathered_rows and _EXAMINED not in vars(running_var):
        vars(running_var)[_EXAMINED] = True  # Unlike its name, this belongs to one layer alone.
        _warn_of_a_gathered_batch(group, name, input)
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    label = f"batch norm {name} ({channels} channels, {dtype})"
    is_excluded = group.shared(Layers).exclusions or group.shared(Borrowing).is_borrowed
    count = 0 if is_excluded else input.numel() // channels
    passes: Passes
    if gpu_of(input) is None:
        passes = CpuPasses(input, dtype, count, eps)
    else:
        passes = CudaPasses(group, input, dtype, count, eps)
    call = _Call(group, name, label, dtype, count, eps, passes)
    momentum = None if momentum is None else float(momentum)
    tracking = Tracking(running_mean, running_var, batches, momentum)
    weight, bias = used_here(weight), used_here(bias)
    return _BatchNorm.apply(input, weight, bias, call, tracking)


def _warn_of_a_gathered_batch(group: Group, name: str, input: Tensor) -> None:
    """Each row would count once for each rank, which shows in the unbiased variance alone."""
    [mine] = fingerprints([input])
    if not group.check(f"batch norm {name}, first input", mine).differ and group.size > 1:
        warn(
            f"batch norm {name} has the same input on every rank, as it does after global_cat, so "
            "its running_var is not one process's. Put it before global_cat, or leave it out of "
            "convert_batchnorm."
        )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        call: _Call,
        tracking: Tracking,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.call = call
        mine = call.passes.moments(input, tracking)
        counts, sums = sum_over_ranks(call.group, call.label, mine, call.values)
        # Only now can the total be 1. It is in `sums` too, but reading it would wait for the GPU.
        if counts.high == 1 and (counts.low == 0 or call.group.size == 1):
            _refuse_a_single_value(call)
        return call.passes.normalize(input, weight, bias, sums, tracking)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        results: tuple[Tensor | None, ...]
        if torch.is_grad_enabled():
            results = _differentiable_backward(gradient, input, weight, ctx.call)
        else:
            results = _backward(gradient, input, ctx.call, needed[0])
        kept = (result if need else None for result, need in zip(results, needed, strict=True))
        return *kept, None, None


def _refuse_a_single_value(call: _Call) -> None:
    with call.group.guard:
        counts = call.group.gather_notes(call.values)
    if sum(counts) == 1:
        raise InputError(
            f"Expected more than 1 value per channel when training, but batch norm {call.name} got "
            "one on all ranks together. Drop a last batch of one sample with drop_last."
        )


def _backward(
    gradient: Tensor, input: Tensor, call: _Call, input_needs_gradient: bool
) -> tuple[Tensor | None, ...]:
    """The weight's and bias's gradients stay local: the optimizer wrapper averages them."""
    gradient, input = call.passes.prepared(gradient, input)
    mine, *of_parameters = call.passes.gradient_sums(gradient, input)
    if not input_needs_gradient:
        return None, *of_parameters
    _, sums = sum_over_ranks(call.group, f"{call.label} backward", mine)
    if not call.values:
        return torch.zeros_like(input), *of_parameters
    return call.passes.input_gradient(gradient, input, sums), *of_parameters


def _differentiable_backward(
    gradient: Tensor, input: Tensor, weight: Tensor | None, call: _Call
) -> tuple[Tensor, Tensor, Tensor]:
    """The same result from ordinary operations, for gradient penalties and the like."""
    others, counts_here = [0, *range(2, input.ndim)], call.values > 0
    count = call.passes.global_count()

    def batch_mean(values: Tensor) -> Tensor:
        local = values.sum(others, keepdim=True) * counts_here
        return SumOverRanks.apply(local, call.group, f"{call.label} moment") / count

    values, gradient = input.to(call.dtype), gradient.to(call.dtype)
    centred = values - batch_mean(values)
    scale = (batch_mean(centred.square()) + call.eps).rsqrt()
    normalized = centred * scale
    product = gradient * normalized
    result = gradient - batch_mean(gradient) - normalized * batch_mean(product)
    if weight is not None:
        scale = scale * weight.to(call.dtype).reshape(scale.shape)
    result = result * (scale * counts_here)
    return result.to(input.dtype), product.sum(others), gradient.sum(others)
