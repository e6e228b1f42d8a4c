"""comm.allreduce on a user's own tensor, beside gloo and plain MPI_Allreduce."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.timing import Row, interleave, summarise
from dpar import Communicator

SIZES = [1 << power for power in range(10, 29, 2)]


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    for nbytes in map(int, only or SIZES):
        tensor = torch.empty(nbytes // 4)
        contenders = _contenders(comm, tensor)
        for name, call in contenders.items():
            tensor.fill_(comm.rank + 1)
            call()
            if not tensor.eq(comm.size * (comm.size + 1) // 2).all():
                raise AssertionError(f"{name} gave a wrong sum of {nbytes} bytes")
        tensor.zero_()  # Stays finite however often it is summed.
        times = interleave(comm, contenders, rounds, calls=min(50, max(1, (8 << 20) // nbytes)))
        for name in contenders:
            ratio = float(np.median(times[name] / times["dpar"]))
            yield {
                "bytes": nbytes,
                "contender": name,
                **summarise(times[name]),
                "dpar_speed_up": ratio,
            }


def _contenders(comm: Communicator, tensor: torch.Tensor) -> dict[str, Callable[[], object]]:
    from mpi4py import MPI

    array = tensor.numpy()
    return {
        "gloo": lambda: dist.all_reduce(tensor),
        "plain MPI": lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array),
        "dpar": lambda: comm.allreduce(tensor),
    }
