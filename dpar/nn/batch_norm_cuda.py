"""Batch norm on a GPU: five launches forward and four backward, and the host never waits.

torch's kernels pass over the activations. Those of kernels/batch_norm.cu do all the rest.
"""

from typing import Any

import torch
from torch import Tensor

from dpar.comm.arrays import Buffer, copy_back, numpy_dtype
from dpar.kernels import batch_norm as kernels
from dpar.kernels.batch_norm import ABSENT, Strided, Typed
from dpar.kernels.moments import packed_size
from dpar.nn.batch_norm_passes import Call, Tracking, has_channels_last, memory_format
from dpar.util.torch_private import current_stream_id

# From this size on, torch's channels-last kernels hand over to its general ones.
_LARGEST_INDEX = 2**31 - 1
_FLOAT64 = numpy_dtype(torch.float64)


class CudaPasses:
    """`Passes` for an input on the group's GPU."""

    def __init__(self, call: Call, input: Tensor) -> None:
        self._group, self._label, self._dtype, self._count, self._eps = call
        self._gpu, self._channels = call.group.gpu_at(input.device.index), input.shape[1]
        self._real = numpy_dtype(call.dtype)

    def global_count(self) -> Tensor:
        return self._sums[-1].clamp(min=1)

    def forward(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, tracking: Tracking
    ) -> Tensor:
        gpu, real, channels = self._gpu, self._real, self._channels
        vectors = [tracking.mean, tracking.variance, weight, bias, tracking.batches]
        present = [each for each in vectors if each is not None]
        if is_strided := not all(map(Tensor.is_contiguous, present)):
            vectors = [None if each is None else each.contiguous() for each in vectors]
        *typed, batches = _typed(vectors)
        moments = torch.batch_norm_update_stats(input, None, None, 0.0) if self._count else ()
        mean, variance = map(Tensor.data_ptr, moments) if moments else (0, 0)
        self._sums = input.new_empty(packed_size(channels, real), dtype=torch.float64)
        statistics = input.new_empty((4, channels), dtype=self._dtype)
        sums, results = map(Tensor.data_ptr, (self._sums, statistics))

        with gpu.selected():
            stream = gpu.stream(current_stream_id(gpu.index))
            kernels.pack_moments(real, channels, self._count, mean, variance, sums, batches, stream)
            self._group.sum_routinely(
                self._label, Buffer(sums, self._sums.shape[0], _FLOAT64, gpu.index), stream
            )
            momentum = batches if tracking.momentum is None else tracking.momentum
            kernels.unpack_moments(
                real, channels, sums, results, self._eps, momentum, typed[:2], typed[2:], stream
            )
        if is_strided:
            copy_back(tracking.mean, vectors[0])
            copy_back(tracking.variance, vectors[1])

        self._weight_dtype = None if weight is None else weight.dtype
        self._bias_dtype = None if bias is None else bias.dtype
        self._mean, self._inverse_std, self._weight, bias = statistics.unbind()
        if 0 in input.shape:
            return torch.empty_like(input)
        return torch.batch_norm_elemt(
            input, self._weight, bias, self._mean, self._inverse_std, self._eps
        )

    def backward(
        self, gradient: Tensor, input: Tensor, *, of_input: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        gpu, channels = self._gpu, self._channels
        is_dense = gradient.is_contiguous() or memory_format(gradient) != torch.contiguous_format
        if self._count and not is_dense:
            gradient = gradient.contiguous(memory_format=memory_format(input))
        of_weight = of_bias = None
        if self._weight_dtype is not None:
            of_weight = input.new_empty(channels, dtype=self._weight_dtype)
        if self._bias_dtype is not None:
            of_bias = input.new_empty(channels, dtype=self._bias_dtype)
        means = input.new_empty((2, channels), dtype=self._dtype)
        one = input.new_empty(1, dtype=torch.int32)
        inverse_std, sums, *results = map(
            Tensor.data_ptr, (self._inverse_std, self._sums, means, one)
        )
        count = sums + self._sums.nbytes - self._sums.itemsize

        with gpu.selected():
            stream = gpu.stream(current_stream_id(gpu.index))
            parts, partial_sums = self._partial_sums(gradient, input, stream)
            totals, products = map(Tensor.data_ptr, partial_sums) if parts else (0, 0)
            kernels.pack_gradient_sums(
                self._real, channels, parts, totals, products, inverse_std, count, results[0],
                results[1], _typed([of_weight, of_bias]), stream,
            )  # fmt: skip
            if not of_input:
                return None, of_weight, of_bias
            buffer = Buffer(results[0], 2 * channels, self._real, gpu.index)
            self._group.sum_routinely(f"{self._label} backward", buffer, stream)
        if not self._count:
            return torch.zeros_like(input), of_weight, of_bias
        total, product = means.unbind()
        statistics = self._mean, self._inverse_std, self._weight
        result = torch.batch_norm_backward_elemt(gradient, input, *statistics, total, product, one)
        return result, of_weight, of_bias

    def _partial_sums(
        self, gradient: Tensor, input: Tensor, stream: Any
    ) -> tuple[int, tuple[Tensor, ...]]:
        if not self._count:
            return 0, ()
        if input.itemsize > 2 or _torch_sums_16_bits_safely(gradient, input):
            return 1, torch.batch_norm_backward_reduce(
                gradient, input, self._mean, self._inverse_std, None, True, False, False
            )[:2]
        gradient, input = (each.reshape(*input.shape[:2], -1) for each in (gradient, input))
        parts = kernels.parts_for(self._channels, self._count)
        totals, products = input.new_empty((2, parts, self._channels), dtype=self._dtype).unbind()
        kernels.sum_gradients(
            numpy_dtype(input.dtype), input.shape, parts, _strided(gradient), _strided(input),
            self._mean.data_ptr(), totals.data_ptr(), products.data_ptr(), stream,
        )  # fmt: skip
        return parts, (totals, products)


def _torch_sums_16_bits_safely(gradient: Tensor, input: Tensor) -> bool:
    """Of its kernels for 16 bits, only the channels-last one keeps its sums in float32."""
    is_small = input.numel() < _LARGEST_INDEX
    return is_small and has_channels_last(input) and has_channels_last(gradient)


def _typed(vectors: list[Tensor | None]) -> list[Typed]:
    return [ABSENT if v is None else Typed(v.data_ptr(), numpy_dtype(v.dtype)) for v in vectors]


def _strided(tensor: Tensor) -> Strided:
    return Strided(tensor.data_ptr(), tensor.stride())
