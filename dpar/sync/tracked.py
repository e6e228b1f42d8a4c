"""What the reducers know about each parameter and optimizer. Only they change it."""

import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dpar.comm.arrays import Buffer, gpu_of, numpy_dtype
from dpar.util.torch_private import version


class Form(NamedTuple):
    """How a gradient lies in memory. The kernels move raw bytes, so the ranks must agree on it."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(parameter: Tensor) -> "Form":
        # Autograd gives a gradient its parameter's strides, if those are dense.
        strides = torch.empty_like(parameter, device="meta").stride()
        dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
        return Form(parameter.shape, strides, dtype, parameter.device)

    def new_gradient(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def buffer(self, parameter: Tensor) -> Buffer:
        return Buffer(
            0, math.prod(self.shape), numpy_dtype(self.dtype), gpu_of(parameter)
        ).as_real()

    def has_dense_rows(self) -> bool:
        """Whether each run of rows is one block of memory."""
        return self.strides[0] * self.shape[0] == math.prod(self.shape)

    def significant(self, strides: tuple[int, ...]) -> list[int]:
        """The strides that affect the layout: those of dimensions longer than 1."""
        return [stride for stride, length in zip(strides, self.shape, strict=True) if length > 1]

    def __str__(self) -> str:
        strides = self.significant(self.strides)
        return f"{self.dtype}{list(self.shape)} with strides {strides} on {self.device.type}"


class Seal:
    """Tells whether a gradient has been written or replaced since."""

    def __init__(self, gradient: Tensor) -> None:
        self._gradient, self._version = weakref.ref(gradient), version(gradient)

    def is_intact(self, gradient: Tensor) -> bool:
        return self._gradient() is gradient and self._version == version(gradient)


class Piece(NamedTuple):
    """The rows of a parameter that one rank updates."""

    rank: int
    rows: slice | None  # None for the whole tensor.


class TrackedOptimizer:
    """A wrapped optimizer, whose gradients travel as `wire_dtype` in buckets of their own."""

    def __init__(self, wire_dtype: np.dtype | None) -> None:
        self.wire_dtype = wire_dtype
        self.members: list[Tracked] = []
        self.bystanders: list[Tracked] = []  # The other parameters of its model.
        # With `shard_gradients`: the ranks that need each part of a gradient's mean.
        self.pieces: dict[Tracked, list[Piece]] = {}
        self.is_being_checked = False  # For drift, in the running step.


class ParameterReference(weakref.ref[Tensor]):
    """A weak reference that leads back to whoever holds it."""

    holder: "Tracked"


class Tracked:
    """A parameter whose gradient is averaged. Messages call it `name`."""

    __slots__ = (
        "arrival",
        "form",
        "has_several_optimizers",
        "hook",
        "name",
        "optimizer",
        "parameter",
        "pauses",
        "pre_hook",
        "scattered",
    )

    def __init__(
        self, parameter: Tensor, name: str, optimizer: TrackedOptimizer | None = None
    ) -> None:
        self.hold(parameter)
        self.name, self.optimizer = name, optimizer
        self.has_several_optimizers = False
        self.hook: RemovableHandle | None = None
        self.pre_hook: RemovableHandle | None = None
        self.arrival = -1  # Its gradient's place in a backward pass, once the ranks have agreed it.
        self.form: Form | None = None  # None while it has no place in a bucket.
        self.pauses = 0  # The no_sync() blocks that it is in.
        self.scattered: weakref.ref[Tensor] | None = None  # It is the mean in our piece alone.

    def hold(self, parameter: Tensor) -> None:
        """Weakly, so that a model which the program has dropped is freed."""
        self.parameter = ParameterReference(parameter)
        self.parameter.holder = self

    @property
    def pieces(self) -> list[Piece] | None:
        """None if every rank needs the whole mean."""
        if self.optimizer is None or self.has_several_optimizers:
            return None
        return self.optimizer.pieces.get(self)

    @property
    def wire_dtype(self) -> np.dtype | None:
        return None if self.optimizer is None else self.optimizer.wire_dtype

    def address(self, gradient: Tensor | None) -> int:
        """Where the kernels find `gradient`: 0 if it is absent or sparse, -1 if `form` is stale."""
        if gradient is None or gradient.layout is not torch.strided:
            return 0
        form = self.form
        if form is None:
            return -1
        if (gradient.shape, gradient.stride(), gradient.dtype, gradient.device) != form or (
            gradient.is_conj()
        ):
            parameter = self.parameter()
            if parameter is None or Form.of(parameter) != form:
                return -1
            if (
                form.significant(gradient.stride()) != form.significant(form.strides)
                or gradient.dtype != form.dtype
                or gradient.is_conj()
            ):
                gradient = parameter.grad = form.new_gradient().copy_(gradient.detach())
        return gradient.data_ptr()

    def make_dense(self) -> int:
        """Give the parameter a dense gradient, as it has on another rank. Return the address."""
        parameter = self.parameter()
        assert parameter is not None and self.form is not None
        if parameter.grad is not None and parameter.grad.layout is torch.strided:
            return 0  # It has no elements, and so no address.
        dense = self.form.new_gradient().zero_()
        parameter.grad = dense if parameter.grad is None else dense.add_(parameter.grad)
        return dense.data_ptr()

    def keep_own_piece(self, gradient: Tensor, rank: int, size: int) -> None:
        for part in self._outside_own_piece(gradient, rank):
            part.zero_()
        gradient.mul_(size)

    def foreign_parts(self, rank: int) -> list[Tensor]:
        """The parts of a scattered gradient that do not hold the mean."""
        gradient = None if self.scattered is None else self.scattered()
        return [] if gradient is None else self._outside_own_piece(gradient.detach(), rank)

    def _outside_own_piece(self, gradient: Tensor, rank: int) -> list[Tensor]:
        assert self.optimizer is not None
        own = [piece.rows for piece in self.optimizer.pieces[self] if piece.rank == rank]
        if not own:
            return [gradient]
        return [] if own[0] is None else [gradient[: own[0].start], gradient[own[0].stop :]]

    def gradient(self) -> Tensor | None:
        parameter = self.parameter()
        return None if parameter is None else parameter.grad


def gradients_of(tracked: Iterable[Tracked]) -> list[Tensor | None]:
    """`each.gradient()` for them all, without a Python call for each."""
    return [getattr(each.parameter(), "grad", None) for each in tracked]
