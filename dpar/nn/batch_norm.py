"""MultiNodeBatchNormalization."""

import copy
import weakref
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpar.comm import launcher
from dpar.comm.channel import Channel
from dpar.comm.communicator import Communicator
from dpar.errors import JobError
from dpar.nn.batch_norm_function import global_batch_norm
from dpar.nn.torch_private import BatchNorm

_serial_numbers: weakref.WeakKeyDictionary[Communicator, Iterator[int]] = (
    weakref.WeakKeyDictionary()
)


class MultiNodeBatchNormalization(BatchNorm):
    """torch's BatchNorm, for input of any rank, with the statistics of the global batch.

    In training mode every rank must run the layer, if only on an empty batch. In evaluation mode
    it communicates nothing.
    """

    __jit_ignored_attributes__ = ("_comm",)

    def __init__(
        self,
        num_features: int,
        comm: Communicator,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError("the second argument must be what dpar.create_communicator() returned")
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self._comm: Communicator | None = comm
        # Tells layers of one size apart until a model gives this one a name.
        self._name = f"#{next(_serial_numbers.setdefault(comm, count(1)))}"

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self._forward_in_python(input)
        if self.training:
            raise RuntimeError("TorchScript cannot synchronise batch norm; call eval() first")
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(
            input, mean, variance, self.weight, self.bias, mean is None, 0.0, self.eps
        )

    @torch.jit.unused
    def _forward_in_python(self, input: Tensor) -> Tensor:
        channel = self._training_channel()
        if channel is None:
            return BatchNorm.forward(self, input)
        self._check_input_dim(input)
        momentum: float | Tensor = self.momentum or 0.0
        tracking = self.track_running_stats
        if tracking and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = self.num_batches_tracked.double().reciprocal()
        running = (self.running_mean, self.running_var) if tracking else (None, None)
        return global_batch_norm(
            channel, self._name, input, *running, self.weight, self.bias, momentum, self.eps
        )

    def _training_channel(self) -> Channel | None:
        """The ranks to share statistics with, or None where torch's own layer is right."""
        if not self.training:
            return None
        if self._comm is None:
            if launcher.mpi_is_running():
                raise JobError(
                    f"batch norm {self._name} was loaded from a pickle, which holds no "
                    "communicator. Call dpar.convert_batchnorm(model, comm) before training."
                )
            return None
        return None if self._comm._channel.takes_shortcuts else self._comm._channel

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_comm": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "MultiNodeBatchNormalization":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._comm = self._comm
        return twin


def name_layers(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, MultiNodeBatchNormalization):
            module._name = repr(name or type(module).__name__)
