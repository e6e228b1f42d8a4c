"""Times contenders in turns, so that a noisy machine treats them all alike."""

import random
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from dpar import Communicator

Row = dict[str, Any]


def interleave(
    comm: Communicator,
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    afterwards: Mapping[str, Callable[[], object]] | None = None,
    *,
    warm_up: bool = True,
) -> dict[str, np.ndarray]:
    """Milliseconds a call in each round, on that round's slowest rank.

    With `warm_up`, an untimed call refills the caches before each turn.

    A contender that works in the background begins and ends its timed calls with work in flight,
    as in a long run. `afterwards` then finishes that work before the next contender's turn.
    """
    names, shuffler = list(contenders), random.Random(0)
    times = np.zeros((len(names), rounds))
    for round_ in range(rounds):
        for index in shuffler.sample(range(len(names)), len(names)):
            call, finish = contenders[names[index]], (afterwards or {}).get(names[index])
            if warm_up and not finish:
                call()
            _settle(comm)
            comm.barrier()
            if finish:  # After the barrier, during which its transfers would advance for free.
                call()
                _settle(comm)
            start = time.perf_counter()
            for _ in range(calls):
                call()
            _settle(comm)
            times[index, round_] = 1000 * (time.perf_counter() - start) / calls
            if finish:
                finish()
    return dict(zip(names, comm.allreduce(times, "max"), strict=True))


def summarise(times_ms: np.ndarray) -> Row:
    low, median, high = np.percentile(times_ms, [25, 50, 75]).tolist()
    return {"ms": median, "quartiles_ms": [low, high]}


def start_torch_distributed(comm: Communicator) -> None:
    address = "127.0.0.1" if comm.local_size == comm.size else socket.gethostname()
    store = dist.TCPStore(address, 0, None, True) if comm.rank == 0 else None
    address, port = comm.broadcast_object((address, store.port if store else 0))
    dist.init_process_group(
        "gloo" if comm.device == "cpu" else "nccl",
        store=store or dist.TCPStore(address, port),
        rank=comm.rank,
        world_size=comm.size,
    )


def _settle(comm: Communicator) -> None:
    if comm.device != "cpu":
        torch.cuda.synchronize()
