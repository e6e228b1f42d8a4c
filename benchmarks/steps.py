"""Whole training steps: dpar beside DDP, plain MPI, and the floor."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.utils import parameters_to_vector

from benchmarks.contenders import (
    ADAMW,
    FLOOR,
    Dpar,
    Meetings,
    Plain,
    PlainMpi,
    compiled,
    ddp_settings,
)
from benchmarks.gpu_memory import MemoryMeter
from benchmarks.models import in_float32
from benchmarks.timing import Row, interleave, summarise
from benchmarks.workloads import CPU_WORKLOADS, FULL_SIZE, LARGE, WORKLOADS, Workload
from dpar import Communicator

Makers = Mapping[str, Callable[..., Plain]]

# As a share of the update. Adam turns rounding in a gradient near zero into a full-sized step.
_TOLERANCE = 0.1
_SYNCHRONISED = "synchronised batch norm"
_MEETINGS = "hooks and barriers only"
_WITH_SYNCHRONISED = ("small resnet", "small resnet, NCHW", "resnet-50")
_SHARDED: Makers = {
    "dpar shard": partial(Dpar, shard=True),
    "dpar shard_gradients": partial(Dpar, shard=True, shard_gradients=True),
}
# The timed calls in a turn. A longer step is timed alone, without a warm-up, in more rounds.
_CALLS_OF_SHORT_STEPS = {"mlp": 2, "tiny tensors": 6}
_CALLS_ON_GPU = 5  # The host runs ahead of a GPU, but must wait for it at each end of a turn.
_CALLS_AT_FULL_SIZE = 2


def on_one_host(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    on_gpu = comm.device != "cpu"
    for name in only or CPU_WORKLOADS:
        makers = {FLOOR: Plain, **ddp_settings(), "dpar": Dpar}
        if comm.size > 1 and (on_gpu or name in ("mlp", "transformer")):
            makers |= _SHARDED
        if name in _WITH_SYNCHRONISED:
            makers[f"dpar, {_SYNCHRONISED}"] = partial(Dpar, sync_batchnorm=True)
            if on_gpu:  # torch has none for the CPU.
                for label, make in ddp_settings().items():
                    makers[f"{label}, {_SYNCHRONISED}"] = partial(make, sync_batchnorm=True)
        elif not on_gpu:
            makers["plain MPI"] = PlainMpi
        if not on_gpu and name.startswith(("tiny", "small resnet")):
            makers[_MEETINGS] = Meetings
        calls = _CALLS_ON_GPU if on_gpu else _CALLS_OF_SHORT_STEPS.get(name, 1)
        calls = _CALLS_AT_FULL_SIZE if name in FULL_SIZE else calls
        turns = rounds if calls > 1 else 2 * rounds - 1
        yield from compare(comm, name, makers, turns, calls, decay_groups=on_gpu)


def dpar_step(comm: Communicator, name: str) -> Plain:
    """dpar's step as it is timed on a GPU, with synchronised batch norm where that is compared."""
    workload = WORKLOADS[name]._replace(decay_groups=True)
    return Dpar(workload, comm, sync_batchnorm=name in _WITH_SYNCHRONISED)


