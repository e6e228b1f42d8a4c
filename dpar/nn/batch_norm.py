"""MultiNodeBatchNormalization."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpar.comm.group import Group
from dpar.communicator import Communicator, group_of
from dpar.errors import JobError
from dpar.nn.batch_norm_function import Layers, global_batch_norm
from dpar.nn.logical.ranks import NO_BATCH_NORM
from dpar.util import launch_detection
from dpar.util.torch_private import BatchNorm


class MultiNodeBatchNormalization(BatchNorm):
    """torch's BatchNorm, for input of any rank, with the statistics of the global batch.

    In training mode every rank must run the layer, if only on an empty batch. In evaluation mode
    it communicates nothing. `comm` holds the ranks, and the other arguments are torch's.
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
        number = group_of(comm).shared(Layers).next_number()
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self._comm: Communicator | None = comm
        # Tells layers of one size apart until a model gives this one a name.
        self._name = f"#{number}"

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
        group = self._training_group()
        if group is None:
            return BatchNorm.forward(self, input)
        self._check_input_dim(input)
        mean = variance = batches = None
        if self.track_running_stats:
            mean, variance, batches = self.running_mean, self.running_var, self.num_batches_tracked
        tensors = input, mean, variance, self.weight, self.bias
        return global_batch_norm(group, self._name, *tensors, self.momentum, self.eps, batches)

    def _training_group(self) -> Group | None:
        """The ranks to share statistics with, or None where torch's own layer is right."""
        if not self.training:
            return None
        if self._comm is None:
            if launch_detection.mpi_is_running():
                raise JobError(
                    f"batch norm {self._name} was loaded from a pickle, which holds no "
                    "communicator. Call dpar.convert_batchnorm(model, comm) before training."
                )
            return None
        group = group_of(self._comm)
        if group.logical_ranks:
            raise JobError(NO_BATCH_NORM)
        return None if group.is_plain else group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_comm": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "MultiNodeBatchNormalization":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__({**copy.deepcopy(self.__getstate__(), memo), "_comm": self._comm})
        return twin


@contextmanager
def excluded_from_batchnorm(comm: Communicator, excluded: bool = True) -> Iterator[None]:
    """In this block, this rank's samples add nothing to the statistics of batch norm over `comm`.

    It is for a rank that has no sample of its own, and runs a borrowed one to keep in step. Give
    that sample's loss a weight and a count of 0 too. With `excluded=False` the block does nothing.
    """
    layers = group_of(comm).shared(Layers)
    layers.exclusions += bool(excluded)
    try:
        yield
    finally:
        layers.exclusions -= bool(excluded)


def keeps_own_statistics(module: torch.nn.Module, ranks: int) -> bool:
    """Whether it is batch norm that is not synchronised over that many ranks."""
    comm = vars(module).get("_comm") if isinstance(module, MultiNodeBatchNormalization) else None
    return isinstance(module, BatchNorm) and (comm is None or comm.size < ranks)


def name_layers(model: torch.nn.Module) -> None:
    """Have messages call each synchronised layer by its name in `model`."""
    for name, module in model.named_modules():
        if isinstance(module, MultiNodeBatchNormalization):
            module._name = repr(name or type(module).__name__)  # noqa: SLF001
