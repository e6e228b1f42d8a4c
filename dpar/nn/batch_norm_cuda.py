"""Batch norm on a GPU: five launches forward and four backward, and the host never waits.

torch's kernels pass over the activations. Those of kernels/batch_norm.cu do all the rest.
"""

import torch
from torch import Tensor

from dpar.comm import arrays
from dpar.comm.group import Group
from dpar.kernels import batch_norm as kernels
from dpar.kernels.moments import packed_size
from dpar.nn.batch_norm_passes import Tracking, has_channels_last, memory_format

# From this size on, torch's channels-last kernels hand over to its general ones.
_LARGEST_INDEX = 2**31 - 1


class CudaPasses:
    """`Passes` for an input on the group's GPU, of which `count` values a channel count."""

    def __init__(
        self, group: Group, input: Tensor, dtype: torch.dtype, count: int, eps: float
    ) -> None:
        self._gpu, self._channels = group.gpu_at(input.get_device()), input.shape[1]
        self._dtype, self._real = dtype, arrays.numpy_dtype(dtype)
        self._count, self._eps = count, eps

    def global_count(self) -> Tensor:
        return self._sums[-1].clamp(min=1)

    def moments(self, input: Tensor, tracking: Tracking) -> Tensor:
        mean = variance = None
        if self._count:
            mean, variance = torch.batch_norm_update_stats(input, None, None, 0.0)
        sums = input.new_empty(packed_size(self._channels, self._real), dtype=torch.float64)
        with self._gpu.scope(torch_stream=True):
            kernels.pack_moments(
                self._real, self._channels, self._count, _address(mean), _address(variance),
                sums.data_ptr(), _typed(tracking.batches),
            )  # fmt: skip
        return sums

    def normalize(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        sums: Tensor,
        tracking: Tracking,
    ) -> Tensor:
        weight, bias, running_mean, running_var = (
            None if each is None else each.contiguous() for each in (weight, bias, *tracking[:2])
        )
        momentum = _typed(tracking.batches) if tracking.momentum is None else tracking.momentum
        statistics = input.new_empty((4, self._channels), dtype=self._dtype)
        with self._gpu.scope(torch_stream=True):
            kernels.unpack_moments(
                self._real, self._channels, sums.data_ptr(), statistics.data_ptr(), self._eps,
                momentum, (_typed(running_mean), _typed(running_var)),
                (_typed(weight), _typed(bias)),
            )  # fmt: skip
        arrays.copy_back(tracking.mean, running_mean)
        arrays.copy_back(tracking.variance, running_var)

        self._sums = sums
        self._parameter_dtypes = [None if each is None else each.dtype for each in (weight, bias)]
        self._mean, self._inverse_std, self._weight, bias = statistics.unbind()
        if not input.numel():
            return torch.empty_like(input)
        return torch.batch_norm_elemt(
            input, self._weight, bias, self._mean, self._inverse_std, self._eps
        )

    def prepared(self, gradient: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
        if self._count and not gradient.is_contiguous(memory_format=memory_format(gradient)):
            gradient = gradient.contiguous(memory_format=memory_format(input))
        return gradient, input

    def gradient_sums(
        self, gradient: Tensor, input: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        weight_gradient, bias_gradient = (
            None if dtype is None else input.new_empty(self._channels, dtype=dtype)
            for dtype in self._parameter_dtypes
        )
        means = input.new_empty((2, self._channels), dtype=self._dtype)
        self._one = input.new_empty(1, dtype=torch.int32)
        count = self._sums.data_ptr() + self._sums.nbytes - self._sums.itemsize
        with self._gpu.scope(torch_stream=True):
            parts, totals, products = self._partial_sums(gradient, input)
            kernels.pack_gradient_sums(
                self._real, self._channels, parts, _address(totals), _address(products),
                self._inverse_std.data_ptr(), count, means.data_ptr(), self._one.data_ptr(),
                (_typed(weight_gradient), _typed(bias_gradient)),
            )  # fmt: skip
        return means, weight_gradient, bias_gradient

    def input_gradient(self, gradient: Tensor, input: Tensor, sums: Tensor) -> Tensor:
        total, product = sums.unbind()
        return torch.batch_norm_backward_elemt(
            gradient, input, self._mean, self._inverse_std, self._weight, total, product, self._one
        )

    def _partial_sums(
        self, gradient: Tensor, input: Tensor
    ) -> tuple[int, Tensor | None, Tensor | None]:
        if not self._count:
            return 0, None, None
        if _torch_sums_without_overflow(gradient, input):
            totals, products, _, _ = torch.batch_norm_backward_reduce(
                gradient, input, self._mean, self._inverse_std, None, True, False, False
            )
            return 1, totals, products
        gradient, input = (each.reshape(*input.shape[:2], -1) for each in (gradient, input))
        parts = kernels.parts_for(self._channels, self._count)
        totals, products = input.new_empty((2, parts, self._channels), dtype=self._dtype).unbind()
        kernels.sum_gradients(
            arrays.numpy_dtype(input.dtype), input.shape, parts, _strided(gradient),
            _strided(input), self._mean.data_ptr(), totals.data_ptr(), products.data_ptr(),
        )  # fmt: skip
        return parts, totals, products


def _torch_sums_without_overflow(gradient: Tensor, input: Tensor) -> bool:
    """Of its kernels for 16 bits, only the channels-last one keeps its sums in float32."""
    if input.itemsize > 2:
        return True
    is_small = input.numel() < _LARGEST_INDEX
    return is_small and has_channels_last(input) and has_channels_last(gradient)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _typed(tensor: Tensor | None) -> kernels.Typed:
    if tensor is None:
        return kernels.ABSENT
    return kernels.Typed(tensor.data_ptr(), arrays.numpy_dtype(tensor.dtype))


def _strided(tensor: Tensor) -> kernels.Strided:
    return kernels.Strided(tensor.data_ptr(), tensor.stride())
