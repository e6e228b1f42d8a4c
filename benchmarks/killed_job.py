"""The job that benchmarks/kills.py kills: the parts of a config, and the same as a DDP script.

Each rank appends a line to the file STEP_LOG when it has finished a step, and says there whether a
save has paused that step or run beside it.
"""

import math
import os
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.workloads import WORKLOADS

BATCH_A_RANK, SAMPLES, RATE = 64, 4096, 1e-5


def model() -> nn.Module:
    return nn.Sequential(nn.Dropout(0.1), WORKLOADS["mlp"].model())


def data() -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(SAMPLES, 1024, generator=generator)
    return TensorDataset(x, torch.randint(10, (SAMPLES,), generator=generator))


def log_step(rank: int, step: int, is_disturbed: bool) -> None:
    with open(os.environ["STEP_LOG"], "a") as log:
        log.write(f"{rank} {os.getpid()} {step} {time.monotonic()} {is_disturbed}\n")


class StepLog:
    """dpar writes each save on a new thread, which may have come and gone within a step."""

    def __init__(self) -> None:
        self._writers: list[threading.Thread] = []

        def note_writer(*_: object) -> None:
            sys.setprofile(None)
            if (thread := threading.current_thread()).name == "dpar-checkpoint":
                self._writers.append(thread)

        threading.setprofile(note_writer)

    def on_step(self, run: Any) -> None:
        log_step(run.comm.rank, run.step, bool(self._writers))
        self._writers = [each for each in self._writers if each.is_alive()]


def train_with_ddp(checkpoint: Path, between_kills_s: float) -> None:
    """torchrun's usual recipe: rank 0 saves now and then, and every start loads the latest.

    It saves at the interval that loses least, by Young's rule, from the median time of its own
    saves. Unlike dpar, it is told the time between the kills, and its saves have no limit.
    """
    # Each attempt needs keys of its own in torchrun's store, or it may meet the last one's.
    store, rank, size = next(dist.rendezvous("env://"))
    own_keys = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=size)
    net, (x, y), step = model(), data().tensors, 0
    costs_s: list[float] = []
    optimizer = torch.optim.AdamW(net.parameters(), RATE, fused=True)
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step, costs_s = saved["step"], saved["costs_s"]
    replica = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    saved_at, has_saved = time.monotonic(), False
    while True:
        mine = ((step * size + rank) * BATCH_A_RANK + torch.arange(BATCH_A_RANK)) % SAMPLES
        optimizer.zero_grad()
        F.cross_entropy(replica(x[mine]), y[mine]).backward()
        optimizer.step()
        step += 1
        log_step(rank, step, has_saved)
        cost_s, now = statistics.median(costs_s or [0]), time.monotonic()
        if has_saved := rank == 0 and now - saved_at >= math.sqrt(2 * cost_s * between_kills_s):
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state | {"costs_s": costs_s}, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            saved_at = time.monotonic()
            costs_s.append(saved_at - now)


if __name__ == "__main__":
    train_with_ddp(Path(sys.argv[1]), float(sys.argv[2]))
