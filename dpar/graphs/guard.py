"""The Python state that a graph has baked in, and a quick test that it still holds.

The test runs before every replay, so it makes a few native calls on long lists.
"""

import dis
import gc
import inspect
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.graphs.trace import Storage, is_plain
from dpar.util.batches import map_batch

_VALUES = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_contents, _gradient = attrgetter("cell_contents"), attrgetter("grad")
_tensor_state = attrgetter("requires_grad")

# A table, one of its keys, and a name for messages.
Slot = tuple[dict[Any, Any], Any, str]


class UnreplayableError(Exception):
    """Its text goes on from "the step"."""


def signature(tree: Any, tensors: list[Tensor]) -> str:
    """What a graph takes for granted of arguments or results. Adds their tensors to the list."""

    def of_tensor(tensor: Tensor) -> object:
        if tensor.requires_grad or not (tensor.is_cuda and is_plain(tensor)):
            raise UnreplayableError(
                "takes or returns a tensor that is not on the GPU, is sparse or requires a gradient"
            )
        tensors.append(tensor)
        return f"{tensor.shape}{tensor.stride()}{tensor.dtype}{tensor.device}"

    def of_other(value: object) -> object:
        if isinstance(value, nn.Module | Optimizer):
            return id(value)
        if isinstance(value, _VALUES):
            return value
        raise UnreplayableError(f"takes or returns a {type(value).__name__}, which may change")

    return repr(map_batch(of_tensor, tree, of_other))


def slots_of(table: dict[Any, Any], owner: str) -> list[Slot]:
    """Its entries, and those of the dicts in it, such as a module's parameters."""
    tables = [table, *(each for each in table.values() if isinstance(each, dict))]
    keys = ((each, key) for each in tables for key in each if isinstance(key, str))
    return [(each, key, f"{owner}.{key}") for each, key in keys]


class Guard:
    """Notes the values in `slots`, and in the variables that `function` itself names.

    The graph also needs `storages` alive, and the gradients of `accumulating` in place.
    """

    def __init__(
        self,
        slots: list[Slot],
        function: Callable[..., Any] | None = None,
        storages: Iterable[Storage] = (),
        accumulating: Iterable[Tensor] = (),
    ) -> None:
        global_slots, cells = _variables_of(function)
        slots = slots + global_slots
        self._tables, self._keys = [each[0] for each in slots], [each[1] for each in slots]
        self._cells, self._accumulating = list(cells.values()), list(accumulating)
        self._names = [*(each[2] for each in slots), *cells, *["a .grad"] * len(self._accumulating)]
        self._values = self._read()
        self._containers = [each for each in self._values if isinstance(each, dict | list)]
        tensors = (each for each in self._values if isinstance(each, Tensor))
        self._tensors = [each for each in tensors if each.is_cuda and is_plain(each)]
        self._lengths, self._tensor_states = self._measure()
        self._freed: list[object] = []
        alive = (each() for each in storages)
        self._references = [weakref.ref(e, self._freed.append) for e in alive if e is not None]

    def change(self) -> str:
        """What has changed, or nothing."""
        values, (lengths, tensor_states) = self._read(), self._measure()
        if not all(map(is_, values, self._values)):
            for name, now, before in zip(self._names, values, self._values, strict=True):
                if now is not before and not (_is_value(now, before) and now == before):
                    return name
            self._values = values
        if lengths != self._lengths:
            grown = zip(self._containers, lengths, self._lengths, strict=True)
            changed = next(each for each, now, before in grown if now != before)
            return next(n for n, v in zip(self._names, values, strict=True) if v is changed)
        if tensor_states != self._tensor_states:
            return "a tensor's memory or requires_grad"
        return "a tensor that it uses" if self._freed else ""

    def _read(self) -> list[Any]:
        slots = map(dict.get, self._tables, self._keys)
        return [*slots, *map(_contents, self._cells), *map(_gradient, self._accumulating)]

    def _measure(self) -> tuple[list[int], list[object]]:
        states = [*map(Tensor.data_ptr, self._tensors), *map(_tensor_state, self._tensors)]
        return list(map(len, self._containers)), states


def _is_value(*objects: object) -> bool:
    return all(_is_value(*e) if type(e) is tuple else isinstance(e, _VALUES) for e in objects)


def _variables_of(function: Any) -> tuple[list[Slot], dict[str, Any]]:
    """Its globals, and the cells of its closure that hold a value."""
    function = inspect.unwrap(function)
    if (code := getattr(function, "__code__", None)) is None:
        return [], {}
    names = {each.argval for each in dis.get_instructions(code) if "_GLOBAL" in each.opname}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    filled = {name: cell for name, cell in cells.items() if gc.get_referents(cell)}
    return [(function.__globals__, name, name) for name in sorted(names)], filled
