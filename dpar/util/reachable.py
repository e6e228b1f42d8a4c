"""Walks the objects that one leads to: through attributes, containers, closures and globals."""

import functools
import gc
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 20_000
_LONG = 256  # A longer container is taken for data, unless it holds objects or generators.
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, PurePath)
_CONTAINERS = (list, tuple, deque, dict)
_LIBRARIES = ("site-packages", "dist-packages")


def instances_of(kind: type) -> list[Any]:
    """All in this process, for objects that register nowhere. It looks at every object."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def reachable(
    root: Any, is_leaf: Callable[[Any], bool], ignoring: Iterable[Any] = ()
) -> Iterator[tuple[str, Any]]:
    """Each with its path, apart from numbers, text and arrays. It does not look into a leaf.

    It goes breadth first, and takes long containers last, so that they do not use up the limit.
    """
    seen = {id(each): each for each in ignoring}
    queue, long_ones = deque([("", root)]), deque[tuple[str, Any]]()
    while queue or long_ones:
        path, value = (queue or long_ones).popleft()
        yield path, value
        for name, part in () if is_leaf(value) else parts_of(value):
            if len(seen) > _MOST_OBJECTS:
                break
            if not issubclass(type(part), _DATA) and id(part) not in seen:
                seen[id(part)] = part
                (long_ones if is_long(part) else queue).append((f"{path}/{name}", part))


def parts_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """Runs no code of the value's own, such as a property."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        yield from _items(value)
    if kind is types.FunctionType:
        yield from _used_by(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (("self", value.__self__), ("function", getattr(value, "__func__", None)))
    elif kind is functools.partial:
        yield from (("function", value.func), ("args", value.args), ("kwargs", value.keywords))
    elif kind in (staticmethod, classmethod):
        yield "function", value.__func__
    elif issubclass(kind, type):
        for base in value.__mro__:
            if _is_the_users(base.__module__):
                yield from list(vars(base).items())
    elif kind is types.SimpleNamespace or not _is_standard_or_ours(kind.__module__):
        yield from _attributes(value)
        yield "class", kind


def _base_of(container: Any) -> Any:
    """Its methods are used in place of a subclass's, which may read data."""
    return next(each for each in _CONTAINERS if issubclass(type(container), each))


def is_long(value: Any) -> bool:
    """Whether it is a container that is taken for data."""
    return issubclass(type(value), _CONTAINERS) and _base_of(value).__len__(value) > _LONG


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    base = _base_of(container)
    for index, value in enumerate(
        dict.values(container) if base is dict else base.__iter__(container)
    ):
        if not index and is_long(container) and issubclass(type(value), _DATA + _CONTAINERS):
            return
        yield index, value


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    with suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if inspect.ismemberdescriptor(slot):
                with suppress(AttributeError):
                    yield name, slot.__get__(value)


def _used_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not yet assigned.
            yield name, cell.cell_contents
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    if _is_the_users(function.__module__):
        names, scope = list(_names_in(function.__code__)), function.__globals__
        for name in names:
            yield name, (value := scope.get(name))
            if type(value) is types.ModuleType and _is_the_users(value.__name__):
                yield from ((f"{name}.{each}", vars(value).get(each)) for each in names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_standard_or_ours(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package == "dpar" or package in sys.stdlib_module_names


@functools.cache
def _is_the_users(module: Any) -> bool:
    """A library's globals would lead through the whole of it."""
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_installed = any(part in _LIBRARIES for part in path.parts)
    return module == "__main__" or not (is_installed or _is_standard_or_ours(module))
