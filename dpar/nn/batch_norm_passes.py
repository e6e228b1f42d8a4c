"""What batch norm asks of a device: two passes, with one sum over the ranks in each."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dpar.comm.group import Group


class Tracking(NamedTuple):
    """A layer's running statistics. Without a `momentum`, they are the mean over all `batches`."""

    mean: Tensor | None
    variance: Tensor | None
    batches: Tensor | None
    momentum: float | None


class Call(NamedTuple):
    """One call of one layer."""

    group: Group
    label: str
    dtype: torch.dtype  # Of the statistics.
    values: int  # How many this rank has in each channel, or 0 if it is excluded.
    eps: float


class Passes(Protocol):
    """The two passes of a `Call`. It keeps the statistics, and leaves activations to autograd."""

    def global_count(self) -> float | Tensor:
        """The number of values in a channel on all ranks together, or 1 if there are none."""

    def forward(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, tracking: Tracking
    ) -> Tensor:
        """The layer's output, by the sum of kernels/moments.py. It moves the running statistics."""

    def backward(
        self, gradient: Tensor, input: Tensor, *, of_input: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of the input, which takes a sum, and this rank's of the weight and bias."""


def memory_format(tensor: Tensor) -> torch.memory_format:
    """The tensor's channels-last format if it has one, else the usual one."""
    layout = torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    return layout if tensor.is_contiguous(memory_format=layout) else torch.contiguous_format


def has_channels_last(tensor: Tensor) -> bool:
    """Whether torch's kernels see the tensor as a dense matrix with a column for each channel."""
    if memory_format(tensor) is not torch.contiguous_format:
        return True
    return tensor.stride(1) == 1 and tensor.is_contiguous()
