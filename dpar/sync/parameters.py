"""What the reducers know about each parameter and optimizer."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpar.comm.arrays import Buffer, gpu_of, numpy_dtype
from dpar.errors import JobError
from dpar.sync.shards import Piece
from dpar.util.torch_private import versions

# What `ParameterState.survey` finds. The ranks combine theirs with OR.
DENSE = 1
SPARSE = 2
MISFIT = 4  # It has no place in a bucket, or no longer fits its place.

DROPPED = torch.empty(0)  # Stands for a parameter that the program has let go of.
gradient_of = attrgetter("parameter.grad")

# A gradient is recognised by a number that is put on it. Holding it would keep its memory, and
# torch refuses to swap a tensor that has a weak reference.
_SERIAL = "dpar_serial"
_serials = count(1)


class TensorSpec(NamedTuple):
    """How a gradient lies in memory. The kernels move raw bytes, so the ranks must agree on it."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(parameter: Tensor) -> "TensorSpec":
        # Autograd gives a gradient its parameter's strides, if those are dense.
        strides = torch.empty_like(parameter, device="meta").stride()
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        return TensorSpec(parameter.shape, strides, dtype, parameter.device)

    def new_gradient(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def buffer(self, parameter: Tensor) -> Buffer:
        elements = math.prod(self.shape)
        return Buffer(0, elements, numpy_dtype(self.dtype), gpu_of(parameter)).as_real()

    def significant(self, strides: tuple[int, ...]) -> list[int]:
        """The strides that affect the layout: those of dimensions longer than 1."""
        return [stride for stride, length in zip(strides, self.shape, strict=True) if length > 1]

    def __str__(self) -> str:
        strides = self.significant(self.strides)
        return f"{self.dtype}{list(self.shape)} with strides {strides} on {self.device.type}"


class Holds(Enum):
    """What a parameter's `.grad` is, so long as it is the tensor that was marked."""

    UNKNOWN = auto()  # Whatever the program has left there. `step()` would average it.
    LOCAL = auto()  # This rank's own, which the next exchange averages.
    MEAN = auto()
    SCATTERED = auto()  # The mean in this rank's own piece only, after a reduce-scatter.
    COMPLETED = auto()  # Scattered, and then filled in for the drift check.
    LEFT_OVER = auto()  # Scattered, and applied by an update.


GLOBAL = (Holds.MEAN, Holds.SCATTERED, Holds.COMPLETED)
IN_PIECES = (Holds.SCATTERED, Holds.COMPLETED, Holds.LEFT_OVER)


class OptimizerState:
    """A wrapped optimizer, whose gradients travel as `wire_dtype` in buckets of their own."""

    def __init__(self, wire_dtype: np.dtype | None, *, is_sharded: bool) -> None:
        self.wire_dtype, self.is_sharded = wire_dtype, is_sharded
        self.members: list[ParameterState] = []
        self.bystanders: list[ParameterState] = []  # The other parameters of its model.
        # With `shard_gradients`: the ranks that need each part of a gradient's mean.
        self.pieces: dict[ParameterState, list[Piece]] = {}
        self.exchanges_before = -1  # The reducer's count of them when the running step began.
        self.is_being_checked = False  # For drift, in the running step.


class ParameterState:
    """A parameter whose gradient is averaged. Messages call it `name`."""

    def __init__(self, parameter: Tensor, name: str) -> None:
        self.parameter, self.name = parameter, name
        self.optimizer: OptimizerState | None = None  # The latest that applies its gradient.
        self.has_several_optimizers = False
        self.arrival = -1  # Its gradient's place in a backward pass, once the ranks have agreed it.
        self.spec: TensorSpec | None = None  # None while it has no place in a bucket.
        self.holds, self.serial, self.version = Holds.UNKNOWN, -1, 0  # As it was marked.
        self.is_sealed = False

    @property
    def pieces(self) -> list[Piece] | None:
        """None if every rank needs the whole mean."""
        if self.optimizer is None or self.has_several_optimizers:
            return None
        return self.optimizer.pieces.get(self)

    def survey(self) -> int:
        """Flags for the gradient, or 0 for none. One that only lies oddly is laid out again."""
        gradient, spec = self.parameter.grad, self.spec
        if gradient is None:
            return 0
        if gradient.requires_grad:
            raise JobError(
                f"the gradient of {self.name} is itself differentiable, and dpar does not support "
                "backward(create_graph=True). Use torch.autograd.grad for the inner gradient, and "
                "a plain backward() for the final loss."
            )
        if gradient.layout is not torch.strided:
            return SPARSE
        found = gradient.shape, gradient.stride(), gradient.dtype, gradient.device
        if found == spec and not gradient.is_conj():
            return DENSE
        if spec is None or TensorSpec.of(self.parameter) != spec:
            return DENSE | MISFIT
        is_alike = spec.significant(gradient.stride()) == spec.significant(spec.strides)
        if not is_alike or gradient.dtype != spec.dtype or gradient.is_conj():
            self.parameter.grad = spec.new_gradient().copy_(gradient)
        return DENSE

    def make_dense(self) -> None:
        """Give the parameter a dense gradient, as it has on another rank."""
        assert self.spec is not None
        dense, sparse = self.spec.new_gradient().zero_(), self.parameter.grad
        self.parameter.grad = dense if sparse is None else dense.add_(sparse)

    def seal(self) -> None:
        """The gradient must stay as it is until the next exchange or update."""
        if (gradient := self.parameter.grad) is not None:
            mark([self], [gradient], self.holds if self.is_marked(gradient) else Holds.LOCAL)
            self.is_sealed = True

    def is_marked(self, gradient: Tensor | None) -> bool:
        return getattr(gradient, _SERIAL, 0) == self.serial

    def is_seal_broken(self, gradient: Tensor) -> bool:
        is_intact = self.is_marked(gradient) and versions([gradient]) == [self.version]
        return self.is_sealed and not is_intact

    def unscatter(self, rank: int, size: int) -> None:
        """After a reduce-scatter, make the gradient a local one that has the same mean."""
        was_left_over, gradient = self.holds is Holds.LEFT_OVER, self.parameter.grad
        self.holds = Holds.UNKNOWN
        if gradient is not None and self.is_marked(gradient):
            if was_left_over and self.is_seal_broken(gradient) and gradient.any():
                raise JobError(
                    f"the gradient of {self.name} was written in place after step(), when "
                    "shard_gradients had left only a part of the mean in it. Call "
                    "optimizer.zero_grad() first, or assign a new tensor to .grad."
                )
            self.clear_foreign_pieces(gradient.detach(), rank).mul_(size)
            self.holds = Holds.LOCAL
        self.is_sealed = False

    def clear_foreign_pieces(self, gradient: Tensor, rank: int) -> Tensor:
        assert self.optimizer is not None
        own = [piece.rows for piece in self.optimizer.pieces[self] if piece.rank == rank]
        if not own:
            gradient.zero_()
        elif (rows := own[0]) is not None:
            gradient[: rows.start].zero_()
            gradient[rows.stop :].zero_()
        return gradient


def mark(states: Iterable[ParameterState], gradients: Sequence[Any], holds: Holds) -> None:
    """Note what these gradients hold now."""
    serial = next(_serials)
    for state, gradient, version in zip(states, gradients, versions(gradients), strict=True):
        state.holds, state.version, state.is_sealed = holds, version, False
        state.serial = gradient.dpar_serial = serial


def not_plainly_global(states: Sequence[ParameterState]) -> list[ParameterState]:
    """Those with a gradient that is sealed, or is not what an exchange has left."""
    gradients = list(map(gradient_of, states))
    serials = map(getattr, gradients, repeat(_SERIAL), repeat(0))
    return [
        state
        for state, gradient, serial in zip(states, gradients, serials, strict=True)
        if gradient is not None
        and (serial != state.serial or state.holds not in GLOBAL or state.is_sealed)
    ]


def writes_to_means(states: Sequence[ParameterState]) -> list[int]:
    """How often the program has written to each gradient since its exchange."""
    pairs = zip(states, versions(list(map(gradient_of, states))), strict=True)
    return [version - state.version if state.holds in GLOBAL else 0 for state, version in pairs]
