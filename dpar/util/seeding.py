"""Seeds the global generators of torch, NumPy and Python, and puts them back."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_for_data(*keys: int) -> None:
    """Seed the CPU's generators from `keys`. It is quick enough to call for each sample."""
    # Python's and NumPy's generators are the same algorithm, so each gets a seed of its own.
    digest = hashlib.blake2b(b"%d " * len(keys) % keys, digest_size=12).digest()
    for_torch, for_numpy, for_python = struct.unpack("<3I", digest)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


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
    states: tuple[Any, ...] = torch.get_rng_state(), np.random.get_state(), random.getstate()
    on_gpu = None if device == "cpu" else torch.cuda.get_rng_state(device)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)
