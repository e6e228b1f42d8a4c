"""Runs a job's first steps on all ranks and in one process, and explains any difference."""

import math
from collections.abc import Iterable
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar import Communicator, InputError, Loader
from dpar.train.bit_verification import verify_bits
from dpar.train.config import Config
from dpar.train.forward_trace import NOT_A_SUM, ForwardTrace, differ, difference
from dpar.train.job import Job
from dpar.train.step import Stepper
from dpar.util.batches import checksum, tensors_in
from dpar.util.seeding import seed_all

_TOLERANCE, _LOOSE_TOLERANCE = 1e-9, 5e-2
_ROWS_SHOWN = 8


class _Outcome(NamedTuple):
    trace: ForwardTrace
    first_batch: list["_Part"]
    first_loss: float
    state: dict[str, Tensor]
    buffers: set[str]
    start: dict[str, Tensor]
    drifted_buffers: list[str]  # After the first step.
    steps_applied: int
    loss_communicates: bool


class _Part(NamedTuple):
    """Consecutive samples of a global batch."""

    samples: int
    tensors: list[Tensor]


def verify(config: Config, comm: Communicator, steps: int, keep_dtype: bool) -> int:
    """Compare the weights after `steps`, in float64 unless `keep_dtype`. Return the exit code."""

    def check_arguments() -> None:
        if comm.size == 1:
            raise InputError("one rank has nothing to be compared with; use `mpiexec -n 2` or more")
        if steps < 1:
            raise InputError(f"--steps must be 1 or more, not {steps}")

    comm.together("checking the arguments", check_arguments)
    if config.logical_ranks:
        return verify_bits(config, comm, steps)
    if not keep_dtype:
        config = config.model_copy(update={"dtype": "float64", "precision": "fp32"})
    # Tracing the forward pass needs it uncompiled, and callbacks are not run.
    config = config.model_copy(update={"compile": False, "callbacks": []})
    tolerance = _LOOSE_TOLERANCE if keep_dtype else _TOLERANCE
    distributed = _run(config, comm, steps)
    alone = comm.split(comm.rank)

    def compare() -> bool:
        # Plain torch: unconverted layers, and on one rank the optimizer is not wrapped.
        plain = config.model_copy(update={"sync_batchnorm": False, "micro_batches": 1})
        single = _run(plain, alone, steps)
        return _report(config, distributed, single, f"{comm.size} ranks", steps, tolerance)

    with alone:
        matches = comm.on_rank_0("running in one process", compare)
    return 0 if comm.broadcast_object(matches) else 1


def _run(config: Config, comm: Communicator, steps: int) -> _Outcome:
    job = Job(config, comm, copies_loss=True)

    def check_data() -> None:
        if not isinstance(job.train_loader, Loader):
            raise config.data.error(
                "each rank has its own stream of batches, which one process cannot replay."
            )

    comm.together("checking the data", check_data)
    # Rank 0's own stream would give the first samples the same dropout masks, and hide them.
    seed_all(comm.device, config.seed, comm.rank, comm.size)
    stepper = Stepper(job)
    epochs = chain.from_iterable(map(job.train_loader.steps, repeat(config.micro_batches, steps)))
    job.model.train()
    start = {
        name: each.detach().to("cpu", copy=True) for name, each in job.modules.named_parameters()
    }
    if (first := next(epochs, None)) is None:
        raise InputError("the data stream gave no batch", on_every_rank=True)
    first_batch = _whole_batch(first, comm)
    with ForwardTrace(job.model, comm.device) as trace:
        stepper.step(first)
    drifted = _drifted_buffers(job)
    for parts in islice(epochs, steps - 1):
        stepper.step(parts)
    stepper.wait()
    results = stepper.results()
    total, count, *_ = results[0].sums
    state = {k: v for k, v in job.modules.state_dict().items() if isinstance(v, Tensor)}
    buffers, applied = set(dict(job.modules.named_buffers())), sum(each.applied for each in results)
    loss = total / (count or 1)
    communicates = job.objective.loss_communicates
    return _Outcome(trace, first_batch, loss, state, buffers, start, drifted, applied, communicates)


def _whole_batch(step: list[tuple[Any, int]], comm: Communicator) -> list[_Part]:
    """Every rank's share of every micro-batch, in the order of the global batch."""
    mine = [
        _Part(samples, [each.detach().to_dense().cpu().clone() for each in tensors_in(batch)])
        for batch, samples in step
    ]
    parts = chain.from_iterable(zip(*comm.allgather_object(mine), strict=True))
    return [part for part in parts if part.samples]


