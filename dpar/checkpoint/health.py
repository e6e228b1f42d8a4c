"""Finds the tensors of a checkpoint that training has made NaN or infinite.

Both count in a module's parameters and in an optimizer's state. Only NaN counts in a buffer, which
may be a mask. In other objects, only the memory of a parameter counts.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint.differences import shared_name
from dpar.checkpoint.encoding import memory_of
from dpar.checkpoint.pieces import Part, Piece
from dpar.comm.group import Group
from dpar.nn.fingerprints import has_values
from dpar.optim.optimizer import WrappedOptimizers
from dpar.util.complex import as_real
from dpar.util.finite import AllowedValues


class Health:
    """Knows what each tensor may hold. `non_finite_names` runs on the writer's thread."""

    def __init__(self, group: Group) -> None:
        self._optimizers, self._allowed = group.shared(WrappedOptimizers).alive, AllowedValues()
        # Of the latest save. Each stored name leads to its parameter's or buffer's own name.
        self._parameters: dict[str, str] = {}
        self._buffers: dict[str, str] = {}
        self._state_prefixes: tuple[str, ...] = ()

    def register(self, objects: Mapping[str, Any]) -> None:
        """Before a restore. What a tensor holds when it is first seen is there by design."""
        parameters, buffers = _tensors_of_modules(objects)
        self._allowed.allow(self._new(self._trained() | parameters | buffers))

    def allow_current_values(self, objects: Mapping[str, Any]) -> None:
        """After these objects were loaded from a finite checkpoint."""
        parameters, buffers = _tensors_of_modules(objects)
        self._allowed.allow(
            {n: each for n, each in (parameters | buffers).items() if has_values(each)}
        )

    def begin_save(self, objects: Mapping[str, Any], pieces: Mapping[str, Piece]) -> None:
        """Choose which of these objects' pieces to judge."""
        parameters, buffers = _tensors_of_modules(objects)
        parameters = self._trained() | parameters
        # One that no restore has seen may have been trained, so no NaN in it is by design.
        self._allowed.allow(self._new(parameters), nans=False)
        modules = tuple(f"{n}/" for n, each in objects.items() if isinstance(each, nn.Module))
        in_modules = {name: each for name, each in pieces.items() if name.startswith(modules)}
        self._parameters, self._buffers = _match(pieces, parameters), _match(in_modules, buffers)
        self._state_prefixes = tuple(
            f"{name}/state/" for name, each in objects.items() if isinstance(each, Optimizer)
        )

    def non_finite_names(self, part: Part) -> Iterator[str]:
        """Of those among these pieces that hold more than is allowed."""
        for piece in part:
            name = shared_name(piece.name)
            is_trained = name in self._parameters or name.startswith(self._state_prefixes)
            if is_trained or name in self._buffers:
                source = (self._parameters if is_trained else self._buffers).get(name, name)
                if self._allowed.is_exceeded(source, piece.values, infinities=is_trained):
                    yield name

    def _trained(self) -> dict[str, Tensor]:
        """The wrapped optimizers' parameters, which have no names of their own."""
        groups = (group for each in self._optimizers for group in each.param_groups)
        return {f"parameter {id(each)}": each for group in groups for each in group["params"]}

    def _new(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            n: each for n, each in tensors.items() if n not in self._allowed and has_values(each)
        }


def _tensors_of_modules(objects: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers, each named after its object."""
    parameters, buffers = dict[str, Tensor](), dict[str, Tensor]()
    for name, each in objects.items():
        if isinstance(each, nn.Module):
            parameters |= {f"{name}/{key}": value for key, value in each.named_parameters()}
            buffers |= {f"{name}/{key}": value for key, value in each.named_buffers()}
    return parameters, buffers


def _match(pieces: Mapping[str, Piece], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each piece that has the name or the memory of one of `tensors`, that one's name."""
    owners = {
        memory: name
        for name, each in tensors.items()
        if memory_of(each) and (memory := memory_of(as_real(each.detach())))
    }
    matches = {}
    for name, piece in pieces.items():
        whole = name.rpartition("/")[0]  # A sparse tensor is stored as a list.
        if name in tensors or whole in tensors:
            matches[name] = name if name in tensors else whole
        elif (memory := memory_of(piece.values)) in owners:
            matches[name] = owners[memory]
    return matches