def under_compile(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    # dpar comes last, because its graph splitting holds for whatever the process compiles next.
    eager = {FLOOR: Plain, "DDP view": ddp_settings()["DDP view"], "dpar": Dpar}
    makers = {label: partial(compiled, make) for label, make in eager.items()}
    for name in only or [LARGE]:
        yield from compare(comm, name, makers, rounds, _CALLS_ON_GPU, decay_groups=True)


def across_hosts(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    ddp = ddp_settings()
    makers = {
        FLOOR: Plain,
        **{name: ddp[name] for name in ("DDP view", "DDP view, 4 MB buckets")},
        "dpar": Dpar,
    }
    if comm.local_size == 1:  # What the options save does not need measuring twice.
        makers |= {
            "dpar shard_gradients": _SHARDED["dpar shard_gradients"],
            "DDP fp16 hook": partial(ddp["DDP view, 4 MB buckets"], hook=fp16_compress_hook),
            "dpar fp16": partial(Dpar, wire_dtype="fp16"),
            "dpar bf16": partial(Dpar, wire_dtype="bf16"),
            "dpar stale": partial(Dpar, double_buffering=True),
        }
    for name in only or ["mlp", "transformer"]:
        yield from compare(comm, name, makers, rounds, calls=1, decay_groups=True)


def compare(
    comm: Communicator, name: str, makers: Makers, rounds: int, calls: int, *, decay_groups: bool
) -> Iterator[Row]:
    workload, memory = WORKLOADS[name]._replace(decay_groups=decay_groups), MemoryMeter(comm.device)
    contenders = {}
    # Fewer bits would round the contenders too far apart for the check.
    with in_float32(), torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
        if memory.is_on:
            Plain(workload, comm)()  # Or the floor would be charged for cuBLAS's workspace.
        for label, make in makers.items():
            with memory.charging(label):
                contender = contenders[label] = make(workload, comm)
                contender()
                contender()
                contender.drain()
        _check(comm, workload, contenders)
    rests = {label: each.drain for label, each in contenders.items() if each.works_between_steps}
    times = interleave(comm, contenders, rounds, calls, rests, warm_up=calls > 1 or bool(rests))

    def fastest(suffix: str) -> str | None:
        peers = [label + suffix for label in ddp_settings() if label + suffix in times]
        return min(peers, key=lambda label: np.median(times[label]), default=None)

    # Peers with the same arithmetic as the default step, and as the synchronised one.
    best, best_synchronised = fastest(""), fastest(f", {_SYNCHRONISED}")
    assert best is not None
    sizes = [each.numel() for each in contenders[FLOOR].model.parameters()]
    peaks = memory.peaks(contenders)
    for label, contender in contenders.items():
        peer = best_synchronised if best_synchronised and _SYNCHRONISED in label else best
        row = {
            "workload": name,
            "parameters": sum(sizes),
            "tensors": len(sizes),
            "contender": label,
            "best_ddp": label == peer,
            **summarise(times[label]),
            "overhead_ms": float(np.median(times[label] - times[FLOOR])),
            "speed_up": float(np.median(times[peer] / times[label])),
            "state_mib": _state_bytes(contender) / 2**20,
        }
        if comm.device != "cpu":
            row["overhead_quartiles_ms"] = summarise(times[label] - times[FLOOR])["quartiles_ms"]
            row["peak_mib"] = peaks[label] / 2**20
            row["extra_mib"] = (peaks[label] - peaks[FLOOR]) / 2**20
        yield row


def _check(comm: Communicator, workload: Workload, contenders: Mapping[str, Plain]) -> None:
    """After two steps, each contender must match one process, unless it sends nothing."""
    reference = cache(partial(_one_process, comm, workload))
    for label, contender in contenders.items():
        wire = (
            torch.float16
            if "fp16" in label
            else torch.bfloat16
            if "bf16" in label
            else torch.float32
        )
        start, first, second = reference(_SYNCHRONISED in label, wire)
        expected = first if "stale" in label else second
        error = ((_weights(contender) - expected).norm() / (expected - start).norm()).item()
        should_match = label not in (FLOOR, _MEETINGS) or comm.size == 1
        if (error < _TOLERANCE) != should_match:
            raise AssertionError(f"{label} is {error:.1%} of the update away from one process")


def _one_process(
    comm: Communicator, workload: Workload, whole_batch: bool, wire: torch.dtype
) -> list[Tensor]:
    model = workload.fresh_model(comm.device)
    optimizer = torch.optim.AdamW(workload.parameter_groups(model), **ADAMW)
    batches = [workload.batch(rank, comm.device) for rank in range(comm.size)]
    if whole_batch:
        batches = [(torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches]))]
    weights = [parameters_to_vector(model.parameters()).detach()]
    for _ in range(2):
        losses = (F.cross_entropy(model(x), y) / len(batches) for x, y in batches)
        shares = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
        for parameter, *gradients in zip(model.parameters(), *shares, strict=True):
            parameter.grad = torch.stack(gradients).to(wire).sum(0).float()
        optimizer.step()
        weights.append(parameters_to_vector(model.parameters()).detach())
    return weights


def _weights(contender: Plain) -> Tensor:
    return parameters_to_vector(contender.model.parameters()).detach()


def _state_bytes(contender: Plain) -> int:
    local = getattr(contender.optimizer, "optim", contender.optimizer)
    return sum(value.nbytes for state in local.state.values() for value in state.values())
