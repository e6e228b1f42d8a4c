"""Batch normalization by the statistics of the global batch: its collectives and its autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpar.comm.group import Group
from dpar.nn.batch_norm_cpu import CpuPasses
from dpar.nn.batch_norm_cuda import CudaPasses
from dpar.nn.batch_norm_passes import Call, Passes, Tracking
from dpar.nn.borrowing import Borrowing
from dpar.nn.collectives import SumOverRanks
from dpar.nn.fingerprints import fingerprints
from dpar.sync.arriving import arriving, used_here

_BEGAN_GATHERED = "_dpar_first_input_was_gathered"


class Layers:
    """What the batch-norm layers of one group have in common. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._made, self.borrowing = 0, group.shared(Borrowing)
        self.exclusions = 0  # The `excluded_from_batchnorm` blocks that this rank is in.
        self.may_get_gathered_rows = False  # `global_cat` or a differentiable `allgather` has run.

    def next_number(self) -> int:
        self._made += 1
        return self._made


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
    channels, device, layers = input.shape[1], input.device, group.shared(Layers)
    # The GPU's kernels get bare addresses, so nothing else would notice.
    for tensor in (running_mean, running_var, weight, bias, batches):
        if tensor is None:
            continue
        if tensor is not batches and tensor.shape != (channels,) and tensor.numel() != channels:
            raise ValueError(f"batch norm {name} has {tensor.numel()} channels, not {channels}")
        if tensor.device != device:
            raise RuntimeError(f"batch norm {name} is on {tensor.device}, its input on {device}")
    if running_mean is None or running_var is None:
        running_mean = running_var = None
    elif layers.may_get_gathered_rows and _is_gathered(group, name, input, running_var):
        # All ranks together hold each row several times, which would bias the running variance.
        _track_alone(input, Tracking(running_mean, running_var, batches, momentum))
        running_mean = running_var = batches = None
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    label = f"batch norm {name} ({channels} channels, {dtype})"
    is_excluded = layers.exclusions or (layers.borrowing.loans and layers.borrowing.is_borrowed)
    call = Call(group, label, dtype, 0 if is_excluded else input.numel() // channels, eps)
    if call.values < 2:
        group.count_values(label, call.values)
    passes = (CpuPasses if input.is_cpu else CudaPasses)(call, input)
    momentum = None if momentum is None else float(momentum)
    tracking = Tracking(running_mean, running_var, batches, momentum)
    if arriving.on_trial:
        weight, bias = used_here(weight), used_here(bias)
    return _BatchNorm.apply(input, weight, bias, call, passes, tracking)


def _is_gathered(group: Group, name: str, input: Tensor, running_var: Tensor) -> bool:
    """Whether all ranks have the same rows. A layer whose first input differed stops asking."""
    notes = vars(running_var)  # Unlike its name, this belongs to one layer alone.
    if not notes.get(_BEGAN_GATHERED, True):
        return False
    [mine] = fingerprints([input])
    is_same = not group.check(f"batch norm {name}, comparing inputs", mine).differ
    # A constant that is repeated for each sample is the same everywhere too.
    notes.setdefault(_BEGAN_GATHERED, is_same and bool((input != input[:1]).any()))
    return is_same and notes[_BEGAN_GATHERED]


@torch.no_grad()
def _track_alone(input: Tensor, tracking: Tracking) -> None:
    """Update the running statistics from this rank's input, as torch's own layer does."""
    mean, variance, batches, momentum = tracking
    assert variance is not None
    if batches is not None:
        batches.add_(1)
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / batches.item()
    F.batch_norm(input.to(variance.dtype), mean, variance, training=True, momentum=momentum)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        call: Call,
        passes: Passes,
        tracking: Tracking,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.call, ctx.passes = call, passes
        return passes.forward(input, weight, bias, tracking)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The weight's and bias's gradients stay local: the optimizer wrapper averages them."""
        input, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        if torch.is_grad_enabled():
            results = _differentiable_backward(gradient, input, weight, ctx.call, ctx.passes)
        else:
            results = ctx.passes.backward(gradient, input, of_input=needed[0])
        kept = [result if need else None for result, need in zip(results, needed, strict=False)]
        return *kept, None, None, None


def _differentiable_backward(
    gradient: Tensor, input: Tensor, weight: Tensor | None, call: Call, passes: Passes
) -> tuple[Tensor, Tensor, Tensor]:
    """The same result from ordinary operations, for gradient penalties and the like."""
    others, counts_here = [0, *range(2, input.ndim)], call.values > 0
    count = passes.global_count()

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
