"""The train command's loop beside a hand-written one on the API, and beside the floor."""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dpar
from benchmarks.contenders import ADAMW, FLOOR, Plain
from benchmarks.timing import Row, summarise
from benchmarks.workloads import WORKLOADS
from dpar import Communicator
from dpar.train.config import load_config
from dpar.train.loop import train
from dpar.train.models import MODELS

_STEPS, _WARM_UP_STEPS, _BATCH = 12, 3, 128
_SHARDED = "mlp, sharded"
_forward_times: list[float] = []


def data(kind: str, batch_size: int) -> TensorDataset:
    shape, generator = (1, 28, 28) if kind == "cnn" else (1024,), torch.Generator().manual_seed(0)
    x = torch.randn(_STEPS * batch_size, *shape, generator=generator)
    return TensorDataset(x, torch.randint(10, (len(x),), generator=generator))


def model(kind: str) -> nn.Module:
    """Notes when each step begins, so that start-up and the final save are left out."""
    torch.manual_seed(0)
    cnn = kind == "cnn"
    net = MODELS["cnn"](input_shape=(1, 28, 28), outputs=10) if cnn else WORKLOADS[kind].model()
    net.register_forward_pre_hook(lambda *_: _forward_times.append(time.perf_counter()))
    return net


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    """`time_ratio` is against each workload's first contender."""
    for workload in only or ["cnn", "mlp", _SHARDED]:
        shard = workload == _SHARDED
        kind = "mlp" if shard else workload
        batch_size = WORKLOADS[kind].input_shape[0] * comm.size if shard else _BATCH
        loops: dict[str, Callable[..., None]] = {FLOOR: _floor} if shard else {}
        for name, loop in (("hand-written loop", _by_hand), ("train command", _by_command)):
            loops[name] = partial(loop, batch_size=batch_size, shard=shard)
        times = np.zeros((len(loops), rounds if shard else (rounds + 1) // 2))
        for round_ in range(times.shape[1]):
            for index in range(len(loops))[:: 1 if round_ % 2 else -1]:
                _forward_times.clear()
                with comm.split(0) as fresh:  # It knows nothing of the earlier loops' models.
                    list(loops.values())[index](fresh, kind)
                times[index, round_] = 1000 * np.diff(_forward_times[_WARM_UP_STEPS:]).mean()
        comm.allreduce(times, "max")
        for name, each in zip(loops, times, strict=True):
            ratio = float(np.median(each / times[0]))
            yield {"workload": workload, "contender": name, **summarise(each), "time_ratio": ratio}


def _floor(comm: Communicator, kind: str) -> None:
    step = Plain(WORKLOADS[kind]._replace(model=partial(model, kind)), comm)
    comm.barrier()  # The ranks compete for memory bandwidth, as in the other loops.
    for _ in range(_STEPS):
        step()


def _by_hand(comm: Communicator, kind: str, batch_size: int, shard: bool) -> None:
    net = dpar.convert_batchnorm(model(kind), comm)
    optimizer = torch.optim.AdamW(net.parameters(), **ADAMW)
    dpar.create_multi_node_optimizer(optimizer, comm, model=net, shard=shard, shard_gradients=shard)
    for x, y in dpar.create_loader(data(kind, batch_size), comm, batch_size, shuffle=True):
        optimizer.zero_grad()
        dpar.global_mean(F.cross_entropy(net(x), y, reduction="sum"), len(y), comm).backward()
        optimizer.step()


def _by_command(comm: Communicator, kind: str, batch_size: int, shard: bool) -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        path = Path(folder, "job.yaml")
        path.write_text(
            f"model: {{name: 'benchmarks.trainer:model', kind: {kind}}}\n"
            f"data: {{name: 'benchmarks.trainer:data', kind: {kind}, batch_size: {batch_size}}}\n"
            f"optimizer: {{name: AdamW, lr: {ADAMW['lr']}, fused: true}}\n"
            f"batch_size: {batch_size}\nshard: {str(shard).lower()}\n"
            "epochs: 1\noutput: run\nreport: {curves: false}\n"
        )
        train(load_config(path), comm)
