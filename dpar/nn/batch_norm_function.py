"""Batch normalization by the statistics of the global batch, on torch's native kernels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import InputError
from dpar.nn.collectives import SumOverRanks, stack_over_ranks, sum_over_ranks
from dpar.nn.vectors import Vector, as_tensor, as_vector, full

# Enough neighbouring values to keep a CPU's vector units busy.
_LONG_RUN = 64


class Layers:
    """What the batch-norm layers of one group have in common. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._made = 0
        self.exclusions = 0  # The `excluded_from_batchnorm` blocks that this rank is in.

    def next_number(self) -> int:
        self._made += 1
        return self._made


class _Batch(NamedTuple):
    """The global batch, as one layer sees it."""

    group: Group
    label: str
    values: int
    eps: float
    counts_here: bool
    mean: Tensor
    variance: Tensor
    inverse_std: Tensor


@torch.compiler.disable
def global_batch_norm(
    group: Group,
    name: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """`F.batch_norm` in training mode, with one collective forward and one backward."""
    channels = input.shape[1]
    for tensor in (running_mean, running_var, weight, bias):
        if tensor is not None and tensor.numel() != channels:
            raise ValueError(f"batch norm {name} has {tensor.numel()} channels, not {channels}")
    dtype = torch.promote_types(input.dtype, torch.float32)
    label = f"batch norm {name} ({channels} channels)"
    local_count = 0 if group.shared(Layers).exclusions else input.numel() // channels
    mine = _local_moments(input, dtype, local_count)
    # Counts come from shapes, so they also travel on the host and the GPU is never waited for.
    counts, moments = stack_over_ranks(group, label, mine, local_count)
    count = sum(group.gather_notes(local_count)) if counts.differ else counts.high * group.size
    if count == 1:
        raise InputError(
            f"Expected more than 1 value per channel when training, but batch norm {name} got one "
            "on all ranks together. Drop a last batch of one sample with drop_last."
        )

    with np.errstate(all="ignore"):
        mean, variance = _merged(moments, max(count, 1))
        if count and running_mean is not None and running_var is not None:
            _move_towards(running_mean, mean, momentum)
            _move_towards(running_var, variance * (count / (count - 1)), momentum)
        statistics = [as_tensor(each, dtype) for each in (mean, variance, (variance + eps) ** -0.5)]
    return _Normalize.apply(
        input,
        input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype),
        None if bias is None else bias.to(dtype),
        _Batch(group, label, max(count, 1), eps, local_count > 0, *statistics),
    )


def _local_moments(input: Tensor, dtype: torch.dtype, count: int) -> Vector:
    """Means, variances and counts, each with a row for every equal part of this rank's values."""
    channels = input.shape[1]
    parts = 4 if channels < _LONG_RUN else 1
    mine = full((3, parts, channels), count / parts, input)
    if count:
        values = input.detach()
        if parts > 1 and not count % parts and input.is_cpu and input.stride(1) == 1:
            # The kernel is twice as fast on rows made of several pixels.
            values = values.movedim(1, -1).reshape(-1, parts * channels)
        for row, moment in enumerate(_mean_and_variance(values, dtype, count)):
            mine[row] = as_vector(moment).reshape(-1, channels)
    return mine


def _mean_and_variance(input: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, Tensor]:
    if input.dtype != dtype:
        # Float32 running statistics are what makes the kernel answer in float32.
        unused = input.new_zeros(input.shape[1], dtype=dtype)
        return torch.batch_norm_update_stats(input, unused, unused, 0.0)
    if input.is_cpu and input.stride(1) >= _LONG_RUN and input.is_contiguous():
        # The kernel would add these up one by one, which takes four times as long.
        others = [0, *range(2, input.ndim)]
        mean = input.mean(others)
        return mean, (input - _per_channel(mean, input)).square_().sum(others).div_(count)
    return torch.batch_norm_update_stats(input, None, None, 0.0)


def _merged(moments: Vector, count: int) -> tuple[Vector, Vector]:
    means, variances, shares = moments[:, 0], moments[:, 1], moments[:, 2] / count
    # Merging deviations from the mean avoids the cancellation in E[x²] - E[x]².
    mean = (means * shares).sum((0, 1))
    deviations = means - mean
    return mean, ((variances + deviations * deviations) * shares).sum((0, 1))


