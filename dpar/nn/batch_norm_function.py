"""Batch normalization by the statistics of the global batch, on torch's native kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar.comm.channel import Channel
from dpar.errors import InputError
from dpar.nn.collectives import SumOverRanks, gather_rows, sum_in_place


class _Batch(NamedTuple):
    """The global batch, as one layer sees it."""

    channel: Channel
    label: str
    values: int
    eps: float
    counts_here: bool


@torch.compiler.disable
def global_batch_norm(
    channel: Channel,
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
    local_count = 0 if channel.standing_in else input.numel() // channels
    # Counts come from shapes, so they travel on the host and the GPU is never waited for.
    count = sum(channel.begin(label, local_count))
    if count == 1:
        raise InputError(
            f"Expected more than 1 value per channel when training, but batch norm {name} got one "
            "on all ranks together. Drop a last batch of one sample with drop_last."
        )

    with torch.no_grad():
        mean, variance = _global_moments(channel, input, dtype, local_count, count)
        if count and running_mean is not None and running_var is not None:
            _move_towards(running_mean, mean, momentum)
            _move_towards(running_var, variance * (count / (count - 1)), momentum)
    return _Normalize.apply(
        input,
        input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype),
        None if bias is None else bias.to(dtype),
        mean.to(dtype),
        variance.to(dtype),
        _Batch(channel, label, max(count, 1), eps, local_count > 0),
    )


def _global_moments(
    channel: Channel, input: Tensor, dtype: torch.dtype, local_count: int, count: int
) -> tuple[Tensor, Tensor]:
    mine = input.new_zeros((3, input.shape[1]), dtype=torch.float64)
    if local_count:
        # Float32 running statistics are what makes the kernel answer in float32 for 16-bit input.
        unused = None if input.dtype == dtype else mine[0].to(dtype)
        mine[0], mine[1] = torch.batch_norm_update_stats(input, unused, unused, 0.0)
        mine[2].fill_(local_count / count)
    means, variances, shares = gather_rows(channel, mine).unbind(1)
    # Merging deviations from the mean avoids the cancellation in E[x²] - E[x]².
    mean = (means * shares).sum(0)
    deviations = means - mean
    return mean, torch.addcmul(variances, deviations, deviations).mul_(shares).sum(0)


def _move_towards(running: Tensor, value: Tensor, momentum: float | Tensor) -> None:
    # As in torch's own kernel, this must not count as a change to a tensor saved for backward.
    running.data.copy_(torch.lerp(running.double(), value, momentum))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        batch: _Batch,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.batch = batch
        if not input.numel():
            return torch.empty_like(input)
        return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0, batch.eps)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        results: tuple[Tensor | None, ...]
        if torch.is_grad_enabled():
            results = _differentiable_backward(gradient, input, weight, ctx.batch)
        else:
            results = _backward(gradient, input, weight, mean, variance, ctx.batch, needed[0])
        kept = (result if need else None for result, need in zip(results, needed, strict=True))
        return *kept, None, None, None


def _backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    batch: _Batch,
    input_needs_gradient: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The weight's and bias's gradients stay local: the optimizer wrapper averages them."""
    inverse_std = (variance + batch.eps).rsqrt_()
    if batch.counts_here:
        layout = _memory_format(input)
        input, gradient = (each.contiguous(memory_format=layout) for each in (input, gradient))
        _, weight_gradient, bias_gradient = torch.ops.aten.native_batch_norm_backward.default(
            gradient, input, weight, None, None, mean, inverse_std, True, batch.eps,
            [False, True, True],
        )  # fmt: skip
    else:
        weight_gradient, bias_gradient = torch.zeros_like(weight), torch.zeros_like(weight)
    if not input_needs_gradient:
        return None, weight_gradient, bias_gradient

    sums = torch.stack((weight_gradient, bias_gradient))
    batch.channel.begin(f"{batch.label} backward, {sums.dtype}")
    sum_in_place(batch.channel, sums)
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
        scale = weight * inverse_std
        slope, offset = sums.mul_(scale).div_(-batch.values)
        result = torch.native_batch_norm(input, slope, offset, mean, variance, False, 0, batch.eps)[
            0
        ]
        result.addcmul_(gradient, _per_channel(scale, input))
    return result, weight_gradient, bias_gradient


def _differentiable_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, batch: _Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """The same result from ordinary operations, for gradient penalties and the like."""
    others = [0, *range(2, input.ndim)]

    def batch_mean(values: Tensor) -> Tensor:
        local = values.sum(others, keepdim=True) * batch.counts_here
        return SumOverRanks.apply(local, batch.channel, f"{batch.label} moment") / batch.values

    values, gradient = input.to(weight.dtype), gradient.to(weight.dtype)
    centred = values - batch_mean(values)
    inverse_std = (batch_mean(centred.square()) + batch.eps).rsqrt()
    normalized = centred * inverse_std
    product = gradient * normalized
    result = gradient - batch_mean(gradient) - normalized * batch_mean(product)
    result = result * (_per_channel(weight, input) * inverse_std * batch.counts_here)
    return result.to(input.dtype), product.sum(others), gradient.sum(others)


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.ndim - 2))


def _memory_format(tensor: Tensor) -> torch.memory_format:
    for layout in (torch.channels_last, torch.channels_last_3d):
        if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
            return layout
    return torch.contiguous_format
