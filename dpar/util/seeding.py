"""Seeds the global generators of torch, NumPy and Python, and puts them back."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_three_seeds = struct.Struct("<3I").unpack


class DataSeeder:
    """Seeds the CPU's generators from `keys` and a number.

    Stored runs resume with these draws, so the seeds must never change.
    """

    def __init__(self, *keys: int) -> None:
        self._hash = hashlib.blake2b(b"%d " * len(keys) % keys, digest_size=12)

    def seed_torch(self, number: int) -> tuple[int, ...]:
        """Seed only torch's generator, which takes a fraction of the time. Return all the seeds."""
        whole = self._hash.copy()
        whole.update(b"%d " % number)
        # Python's and NumPy's generators are the same algorithm, so each gets a seed of its own.
        seeds = _three_seeds(whole.digest())
        torch.default_generator.manual_seed(seeds[0])
        return seeds

    def seed(self, number: int) -> None:
        _, for_numpy, for_python = self.seed_torch(number)
        np.random.seed(for_numpy)
        random.seed(for_python)

    def has_drawn_since(self, number: int) -> bool:
        """Whether NumPy's or Python's generator has moved since `seed(number)`. It moves them."""
        following = np.random.random(), random.random()
        self.seed(number)
        return following != (np.random.random(), random.random())


def seed_all(device: str, *keys: object) -> None:
    """Seed the CPU's generators and that of `device` from `keys`."""
    np.random.seed(derive_seed("numpy", *keys))
    random.seed(derive_seed("python", *keys))
    torch.default_generator.manual_seed(derive_seed("torch", *keys))
    if device != "cpu":
        seed_gpu(device, derive_seed("cuda", *keys))


def seed_gpu(device: str, seed: int) -> None:
    """Seed the generator of `device`, which need not be this thread's current one."""
    with torch.cuda.device(device):
        torch.cuda.manual_seed(seed)


def derive_seed(*keys: object) -> int:
    """32 bits that depend on the text of every key."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=4).digest())


@contextmanager
def random_state_kept(device: str = "cpu") -> Iterator[None]:
    """Put the CPU's generators, and that of `device`, back as they were before the block."""
    states: tuple[Any, ...] = torch.get_rng_state(), _numpy_state(), random.getstate()
    on_gpu = None if device == "cpu" else torch.cuda.get_rng_state(device)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)


def _numpy_state() -> dict[str, Any]:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # `set_state` reads the words one by one, which is several times quicker from a list.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state
