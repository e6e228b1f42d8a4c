"""The Python state that a graph has baked in, and a quick test that it still holds."""

import dis
import gc
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import call, is_
from types import CellType, CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar.graphs.signature import VALUES, is_plain


class Probe(NamedTuple):
    """Reads one value before each replay. A model has thousands, so `read` is a native call."""

    name: str
    read: Callable[[], Any]


class Guard:
    """Notes what the `probes` read, with a container's length and a tensor's address and flag.

    The graph also needs `storages` to stay allocated, and `counts` to stay equal.
    """

    def __init__(
        self,
        probes: Iterable[Probe] = (),
        counts: Iterable[Probe] = (),
        storages: Iterable[torch.UntypedStorage] = (),
    ) -> None:
        probes, counts = list(probes), list(counts)
        self._values = [each.read() for each in probes]
        for (name, _), value in zip(probes, self._values, strict=True):
            if isinstance(value, dict | list):
                counts.append(Probe(name, partial(len, value)))
            elif isinstance(value, Tensor) and is_plain(value):
                counts += [Probe(name, value.data_ptr), attribute(value, "requires_grad", name)]
        self._names = [each.name for each in probes + counts]
        self._probes, self._counts = ([each.read for each in group] for group in (probes, counts))
        self._numbers = list(map(call, self._counts))
        self._freed: list[object] = []
        self._references = [weakref.ref(each, self._freed.append) for each in storages]

    def change(self) -> str:
        """What has changed, or nothing."""
        values, numbers = list(map(call, self._probes)), list(map(call, self._counts))
        if not all(map(is_, values, self._values)) or numbers != self._numbers:
            rows = zip(self._names, values + numbers, self._values + self._numbers, strict=True)
            for name, now, before in rows:
                if now is not before and not (_is_value(now, before) and now == before):
                    return name
            self._values = values
        return "a tensor that it uses" if self._freed else ""


def attribute(owner: object, key: str, name: str) -> Probe:
    """Messages call the `owner` by that `name`."""
    return Probe(f"{name}.{key}", partial(getattr, owner, key))


def entries(table: dict[Any, Any], name: str) -> list[Probe]:
    """Its own, and those of the dicts in it, such as a module's parameters."""
    tables = [table, *(each for each in table.values() if isinstance(each, dict))]
    keys = ((each, key) for each in tables for key in each if isinstance(key, str))
    return [Probe(f"{name}.{key}", partial(each.get, key)) for each, key in keys]


def spelled_in(function: Any) -> Iterator[Probe]:
    """What the function's own code spells out from outside: `beta`, `self.beta`, `cfg["beta"]`."""
    owner, function = getattr(function, "__self__", None), inspect.unwrap(function)
    if (code := getattr(function, "__code__", None)) is None:
        return
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: cell for name, cell in cells if gc.get_referents(cell)}  # Not the unset.
    if owner is not None and code.co_argcount:
        variables[code.co_varnames[0]] = CellType(owner)
    probe = None
    for operation, word in _instructions(code):
        value: Any = probe.read() if probe else None
        is_key = isinstance(value, dict) and operation == "LOAD_CONST" and isinstance(word, str)
        if "_GLOBAL" in operation:
            probe = Probe(word, partial(function.__globals__.get, word))
        elif ("_DEREF" in operation or "_FAST" in operation) and word in variables:
            probe = Probe(word, partial(getattr, variables[word], "cell_contents"))
        elif probe and is_key:
            probe = Probe(f"{probe.name}[{word!r}]", partial(value.get, word))
        elif probe and operation.endswith("_ATTR") and word in getattr(value, "__dict__", ()):
            probe = Probe(f"{probe.name}.{word}", partial(vars(value).get, word))
        elif operation not in ("COPY", "EXTENDED_ARG"):  # `self.count += 1` has the first.
            probe = None
        if probe:
            yield probe


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):  # A comprehension, or an inner function.
            yield from _instructions(each.argval)
        # From Python 3.13 on, one instruction may name two variables.
        for word in each.argval if each.opname.count("_FAST") == 2 else [each.argval]:
            yield each.opname.replace("_METHOD", "_ATTR"), word


def _is_value(*objects: object) -> bool:
    return all(_is_value(*e) if type(e) is tuple else isinstance(e, VALUES) for e in objects)
