"""Saving a model and its AdamW state: dpar beside torch.distributed.checkpoint's async_save."""

import ctypes
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import dpar
from benchmarks.timing import Row
from benchmarks.workloads import mlp
from dpar import Communicator
from dpar.nn.fingerprints import fingerprints
from dpar.util.torch_private import tensors_among

_SIZES = {"10M": (1024, 10), "100M": (2048, 24)}  # The width and the layers.


class _Contender:
    """A model that has taken one step, and a way to save it."""

    def __init__(self, size: str, comm: Communicator, folder: Path, sharded: bool) -> None:
        torch.manual_seed(0)
        self.comm, self.folder, self.model = comm, folder, mlp(*_SIZES[size])
        self.optimizer = self.make_optimizer(sharded)
        self.model(torch.randn(2, _SIZES[size][0])).sum().backward()
        self.optimizer.step()

    def make_optimizer(self, sharded: bool) -> Any:
        raise NotImplementedError

    def save(self, step: int) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        raise NotImplementedError

    def restore(self, step: int) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Let the folder go."""

    def tensors(self) -> list[torch.Tensor]:
        """This rank's weights and state."""
        parameters = list(self.model.parameters())
        states = [self.optimizer.state.get(each, {}) for each in parameters]
        found = (each.detach() for each in tensors_among([parameters, states]))
        return [getattr(each, "to_local", each.detach)() for each in found]


class _Dpar(_Contender):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments)
        self.checkpointer = dpar.Checkpointer(self.folder, self.comm, keep=1000, **options)

    def make_optimizer(self, sharded: bool) -> Any:
        optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        return dpar.create_multi_node_optimizer(optimizer, self.comm, shard=sharded)

    def save(self, step: int) -> None:
        self.checkpointer.save(step, model=self.model, optimizer=self.optimizer)

    def wait(self) -> None:
        self.checkpointer.wait()

    def restore(self, step: int) -> None:
        self.checkpointer.restore(model=self.model, optimizer=self.optimizer)

    def close(self) -> None:
        self.checkpointer.close()


class _Dcp(_Contender):
    """Sharded, it has FSDP2, under which a rank holds only its share of the weights too."""

    def __init__(self, *arguments: Any, keeps_copy: bool = False) -> None:
        super().__init__(*arguments)
        # A stager that outlives a save reuses its copy of the state, and so pages nothing in.
        self.stager = DefaultStager(StagingOptions(*[False] * 4)) if keeps_copy else None

    def make_optimizer(self, sharded: bool) -> Any:
        if sharded:
            fully_shard(self.model)
        return torch.optim.AdamW(self.model.parameters(), fused=True)

    def state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, step: int) -> None:
        path = self.folder / f"step-{step}"
        self.saving: Any = dcp.async_save(
            self.state(), checkpoint_id=path, async_stager=self.stager
        )

    def wait(self) -> None:
        self.saving.result()

    def restore(self, step: int) -> None:
        dcp.load(self.state(), checkpoint_id=self.folder / f"step-{step}")

    def close(self) -> None:
        if self.stager is not None:
            self.stager.close()


CONTENDERS: dict[str, Any] = {
    "async_save": _Dcp,
    "async_save, copy kept": partial(_Dcp, keeps_copy=True),
    "dpar": _Dpar,
}


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    for size in only or _SIZES:
        for sharded in (False, True):
            for name, make in CONTENDERS.items():
                with tempfile.TemporaryDirectory() as mine:
                    contender = make(size, comm, Path(comm.broadcast_object(mine)), sharded)
                    figures = _measure(contender, rounds)
                    contender.close()
                    del contender
                    comm.barrier()
                yield {"parameters": size, "sharded": sharded, "contender": name, **figures}


def _measure(contender: _Contender, rounds: int) -> Row:
    """Each figure is the worst rank's. The first save warms up, and counts only for memory."""
    comm, times = contender.comm, np.zeros((rounds + 1, 2))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = _peak_mib()
    for step in range(rounds + 1):
        if comm.rank == 0:
            for old in contender.folder.glob("*step-*"):
                shutil.rmtree(old)
            os.sync()
        comm.barrier()
        start = time.perf_counter()
        contender.save(step)
        times[step, 0] = time.perf_counter() - start
        contender.wait()
        times[step, 1] = time.perf_counter() - start
        comm.barrier()
    peak = max(comm.allgather_object(_peak_mib() - before))

    saved = fingerprints(contender.tensors())
    for tensor in contender.tensors():
        tensor.zero_()
    contender.restore(rounds)
    if fingerprints(contender.tensors()) != saved:
        raise AssertionError("the checkpoint did not bring the state back")
    pause, to_disk = (1000 * np.median(comm.allreduce(times, "max")[1:], axis=0)).tolist()
    return {"pause_ms": pause, "to_disk_ms": to_disk, "extra_peak_mib": peak}


def _peak_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
