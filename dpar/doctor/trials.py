"""Runs a back end against answers that NumPy works out alone."""

import importlib
import statistics
import time
from typing import Any

import numpy as np

from dpar import Communicator
from dpar.doctor.wording import size

# Longer than a chunk and a shared-memory slot, and a multiple of neither.
_COUNTS = (1, 1000, 300_001)
_BANDWIDTH_BYTES = 16 << 20
_REPEATS = 7


class WrongResultError(Exception):
    """A collective ended, but with a wrong value."""


def try_allreduce(comm: Communicator) -> str:
    """Collective. Results are compared last, so that a rank with a wrong one stays in step."""
    mine = [_values(comm.rank, count) for count in _COUNTS]
    sums = [_to_host(comm.allreduce(_to_device(comm, array))) for array in mine]
    means = [_to_device(comm, array) for array in mine]
    comm.mean_gradients(means)
    speed = _speed(comm) if comm.size > 1 else "; one rank has no bandwidth to measure"
    for count, total, mean in zip(_COUNTS, sums, means, strict=True):
        expected = sum((_values(rank, count) for rank in range(comm.size)), np.zeros(count))
        _require("allreduce", total, expected)
        # Each of the ranks' terms, all below 100 / size, and each partial sum is rounded once.
        rounding = 100 * np.finfo(np.float32).eps * comm.size
        _require("mean_gradients", _to_host(mean), expected / comm.size, rounding)
    return f"correct{speed}"


def _speed(comm: Communicator) -> str:
    latency_s, large_s = _time_s(comm, 4), _time_s(comm, _BANDWIDTH_BYTES)
    bandwidth = f"{_BANDWIDTH_BYTES / large_s / 1e9:.3g} GB/s for {size(_BANDWIDTH_BYTES)}"
    return f"; {bandwidth}, {latency_s * 1e6:.0f} microseconds for 4 bytes"


def _time_s(comm: Communicator, nbytes: int) -> float:
    array, times = _to_device(comm, np.zeros(nbytes // 4, np.float32)), []
    for _ in range(_REPEATS):
        comm.barrier()
        start = time.perf_counter()
        _to_host(comm.allreduce(array)[:1])  # Reading a value waits for the GPU.
        times.append(time.perf_counter() - start)
    return max(comm.allgather_object(statistics.median(times)))


def _values(seed: int, count: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(1, 100, count).astype(np.float32)


def _to_device(comm: Communicator, array: np.ndarray) -> Any:
    return array.copy() if comm.device == "cpu" else importlib.import_module("cupy").asarray(array)


def _to_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def _require(what: str, actual: np.ndarray, expected: np.ndarray, rounding: Any = 0) -> None:
    right = np.abs(actual.astype(np.float64) - expected.astype(np.float64)) <= rounding
    if not right.all():
        raise WrongResultError(f"{what} is wrong in {(~right).sum()} of {len(right)} values.")
