"""Finds the random generators that a data set, a transform or a sampler holds for itself."""

import functools
import hashlib
import inspect
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from dpar.util.seeding import DataSeeder, random_state_kept

_MOST_OBJECTS = 20_000
_LONG = 256  # A longer container is taken for data, unless it holds objects or generators.
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, PurePath)
_CONTAINERS = (list, tuple, deque, dict)
_LIBRARIES = ("site-packages", "dist-packages")
_owner = operator.attrgetter("__self__")
_GLOBALS = torch.default_generator, _owner(np.random.rand), _owner(random.seed)


class OwnGenerators:
    """Those that `root` leads to, by path: through attributes, containers, closures and globals.

    The global generators are left out.
    """

    def __init__(self, root: Any, ignoring: Any = None) -> None:
        self._root, self._ignored = root, ignoring
        self._found: dict[str, Any] = {}
        self.search()

    def __bool__(self) -> bool:
        return bool(self._found)

    def search(self) -> bool:
        """Look again, since some are made on first use. Return whether anything has changed."""
        before, self._found = self._found, dict(_search(self._root, self._ignored))
        return before != self._found

    def seed(self, *keys: int) -> None:
        for path, generator in self._found.items():
            _seed(generator, hashlib.blake2b(f"{path} {keys}".encode(), digest_size=32).digest())

    def states(self) -> dict[str, Any]:
        """As plain values, which compare with == and fit in a checkpoint."""
        return {path: _state(generator) for path, generator in self._found.items()}

    def set_states(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self._found.keys():
            _set_state(self._found[path], states[path])

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Put them back as they were before the block."""
        states = [(generator, _state(generator)) for generator in self._found.values()]
        try:
            yield
        finally:
            for generator, state in states:
                _set_state(generator, state)


class PrivateGlobals:
    """Inside it, the global generators are those of one round of a sampler or a stream.

    They begin at `states`, or else are seeded, and go on from one block to the next.
    """

    def __init__(self, seed: int, round: int, states: list[Any] | None = None) -> None:
        self._seeder, self.states = DataSeeder(seed, round, 0), states

    def __enter__(self) -> None:
        self._outside = random_state_kept()
        self._outside.__enter__()
        if self.states is None:
            self._seeder.seed(0)
        for generator, state in zip(_GLOBALS, self.states or (), strict=False):
            _set_state(generator, state)

    def __exit__(self, *exception: object) -> None:
        self.states = list(map(_state, _GLOBALS))
        self._outside.__exit__(None, None, None)


def _search(root: Any, ignored: Any) -> Iterator[tuple[str, Any]]:
    """Breadth first, and long containers last, so that they do not use up the limit."""
    seen = {id(each): each for each in (ignored, *_GLOBALS)}
    queue, long_ones = deque([("", root)]), deque[tuple[str, Any]]()
    while queue or long_ones:
        path, value = (queue or long_ones).popleft()
        if isinstance(value, _KINDS):
            if _can_be_seeded(value):
                yield path, value
            continue
        for name, part in _parts(value):
            if len(seen) > _MOST_OBJECTS:
                break
            if not issubclass(type(part), _DATA) and id(part) not in seen:
                seen[id(part)] = part
                (long_ones if _is_long(part) else queue).append((f"{path}/{name}", part))


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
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


def _is_long(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS) and _base_of(value).__len__(value) > _LONG


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    base = _base_of(container)
    for index, value in enumerate(
        dict.values(container) if base is dict else base.__iter__(container)
    ):
        if not index and _is_long(container) and issubclass(type(value), _DATA + _CONTAINERS):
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


def _can_be_seeded(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu"
    return not isinstance(generator, random.SystemRandom)


def _seed(generator: Any, entropy: bytes) -> None:
    seed = int.from_bytes(entropy[:4])
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif not isinstance(generator, np.random.Generator):
        generator.seed(seed)
    elif type(bits := generator.bit_generator) is np.random.PCG64:
        # NumPy's default. Making a new one to copy its state takes ten times as long.
        words = {"state": int.from_bytes(entropy[:16]), "inc": int.from_bytes(entropy[16:]) | 1}
        state: Any = {"bit_generator": "PCG64", "state": words, "has_uint32": 0, "uinteger": 0}
        bits.state = state
    else:
        bits.state = type(bits)(seed).state


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return [version, list(words), spare]
    if isinstance(generator, np.random.Generator):
        return _with_lists(generator.bit_generator.state)
    return _with_lists(generator.get_state(legacy=False))


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
