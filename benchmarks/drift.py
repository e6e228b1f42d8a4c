"""What the drift check adds to a step, at its default interval."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import dpar
from benchmarks.timing import Row, interleave
from benchmarks.workloads import WORKLOADS, Workload
from dpar import Communicator

_INTERVAL = (
    inspect.signature(dpar.create_multi_node_optimizer).parameters["drift_every_steps"].default
)


class _Job:
    def __init__(self, comm: Communicator, workload: Workload, **options: Any) -> None:
        self._comm, self._batch = comm, workload.batch(comm.rank, comm.device)
        self._model = dpar.convert_batchnorm(workload.fresh_model(comm.device), comm)
        plain = torch.optim.AdamW(self._model.parameters(), fused=True)
        self.optimizer = dpar.create_multi_node_optimizer(plain, comm, model=self._model, **options)

    def backward(self) -> None:
        x, y = self._batch
        self.optimizer.zero_grad()
        total = F.cross_entropy(self._model(x), y, reduction="sum")
        dpar.global_mean(total, len(y), self._comm).backward()

    def watch(self) -> None:
        """The drift check's part of a step that is not checked."""
        wrapper = self.optimizer.check_drift.__self__  # type: ignore[attr-defined]
        if wrapper._sharding is None:
            wrapper._drift.before_update()
        else:
            wrapper._drift.before_sharded_update("an update")
        wrapper._drift._step -= 1
        wrapper._drift.after_step()

    def step(self) -> None:
        self.backward()
        self.optimizer.step()


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    """Times the checks alone, since they are far smaller than the noise of a step."""
    for name in only or ["mlp", "transformer", "resnet", "tiny tensors"]:
        for shard in (False, True):
            make = partial(_Job, comm, WORKLOADS[name], shard=shard)
            unchecked, due, between = make(drift_every_steps=0), make(), make()
            for _ in range(2):  # Its third step is the first with no check.
                between.step()
            for job in (due, between):
                job.backward()
            calls = {
                "step": unchecked.step,
                "check": due.optimizer.check_drift.__self__._drift.before_update,  # type: ignore[attr-defined]
                "every step": between.watch,
            }
            ms = {key: np.median(each) for key, each in interleave(comm, calls, rounds).items()}
            check_ms = ms["check"]
            yield {
                "model": name,
                "shard": shard,
                "step_ms": float(ms["step"]),
                "check_ms": float(check_ms),
                "other_steps_ms": float(ms["every step"]),
                "percent": float(100 * (check_ms / _INTERVAL + ms["every step"]) / ms["step"]),
            }
