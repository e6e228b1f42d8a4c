"""Saves and restores the global random generators of each rank."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from dpar.communicator import Communicator, group_of
from dpar.nn.random_streams import RandomStreams
from dpar.util.seeding import derive_seed, seed_gpu


class _Generator(NamedTuple):
    get: Callable[[], np.ndarray]
    set: Callable[[np.ndarray], object]
    seed: Callable[[int], object]


# A Mersenne Twister's 624 words, its position and its spare normal all fit float64 exactly.
def _get_numpy() -> np.ndarray:
    state: Any = np.random.get_state()
    return np.concatenate([state[1], state[2:]], dtype=np.float64)


def _set_numpy(state: np.ndarray) -> None:
    words, (position, has_normal, normal) = state[:624].astype(np.uint32), state[624:]
    np.random.set_state(("MT19937", words, int(position), int(has_normal), normal))


def _get_python() -> np.ndarray:
    _, words, normal = random.getstate()
    return np.array([*words, *([] if normal is None else [normal])], np.float64)


def _set_python(state: np.ndarray) -> None:
    normal = float(state[625]) if len(state) > 625 else None
    random.setstate((3, tuple(map(int, state[:625])), normal))


def _generators(device: str) -> dict[str, _Generator]:
    generators = {
        "numpy": _Generator(_get_numpy, _set_numpy, np.random.seed),
        "python": _Generator(_get_python, _set_python, random.seed),
        "torch": _Generator(
            lambda: torch.get_rng_state().numpy(),
            lambda state: torch.set_rng_state(torch.tensor(state)),
            torch.default_generator.manual_seed,
        ),
    }
    if device != "cpu":
        generators["cuda"] = _Generator(
            lambda: torch.cuda.get_rng_state(device).numpy(),
            lambda state: torch.cuda.set_rng_state(torch.tensor(state), device),
            lambda seed: seed_gpu(device, seed),
        )
    return generators


def gather(comm: Communicator) -> list[dict[str, np.ndarray]]:
    """The state of each rank's generators, by name. Collective."""
    mine = {name: generator.get() for name, generator in _generators(comm.device).items()}
    return group_of(comm).allgather_object(mine, "saving random state")


def restore(comm: Communicator, saved: list[dict[str, np.ndarray]]) -> None:
    """Load what `gather` gave. Collective.

    On another number of ranks, a generator that is alike on all ranks now, or was so then, gets
    rank 0's state on all. The others stay apart.
    """
    current = gather(comm)
    for name, generator in _generators(comm.device).items():
        if name not in saved[0]:
            continue
        is_shared = _is_alike(current, name) or (len(saved) > 1 and _is_alike(saved, name))
        if len(saved) != comm.size and is_shared:
            generator.set(saved[0][name])
        elif comm.rank < len(saved):
            generator.set(saved[comm.rank][name])
        else:
            generator.seed(derive_seed(saved[0][name].tobytes(), comm.rank))
    group_of(comm).shared(RandomStreams).compare()


def _is_alike(ranks: list[dict[str, np.ndarray]], name: str) -> bool:
    return all(np.array_equal(each[name], ranks[0][name]) for each in ranks)
