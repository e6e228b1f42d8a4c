"""Seeds the global generators of torch, NumPy and Python, and puts them back."""

import hashlib
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_three_seeds = struct.Struct("<3I").unpack


def data_seeder(*keys: int) -> Callable[[int], None]:
    """A function that seeds the CPU's generators from `keys` and the number that it is given.

    Stored runs resume with these draws, so the seeds must never change.
    """
    hash_of_keys = hashlib.blake2b(b"%d " * len(keys) % keys, digest_size=12)
    seed_torch, seed_numpy = torch.default_generator.manual_seed, np.random.seed

    def seed(number: int) -> None:
        whole = hash_of_keys.copy()
        whole.update(b"%d " % number)
        # Python's and NumPy's generators are the same algorithm, so each gets a seed of its own.
        for_torch, for_numpy, for_python = _three_seeds(whole.digest())
        seed_torch(for_torch)
        seed_numpy(for_numpy)
        random.seed(for_python)

    return seed


def seed_all(device: str, *keys: object) -> None:
    """Seed the CPU's generators and that of `device` from `keys`."""
    np.random.seed(derive_seed("numpy", *keys))
    random.seed(derive_seed("python", *keys))
    torch.default_generator.manual_seed(derive_seed("torch", *keys))
    if device != "cpu":
        torch.cuda.manual_seed(derive_seed("cuda", *keys))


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