def _move_towards(running: Tensor, value: Vector, momentum: float | Tensor) -> None:
    # As in torch's own kernel, this must not count as a change to a tensor saved for backward.
    running = running.data
    if running.dtype in (torch.float32, torch.float64) and not isinstance(momentum, Tensor):
        vector = as_vector(running)
        vector += (value - vector) * momentum
    else:
        running.copy_(torch.lerp(running.double(), as_tensor(value, torch.float64), momentum))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, batch: _Batch
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.batch = batch
        return _normalized(input, weight, bias, batch) if input.numel() else torch.empty_like(input)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        results: tuple[Tensor | None, ...]
        if torch.is_grad_enabled():
            results = _differentiable_backward(gradient, input, weight, ctx.batch)
        else:
            results = _backward(gradient, input, weight, ctx.batch, needed[0])
        kept = (result if need else None for result, need in zip(results, needed, strict=True))
        return *kept, None


def _normalized(input: Tensor, weight: Tensor, bias: Tensor | None, batch: _Batch) -> Tensor:
    statistics = batch.mean, batch.variance
    return torch.native_batch_norm(input, weight, bias, *statistics, False, 0, batch.eps)[0]


def _backward(
    gradient: Tensor, input: Tensor, weight: Tensor, batch: _Batch, input_needs_gradient: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The weight's and bias's gradients stay local: the optimizer wrapper averages them."""
    mean, inverse_std, dtype = batch.mean, batch.inverse_std, weight.dtype
    if batch.counts_here:
        layout = _memory_format(input)
        input, gradient = (each.contiguous(memory_format=layout) for each in (input, gradient))
        _, weight_gradient, bias_gradient = torch.ops.aten.native_batch_norm_backward.default(
            _for_summing(gradient), _for_summing(input), weight, None, None, mean, inverse_std,
            True, batch.eps, [False, True, True],
        )  # fmt: skip
    else:
        weight_gradient, bias_gradient = torch.zeros_like(weight), torch.zeros_like(weight)
    if not input_needs_gradient:
        return None, weight_gradient, bias_gradient

    mine = as_vector(torch.stack((weight_gradient, bias_gradient)))
    _, sums = sum_over_ranks(batch.group, f"{batch.label} backward, {dtype}", mine)
    if not batch.counts_here:
        return torch.zeros_like(input), weight_gradient, bias_gradient

    if input.is_cuda:
        projection, shift = sums.div_(batch.values)
        # The kernel would divide by a 32-bit count, so it gets means and a count of one.
        one = input.new_ones(1, dtype=torch.int32)
        result = torch.batch_norm_backward_elemt(
            gradient, input, mean, inverse_std, weight, shift, projection / inverse_std, one
        )
    else:
        # The CPU has no such kernel, but the part that depends on the input is a normalization.
        with np.errstate(all="ignore"):
            scale = as_vector(weight) * as_vector(inverse_std)
            slope, offset = (as_tensor(each, dtype) for each in sums * (scale / -batch.values))
        result = _normalized(input, slope, offset, batch)
        result.addcmul_(gradient, as_tensor(_per_channel(scale, input), dtype))
    return result, weight_gradient, bias_gradient


def _for_summing(tensor: Tensor) -> Tensor:
    """Of CUDA's kernels for 16 bits, only the channels-last one keeps its sums in float32."""
    if tensor.is_cpu or tensor.itemsize > 2:
        return tensor
    return tensor.movedim(1, -1).contiguous().flatten(0, -2)


def _differentiable_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, batch: _Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """The same result from ordinary operations, for gradient penalties and the like."""
    others = [0, *range(2, input.ndim)]

    def batch_mean(values: Tensor) -> Tensor:
        local = values.sum(others, keepdim=True) * batch.counts_here
        return SumOverRanks.apply(local, batch.group, f"{batch.label} moment") / batch.values

    values, gradient = input.to(weight.dtype), gradient.to(weight.dtype)
    centred = values - batch_mean(values)
    inverse_std = (batch_mean(centred.square()) + batch.eps).rsqrt()
    normalized = centred * inverse_std
    product = gradient * normalized
    result = gradient - batch_mean(gradient) - normalized * batch_mean(product)
    result = result * (_per_channel(weight, input) * inverse_std * batch.counts_here)
    return result.to(input.dtype), product.sum(others), gradient.sum(others)


def _per_channel(vector: Vector, like: Tensor) -> Vector:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _memory_format(tensor: Tensor) -> torch.memory_format:
    for layout in (torch.channels_last, torch.channels_last_3d):
        if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
            return layout
    return torch.contiguous_format
