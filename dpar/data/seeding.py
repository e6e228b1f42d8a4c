"""Gives data code its own use of the global generators of torch, NumPy and Python."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_everything(*keys: int) -> None:
    # Python's and NumPy's generators are the same algorithm, so each gets a seed of its own.
    digest = hashlib.blake2b(b"%d " * len(keys) % keys, digest_size=12).digest()
    for_torch, for_numpy, for_python = struct.unpack("<3I", digest)
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


@contextmanager
def random_state_kept() -> Iterator[None]:
    states: tuple[Any, ...] = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
