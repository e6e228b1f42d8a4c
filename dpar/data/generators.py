"""Finds the random generators that a data set, a transform or a sampler holds for itself."""

import hashlib
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dpar.util.reachable import reachable
from dpar.util.seeding import DataSeeder, random_state_kept

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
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
    for path, value in reachable(root, lambda each: isinstance(each, _KINDS), (ignored, *_GLOBALS)):
        if isinstance(value, _KINDS) and _can_be_seeded(value):
            yield path, value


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
