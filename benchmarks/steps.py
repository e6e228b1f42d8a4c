"""Whole training steps: dpar beside DDP, plain MPI, and the floor."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.utils import parameters_to_vector

from benchmarks.contenders import ADAMW, FLOOR, Ddp, Dpar, Plain, PlainMpi, ddp_settings
from benchmarks.timing import Row, interleave, summarise
from benchmarks.workloads import WORKLOADS, Workload
from dpar import Communicator
from dpar.communicator import group_of
from dpar.exchange.exchange import Exchange

Makers = Mapping[str, Callable[..., Plain]]

# As a share of the update. Adam turns rounding in a gradient near zero into a full-sized step.
_TOLERANCE = 0.1
_SYNCHRONISED = "synchronised batch norm"


def on_one_host(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    for name in only or WORKLOADS:
        makers = {FLOOR: Plain, **ddp_settings(), "dpar": Dpar}
        if comm.device == "cpu":
            makers["plain MPI"] = PlainMpi
        if name in ("mlp", "transformer") and comm.size > 1:
            makers["dpar shard"] = partial(Dpar, shard=True)
        if name.startswith("small resnet"):
            makers[f"dpar, {_SYNCHRONISED}"] = partial(Dpar, sync_batchnorm=True)
            if comm.device != "cpu":  # torch has none for the CPU.
                makers[f"DDP, {_SYNCHRONISED}"] = partial(
                    Ddp, sync_batchnorm=True, gradient_as_bucket_view=True
                )
        yield from compare(comm, name, makers, rounds, calls=6 if name == "tiny tensors" else 2)


def across_hosts(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    ddp = ddp_settings()
    makers: Makers = {
        FLOOR: Plain,
        **{name: ddp[name] for name in ("DDP view", "DDP view, 4 MB buckets")},
        "DDP fp16 hook": partial(ddp["DDP view, 4 MB buckets"], hook=fp16_compress_hook),
        "dpar": Dpar,
        "dpar fp16": partial(Dpar, wire_dtype="fp16"),
        "dpar bf16": partial(Dpar, wire_dtype="bf16"),
        "dpar stale": partial(_Drained, double_buffering=True),
    }
    for name in only or ["mlp", "transformer"]:
        yield from compare(comm, name, makers, rounds, calls=2)


class _Drained(Dpar):
    """Keeps its last transfer off the next contender's turn."""

    def drain(self) -> None:
        group_of(self.comm).shared(Exchange).drain()


def compare(
    comm: Communicator, name: str, makers: Makers, rounds: int, calls: int
) -> Iterator[Row]:
    workload = WORKLOADS[name]
    contenders = {label: make(workload, comm) for label, make in makers.items()}
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        _check(comm, workload, contenders)
    rests = {label: each.drain for label, each in contenders.items() if isinstance(each, _Drained)}
    times = interleave(comm, contenders, rounds, calls, rests)

    # Peers with the same arithmetic as the default step.
    peers = [label for label in times if label in ddp_settings()]
    best = min(peers, key=lambda label: np.median(times[label]))
    parameters = sum(each.numel() for each in contenders[FLOOR].model.parameters())
    for label, contender in contenders.items():
        yield {
            "workload": name,
            "parameters": parameters,
            "contender": label,
            "best_ddp": label == best,
            **summarise(times[label]),
            "overhead_ms": float(np.median(times[label] - times[FLOOR])),
            "speed_up": float(np.median(times[best] / times[label])),
            "state_mib": _state_bytes(contender) / 2**20,
        }


def _check(comm: Communicator, workload: Workload, contenders: Mapping[str, Plain]) -> None:
    """Two steps of each contender must match one process's, and the floor's must not."""
    reference = cache(partial(_one_process, comm, workload))
    for label, contender in contenders.items():
        contender()
        contender()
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
        should_match = label != FLOOR or comm.size == 1
        if (error < _TOLERANCE) != should_match:
            raise AssertionError(f"{label} is {error:.1%} of the update away from one process")


def _one_process(
    comm: Communicator, workload: Workload, whole_batch: bool, wire: torch.dtype
) -> list[Tensor]:
    model = workload.fresh_model(comm.device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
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
