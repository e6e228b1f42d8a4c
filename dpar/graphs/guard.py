"""The Python state that a graph has baked in, and a quick test that it still holds."""

import dis
import gc
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, call, is_
from types import CellType, CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar.graphs.signature import VALUES, is_plain

_requires_grad = attrgetter("requires_grad")


class Probe(NamedTuple):
    """Reads one value before each replay, with a native call."""

    name: str
    read: Callable[[], Any]


Table = tuple[str, dict[Any, Any]]  # With its name.


class Guard:
    """Notes the values of `probes` and in `tables`, with the lengths of lists and dicts among them.

    It also notes their tensors' addresses and flags, and whether `storages` stay allocated. A model
    has thousands of values, so the test is a few passes over long lists.
    """

    def __init__(
        self,
        probes: Iterable[Probe] = (),
        tables: Iterable[Table] = (),
        storages: Iterable[torch.UntypedStorage] = (),
    ) -> None:
        probes, tables = list(probes), list(tables)
        self._probes = [each.read for each in probes]
        self._views = [table.values() for _, table in tables]
        self._values = [*map(call, self._probes), *chain(*self._views)]
        names = [each.name for each in probes]
        names += [f"{n}.{k}" if isinstance(k, str) else n for n, table in tables for k in table]
        named = list(zip(names, self._values, strict=True))
        sized = {id(v): (n, v) for n, v in named + tables if isinstance(v, dict | list)}.values()
        tensors = [(n, v) for n, v in named if isinstance(v, Tensor) and is_plain(v)]
        self._names = [name for name, _ in chain(sized, tensors, tensors, named)]
        self._sized, self._tensors = [v for _, v in sized], [v for _, v in tensors]
        self._numbers = self._measure()
        self._freed: list[object] = []
        self._references = [weakref.ref(each, self._freed.append) for each in storages]

    def change(self) -> str:
        """What has changed, or nothing."""
        values, numbers = [*map(call, self._probes), *chain(*self._views)], self._measure()
        if numbers != self._numbers or not all(map(is_, values, self._values)):
            # The lengths go first, as the values line up only while those are the same.
            rows = zip(self._names, numbers + values, self._numbers + self._values, strict=True)
            for name, now, before in rows:
                if now is not before and not (_is_value(now, before) and now == before):
                    return name
            self._values = values
        return "a tensor that it uses" if self._freed else ""

    def _measure(self) -> list[Any]:
        addresses, flags = map(Tensor.data_ptr, self._tensors), map(_requires_grad, self._tensors)
        return [*map(len, self._sized), *addresses, *flags]


def attribute(owner: object, key: str, name: str) -> Probe:
    """Messages call the `owner` by that `name`."""
    return Probe(f"{name}.{key}", partial(getattr, owner, key))


def tables_of(owner: object) -> list[Table]:
    """Its attributes, and the dicts among them, such as a module's parameters and hooks.

    Most of a module's are empty. Those are left to the test of lengths, which is quicker.
    """
    name, attributes = type(owner).__name__, vars(owner)
    inner = ((f"{name}.{k}", v) for k, v in attributes.items() if isinstance(v, dict) and v)
    return [(name, attributes), *inner]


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
