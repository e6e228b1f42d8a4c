"""What batch norm asks of a device, before and after each of its two sums over the ranks."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dpar.nn.vectors import Vector


class Tracking(NamedTuple):
    """A layer's running statistics. Without a `momentum`, they are the mean over all `batches`."""

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    momentum: float | None


class Passes(Protocol):
    """One call of one layer. It keeps the statistics, and leaves activations to autograd."""

    def global_count(self) -> float | Tensor:
        """The number of values in a channel on all ranks together, or 1 if there are none."""

    def moments(self, input: Tensor, tracking: Tracking) -> Vector:
        """This rank's term of the forward sum: see kernels/moments.py. It counts the batch too."""

    def normalize(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        sums: Vector,
        tracking: Tracking,
    ) -> Tensor:
        """The layer's output. It moves the running statistics too."""

    def prepared(self, gradient: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
        """Both tensors as the two methods below want them."""

    def gradient_sums(
        self, gradient: Tensor, input: Tensor
    ) -> tuple[Vector, Tensor | None, Tensor | None]:
        """This rank's term of the backward sum, and its gradients of the weight and the bias."""

    def input_gradient(self, gradient: Tensor, input: Tensor, sums: Vector) -> Tensor:
        """For a rank whose values count."""


def memory_format(tensor: Tensor) -> torch.memory_format:
    """The tensor's channels-last format if it has one, else the usual one."""
    layout = torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    return layout if tensor.is_contiguous(memory_format=layout) else torch.contiguous_format


def has_channels_last(tensor: Tensor) -> bool:
    """Whether torch's kernels see the tensor as a dense matrix with a column for each channel."""
    if memory_format(tensor) is not torch.contiguous_format:
        return True
    return tensor.stride(1) == 1 and tensor.is_contiguous()
