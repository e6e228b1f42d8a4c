"""Chooses where saved tensors are read to, so that restoring needs no second copy of the state.

A module's loading only overwrites its tensors, so the saved values go straight into them, and
loading then copies each onto itself. An optimizer's loading replaces its tensors, so the old ones
are dropped first. Objects that load in their own way get whole tensors in new memory.
"""

from collections import defaultdict
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint.encoding import TensorTag, dtype_of, empty_for, entries, is_tag, memory_of
from dpar.checkpoint.pieces import Piece
from dpar.checkpoint.shards import sharding_of
from dpar.comm.group import Group
from dpar.optim.parameter_gather import is_dense
from dpar.util.torch_private import loads_as_torch_does, tensors_loaded_by_copying


class Rooms:
    """For one `target`: the part of its `encoded` state that this rank needs, and its `pieces`."""

    def __init__(self, target: Any, encoded: Any, group: Group) -> None:
        self.encoded = encoded
        self.pieces: dict[str, Piece] = {}
        if isinstance(target, nn.Module):
            self._in_module(target)
        elif isinstance(target, Optimizer) and loads_as_torch_does(target):
            self._in_optimizer(target, group)

    def _in_module(self, module: nn.Module) -> None:
        present, taken = tensors_loaded_by_copying(module), set()
        for key, value in entries(self.encoded).items():
            tag, memory = _tag(value), memory_of(present.get(key))
            if tag and memory and memory not in taken and _fits(tag, present[key]):
                taken.add(memory)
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
        optimizer.state = defaultdict(dict)
        for index, parameter in zip(chain(*indices), chain(*groups), strict=True):
            piece = sharding and sharding.own_piece(parameter)
            if sharding and piece is None:
                foreign.add(index)
                continue
            for value in entries(states.get(index)).values():
                self._for_state(value, parameter, piece.rows if piece else None)
        if foreign:
            kept = {"dict": [[index, states[index]] for index in states if index not in foreign]}
            self.encoded = {"dict": [*map(list, (saved | {"state": kept}).items())]}

    def _for_state(self, value: Any, parameter: Tensor, rows: slice | None) -> None:
        is_complex = isinstance(value, dict) and "complex" in value
        tag = _tag(value["complex"] if is_complex else value)
        if tag is None or len(tag["shape"]) == (1 if is_complex else 0):
            return
        if rows is None or tag["shape"][0] != len(parameter):
            rows = slice(0, tag["shape"][0])
        room = empty_for(tag, rows.stop - rows.start, parameter.device)
        self.pieces[tag["tensor"]] = Piece.of(tag["tensor"], room, rows.start)


def _fits(tag: TensorTag, tensor: Tensor) -> bool:
    has_the_form = list(tensor.shape) == tag["shape"] and tensor.dtype == dtype_of(tag)
    return has_the_form and is_dense(tensor) and not tensor.is_inference()


def _tag(value: Any) -> TensorTag | None:
    return value if is_tag(value) else None
