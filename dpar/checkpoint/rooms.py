"""Chooses where saved tensors are read to, so that restoring needs no second copy of the state.

Where loading would only overwrite a tensor, the saved values go straight into it. Loading then
copies that tensor onto itself. Objects that load in their own way get whole tensors in new memory.
"""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint.encoding import TensorTag, dtype_of, empty_for, entries, memory_of
from dpar.checkpoint.pieces import Piece
from dpar.checkpoint.shards import sharding_of
from dpar.comm.group import Group
from dpar.nn.parameter_gather import is_dense
from dpar.util.torch_private import loads_as_torch_does, tensors_loaded_by_copying


class Rooms:
    """For one `target`: the part of its `encoded` state that this rank needs, and its `pieces`."""

    def __init__(self, target: Any, encoded: Any, group: Group) -> None:
        self.encoded = encoded
        self.pieces: dict[str, Piece] = {}
        self._taken: set[Hashable] = set()
        if isinstance(target, nn.Module):
            self._in_module(target)
        elif isinstance(target, Optimizer) and loads_as_torch_does(target):
            self._in_optimizer(target, group)

    def _in_module(self, module: nn.Module) -> None:
        present = tensors_loaded_by_copying(module)
        for key, value in entries(self.encoded).items():
            if (tag := _tag(value)) and self._take(present.get(key), tag["shape"], tag):
                name = tag["tensor"]
                self.pieces.setdefault(name, Piece.of(name, present[key].detach()))

    def _in_optimizer(self, optimizer: Optimizer, group: Group) -> None:
        saved = entries(self.encoded)
        indices = [entries(each).get("params", []) for each in saved.get("param_groups", [])]
        groups = [each["params"] for each in optimizer.param_groups]
        if list(map(len, indices)) != list(map(len, groups)) or "state" not in saved:
            return  # torch will say what is wrong.
        states, sharding = entries(saved["state"]), sharding_of(optimizer, group)
        foreign = set()
        for index, parameter in zip(chain(*indices), chain(*groups), strict=True):
            piece = sharding and sharding.own_piece(parameter)
            if sharding and piece is None:
                foreign.add(index)
                continue
            present = optimizer.state.get(parameter, {})
            for key, value in entries(states.get(index)).items():
                self._for_state(value, present.get(key), parameter, piece.rows if piece else None)
        if foreign:
            kept = {"dict": [[index, states[index]] for index in states if index not in foreign]}
            self.encoded = {"dict": [*map(list, (saved | {"state": kept}).items())]}

    def _for_state(self, value: Any, present: Any, parameter: Tensor, rows: slice | None) -> None:
        is_complex = isinstance(value, dict) and "complex" in value
        tag = _tag(value["complex"] if is_complex else value)
        if tag is None or len(tag["shape"]) == (1 if is_complex else 0):
            return
        if rows is None or tag["shape"][0] != len(parameter):
            rows = slice(0, tag["shape"][0])
        form = empty_for(tag, rows.stop - rows.start, "meta")
        if not (self._take(present, form.shape, tag) and present.stride() == form.stride()):
            present = empty_for(tag, len(form), parameter.device)
        self.pieces[tag["tensor"]] = Piece.of(tag["tensor"], present.detach(), rows.start)

    def _take(self, present: Any, shape: Sequence[int], tag: TensorTag) -> bool:
        """Whether the saved tensor can go into `present`, which no other then may."""
        if (memory := memory_of(present)) is None or memory in self._taken:
            return False
        self._taken.add(memory)
        fits = list(present.shape) == list(shape) and present.dtype == dtype_of(tag)
        return fits and is_dense(present) and not present.is_inference()


def _tag(value: Any) -> TensorTag | None:
    return value if isinstance(value, dict) and "tensor" in value else None