def _drifted_buffers(job: Job) -> list[str]:
    mine = {name: checksum(each) for name, each in job.modules.named_buffers()}
    everyones = job.comm.allgather_object(mine)
    return [name for name in mine if any(other.get(name) != mine[name] for other in everyones)]


def _first_other_sample(parts: list[_Part], whole: _Part, tolerance: float) -> int | None:
    """Where the ranks' batch departs from one process's, in tensors that have a row a sample."""
    start = 0
    for part in parts:
        for rows, everything in zip(part.tensors, whole.tensors, strict=False):
            if rows.shape[:1] == (part.samples,) and everything.shape[:1] == (whole.samples,):
                for index, row in enumerate(rows, start):
                    if differ(tolerance, row, everything[index]):
                        return index
        start += part.samples
    return None


def _report(
    config: Config, many: _Outcome, one: _Outcome, ranks: str, steps: int, tolerance: float
) -> bool:
    gaps = {name: difference(many.state[name], tensor) for name, tensor in one.state.items()}
    largest = sorted(gaps, key=gaps.__getitem__, reverse=True)
    print(f"Largest differences between {ranks} and one process, after {steps} steps:")
    for name in largest[:_ROWS_SHOWN]:
        print(f"  {gaps[name]:9.2e}  {name}")
    if not one.steps_applied:
        print("UNKNOWN: no step had a finite gradient, in one process either. Try more --steps.")
        return False
    if tolerance == _TOLERANCE:
        differing = [name for name in largest if gaps[name] > tolerance]
        finding = f"{len(differing)} of {len(gaps)} tensors are off by over {tolerance:g}"
    else:  # A few steps move the weights less than low precision blurs them.
        share = _distance(many.state, one.state, one.start) / (
            _distance(one.start, one.state, one.start) or 1
        )
        differing = [] if share <= tolerance else largest
        finding = (
            f"the weights differ by {share:.2%} of their change, and {tolerance:.0%} is allowed"
        )
    print(f"{'DIFFERENT' if differing else 'SAME'}: {finding}.")
    if differing:
        print(f"Likely cause: {_cause(config, many, one, differing, tolerance)}")
    return not differing


def _distance(a: dict[str, Tensor], b: dict[str, Tensor], names: Iterable[str]) -> float:
    return math.hypot(*((a[n].cpu() - b[n].cpu()).abs().double().norm().item() for n in names))


def _cause(
    config: Config, many: _Outcome, one: _Outcome, differing: list[str], tolerance: float
) -> str:
    if config.micro_batches > 1 and any(name.endswith("running_mean") for name in many.buffers):
        return "micro_batches: batch norm sees one part of the batch at a time. That is expected."
    if config.micro_batches > 1 and many.loss_communicates:
        return "micro_batches: the loss sees one part of the batch at a time. That is expected."
    if (index := _first_other_sample(many.first_batch, one.first_batch[0], tolerance)) is not None:
        return (
            f"the input data differs, from sample {index + 1} of the first batch. The data set "
            "depends on the rank or on what was read before, as a counter or a random generator "
            "that dpar cannot seed does, or its collate function is random or mixes samples."
        )
    if where := many.trace.first_random_draw():
        return (
            f"{where} draws random numbers, as dropout does, and each rank has its own. That is "
            "expected; turn it off to check the rest."
        )
    samples = many.first_batch[0].samples, one.first_batch[0].samples
    if cause := many.trace.first_departure_from(one.trace, tolerance, samples):
        return cause
    if not math.isfinite(one.first_loss):
        return "the loss is not finite, in one process too."
    if (
        difference(*torch.tensor([many.first_loss, one.first_loss], dtype=torch.float64))
        > tolerance
    ):
        return (
            f"the loss is {many.first_loss:.10g} against {one.first_loss:.10g}, though the outputs "
            f"agree. Return (total, count). The loss {NOT_A_SUM}"
        )
    if many.drifted_buffers:
        return (
            f"the buffer {many.drifted_buffers[0]!r} is updated from each rank's own samples. Take "
            "its statistics with dpar.global_mean."
        )
    if config.wire_dtype is not None:
        return f"wire_dtype, which rounds gradients to {config.wire_dtype}. That is expected."
    if many.buffers.issuperset(differing):
        return f"the buffer {differing[0]!r} is updated from each rank's own samples."
    if config.shard == "tensors":
        return 'the optimizer couples its tensors, so it cannot run with shard: "tensors".'
    return (
        "the first forward pass and loss agree, so look for a gradient hook, a custom backward or "
        "an optimizer that is random or not linear in the batch. If the differences are near "
        f"{tolerance:g}, they may be rounding that the optimizer amplifies."
    )
