"""What the gradient exchange costs in time and memory, at one size and at ten times that."""

import tracemalloc
from collections.abc import Iterator

import numpy as np
import torch

import dpar
from benchmarks.contenders import Dpar, Plain
from benchmarks.timing import Row
from benchmarks.workloads import TinyTensors, Workload, mlp
from dpar import Communicator

_WORKLOADS = {
    "5M parameters": Workload(lambda: mlp(1024, 5), (8, 1024)),
    "50M parameters": Workload(lambda: mlp(1024, 50), (8, 1024)),
    "400 tensors": Workload(lambda: TinyTensors(400), (8, 32)),
    "4,000 tensors": Workload(lambda: TinyTensors(4000), (8, 32)),
}


def measure(world: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    for backend in ("shm", "mpi"):
        for name in only or _WORKLOADS:
            comm = dpar.create_communicator(backend, device="cpu")
            yield {
                "workload": name,
                "backend": backend,
                **_footprint(comm, _WORKLOADS[name], rounds),
            }


def _footprint(comm: Communicator, workload: Workload, rounds: int) -> Row:
    """tracemalloc sees NumPy's buffers and Python's objects, and the profiler sees torch's."""
    plain = Plain(workload, comm)
    floor_held, _ = _traced_bytes(plain)
    floor_torch = _torch_bytes_allocated(plain)
    del plain

    step = Dpar(workload, comm)
    held, transient = _traced_bytes(step)
    times = []
    for _ in range(rounds):
        before = comm.communication_s
        step()
        times.append(comm.communication_s - before)
    return {
        "gradient_mib": sum(each.nbytes for each in step.model.parameters()) / 2**20,
        # The rank that arrives last does not wait.
        "exchange_ms": 1000 * float(np.median(comm.allreduce(np.array(times), "min"))),
        "held_mib": (held - floor_held) / 2**20,
        "allocated_kib_a_step": (transient + _torch_bytes_allocated(step) - floor_torch) / 2**10,
    }


def _traced_bytes(step: Plain) -> tuple[int, int]:
    """What the first steps leave allocated, and how far above that a later one rises."""
    tracemalloc.start()
    for _ in range(4):  # The fifth has no drift check.
        step()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.reset_peak()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held, peak - held


def _torch_bytes_allocated(step: Plain) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.kineto_results.events()
    return sum(max(0, event.nbytes()) for event in events if event.name() == "[memory]")
