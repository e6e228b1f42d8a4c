"""Batch norm on the CPU: torch passes over the activations, and NumPy does all the rest.

With the channels last, torch's kernels loop over one pixel's channels at a time, which is slow when
there are few. So several pixels are joined into one row, and the vectors are repeated to match.

A pass over the activations pushes the interpreter out of the cache, and the next small calls then
cost several times as much. So those are done together, and forward prepares backward's vectors.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dpar.comm.arrays import numpy_dtype
from dpar.kernels import moments
from dpar.nn.batch_norm_passes import Call, Tracking, has_channels_last, memory_format
from dpar.nn.collectives import sum_over_ranks

# Enough neighbouring values to keep a CPU's vector units busy, and enough to hide a loop's start.
_LONG_RUN = 64
_LONG_ROW = 256

_native_backward = torch.ops.aten.native_batch_norm_backward.default


class CpuPasses:
    """`Passes` for an input on the CPU."""

    def __init__(self, call: Call, input: Tensor) -> None:
        self._group, self._label, dtype, count, eps = call
        self._channels = channels = input.shape[1]
        self._dtype, self._real = dtype, numpy_dtype(dtype)
        self._count, self._eps = count, eps
        self._in_rows = count > 0 and has_channels_last(input)
        self._format = memory_format(input)
        # How many pixels make a row: a power of two that divides their number.
        most = 1 << ((_LONG_ROW - 1) // channels).bit_length()
        self._pixels = math.gcd(count, most) if self._in_rows else 1

    def global_count(self) -> float:
        return self._values

    def forward(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, tracking: Tracking
    ) -> Tensor:
        _, sums = sum_over_ranks(self._group, self._label, self._moments(input, tracking))
        return self._normalize(input, weight, bias, sums, tracking)

    def backward(
        self, gradient: Tensor, input: Tensor, *, of_input: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        gradient, input = self._prepared(gradient, input)
        mine, of_weight, of_bias = self._gradient_sums(gradient, input)
        if not of_input:
            return None, of_weight, of_bias
        _, sums = sum_over_ranks(self._group, f"{self._label} backward", mine)
        if not self._count:
            return torch.zeros_like(input), of_weight, of_bias
        return self._input_gradient(gradient, input, sums), of_weight, of_bias

    @np.errstate(all="ignore")
    def _moments(self, input: Tensor, tracking: Tracking) -> np.ndarray:
        if self._count:
            sums = moments.pack(self._count, *self._joined(*self._mean_and_variance(input)))
        else:
            sums = np.zeros(moments.packed_size(self._channels, self._real))
        if tracking.batches is not None:
            _count_a_batch(tracking.batches)
        return sums

    @np.errstate(all="ignore")
    def _normalize(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        sums: np.ndarray,
        tracking: Tracking,
    ) -> Tensor:
        count, mean, variance = moments.unpack(sums, self._real)
        if count and tracking.mean is not None and tracking.variance is not None:
            momentum = tracking.momentum
            if momentum is None:
                momentum = 0.0 if tracking.batches is None else 1 / tracking.batches.item()
            _move_towards(tracking.mean, mean, momentum)
            _move_towards(tracking.variance, variance * (count / (count - 1)), momentum)
        inverse_std = (1 / np.sqrt(variance + self._eps)).astype(self._real)
        scale = inverse_std if weight is None else inverse_std * self._vector(weight)
        shift = (0.0 if bias is None else self._vector(bias)) - mean * scale

        self._values, self._statistics = count or 1.0, (mean, inverse_std, scale)
        self._mean, self._inverse_std, self._scale, shifts = self._repeated(
            *self._statistics, shift
        )
        if not input.numel():
            return torch.empty_like(input)
        if not self._in_rows or input.dtype != self._dtype:
            return _scaled_and_shifted(input, torch.from_numpy(scale), torch.from_numpy(shift))
        # Autograd would forbid changing the output in place if it were a view of the rows.
        result = torch.empty_like(input)
        torch.addcmul(shifts, self._view(input), self._scale, out=self._view(result))
        return result

    def _prepared(self, gradient: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
        if not self._count:
            return gradient, input
        input = input.contiguous(memory_format=self._format)
        self._layout = input.shape, input.stride()
        return self._view(gradient.contiguous(memory_format=self._format)), self._view(input)

    @np.errstate(all="ignore")
    def _gradient_sums(self, gradient: Tensor, input: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
        if self._count:
            # The kernel takes the type of its sums from a weight, whose values it does not use.
            _, products, totals = _native_backward(
                gradient, input, self._scale, None, None, self._mean, self._inverse_std, True,
                self._eps, (False, True, True),
            )  # fmt: skip
            sums = np.array((products.numpy(), totals.numpy()))
            if self._pixels > 1:
                sums = np.add.reduce(sums.reshape(2, self._pixels, -1), 1)
        else:
            sums = np.zeros((2, self._channels), self._real)
        return sums / self._values, torch.from_numpy(sums[0]), torch.from_numpy(sums[1])

    @np.errstate(all="ignore")
    def _input_gradient(self, gradient: Tensor, input: Tensor, sums: np.ndarray) -> Tensor:
        # The CPU has no kernel for `input * slope + shift + gradient * scale`, so it takes two.
        mean, inverse_std, scale = self._statistics
        projection, offset = sums * -scale
        slope = projection * inverse_std
        slopes, shifts = self._repeated(slope, offset - mean * slope)
        if self._in_rows and input.dtype == self._dtype:
            result = torch.addcmul(shifts, input, slopes)
        else:
            result = _scaled_and_shifted(input, slopes, shifts)
        if self._in_rows:
            return result.addcmul_(gradient, self._scale).as_strided(*self._layout)
        return result.addcmul_(gradient, self._scale.view(-1, *[1] * (input.ndim - 2)))

    def _mean_and_variance(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Of each channel of `_view`."""
        input = self._view(input)
        if input.dtype != self._dtype:
            # Float32 running statistics are what makes the kernel answer in float32.
            unused = input.new_zeros(input.shape[1], dtype=self._dtype)
            return torch.batch_norm_update_stats(input, unused, unused, 0.0)
        if input.stride(1) >= _LONG_RUN and input.is_contiguous():
            # The kernel would add these up one by one, which takes four times as long.
            others = [0, *range(2, input.ndim)]
            mean = input.mean(others, keepdim=True)
            return mean.view(-1), (input - mean).square_().sum(others).div_(self._count)
        return torch.batch_norm_update_stats(input, None, None, 0.0)

    def _joined(self, means: Tensor, variances: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and variance, from those of the pixels in a row."""
        if self._pixels == 1:
            return means.numpy(), variances.numpy()
        parts = np.array((means.numpy(), variances.numpy()), np.float64)
        parts = parts.reshape(2, self._pixels, -1)
        mean, within = np.add.reduce(parts, 1) / self._pixels
        deviations = parts[0] - mean
        between = np.add.reduce(deviations * deviations) / self._pixels
        return mean.astype(self._real), within + between

    def _view(self, tensor: Tensor) -> Tensor:
        """The long rows of a tensor that is laid out like the input, where there are such."""
        if not self._in_rows:
            return tensor
        width = self._pixels * self._channels
        return tensor.as_strided((self._count // self._pixels, width), (width, 1))

    def _repeated(self, *vectors: np.ndarray) -> list[Tensor]:
        """Each vector with an element for every channel of `_view`."""
        if self._pixels == 1:
            return list(map(torch.from_numpy, vectors))
        rows = np.array(vectors).repeat(self._pixels, 0).reshape(len(vectors), -1)
        return list(map(torch.from_numpy, rows))

    def _vector(self, parameter: Tensor) -> np.ndarray:
        parameter = parameter if parameter.dtype == self._dtype else parameter.to(self._dtype)
        return parameter.numpy(force=True)


def _scaled_and_shifted(input: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`input * scale + shift` in one pass, for any layout and with one rounding to 16 bits."""
    mean, variance = _zeros_and_ones(scale.numel(), scale.dtype)
    return torch.native_batch_norm(input, scale, shift, mean, variance, False, 0.0, 0.0)[0]


@cache
def _zeros_and_ones(size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    zeros = torch.zeros(size, dtype=dtype, device="cpu")
    return zeros, zeros + 1


def _count_a_batch(batches: Tensor) -> None:
    if batches.dtype == torch.int64:
        batches.numpy()[...] += 1
    else:  # `Module.type` casts this buffer too, perhaps to a dtype that NumPy lacks.
        batches.add_(1)


def _move_towards(running: Tensor, value: np.ndarray, momentum: float) -> None:
    # As in torch's own kernel, this must not count as a change to a tensor saved for backward.
    if running.itemsize >= 4:
        vector = running.numpy(force=True)
        vector += (value - vector.astype(np.float64)) * momentum
    else:
        running.data.copy_(running.double().lerp(torch.from_numpy(value).double(), momentum))
