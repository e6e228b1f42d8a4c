"""The train command's loop beside a hand-written one on the API."""

import io
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dpar
from benchmarks.contenders import ADAMW
from benchmarks.timing import Row, summarise
from benchmarks.workloads import WORKLOADS
from dpar import Communicator
from dpar.train.config import load_config
from dpar.train.loop import train
from dpar.train.models import MODELS

_STEPS, _BATCH = 20, 128
_forward_times: list[float] = []


def data(kind: str) -> TensorDataset:
    shape, generator = (1, 28, 28) if kind == "cnn" else (1024,), torch.Generator().manual_seed(0)
    x = torch.randn(_STEPS * _BATCH, *shape, generator=generator)
    return TensorDataset(x, torch.randint(10, (len(x),), generator=generator))


def model(kind: str) -> nn.Module:
    """Notes when each step begins, so that start-up and the final save are left out."""
    torch.manual_seed(0)
    cnn = kind == "cnn"
    net = MODELS["cnn"](input_shape=(1, 28, 28), outputs=10) if cnn else WORKLOADS[kind].model()
    net.register_forward_pre_hook(lambda *_: _forward_times.append(time.perf_counter()))
    return net


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    for kind in only or ["cnn", "mlp"]:
        loops = {"hand-written loop": _by_hand, "train command": _by_command}
        times = np.zeros((2, 2 * rounds))
        for round_ in range(times.shape[1]):
            for index in (0, 1) if round_ % 2 else (1, 0):
                _forward_times.clear()
                list(loops.values())[index](comm, kind)
                times[index, round_] = 1000 * np.diff(_forward_times[3:]).mean()
        comm.allreduce(times, "max")
        for name, each in zip(loops, times, strict=True):
            ratio = float(np.median(each / times[0]))
            yield {"workload": kind, "contender": name, **summarise(each), "time_ratio": ratio}


def _by_hand(comm: Communicator, kind: str) -> None:
    net = dpar.convert_batchnorm(model(kind), comm)
    optimizer = dpar.create_multi_node_optimizer(torch.optim.AdamW(net.parameters(), **ADAMW), comm)
    for x, y in dpar.create_loader(data(kind), comm, _BATCH, shuffle=True):
        optimizer.zero_grad()
        dpar.global_mean(F.cross_entropy(net(x), y, reduction="sum"), len(y), comm).backward()
        optimizer.step()


def _by_command(comm: Communicator, kind: str) -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        path = Path(folder, "job.yaml")
        path.write_text(
            f"model: {{name: 'benchmarks.trainer:model', kind: {kind}}}\n"
            f"data: {{name: 'benchmarks.trainer:data', kind: {kind}}}\n"
            f"optimizer: {{name: AdamW, lr: {ADAMW['lr']}, fused: true}}\n"
            f"batch_size: {_BATCH}\nepochs: 1\noutput: run\nreport: {{curves: false}}\n"
        )
        train(load_config(path), comm)
