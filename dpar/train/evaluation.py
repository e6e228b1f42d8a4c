"""The weights that are evaluated and exported, and their metrics on the validation set."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch

import dpar
from dpar.train.job import Job
from dpar.train.stateful_metrics import MetricStates
from dpar.train.tally import Tally, means, tally_parts
from dpar.util.seeding import random_state_kept
from dpar.util.text import warn
from dpar.util.torch_private import buffer_slots

_LONG_STREAM = 1000


def use_final_weights(job: Job) -> None:
    """Put into the model the weights to evaluate or export, where training has others."""
    job.optimizer.wait_for_parameters()
    job.set_optimizer_mode(training=False)
    if job.average is not None:
        job.average.copy_to_model()


@contextmanager
def evaluating(job: Job) -> Iterator[None]:
    """A block with the final weights. It leaves training's weights and random numbers as they were.

    So neither the number of evaluations nor a stop in the middle of one changes the run.
    """
    if job.validation_loader is None and not job.callbacks.have("on_evaluation"):
        yield
        job.model.train()
        return
    job.optimizer.wait_for_parameters()
    moved = [] if job.average is None else job.average.weights
    if job.optimizer_has_modes:  # Its train() undoes its eval() only up to rounding.
        members = job.optimized_parameters
        moved = [*moved, *(p for p in members if p.requires_grad or job.optimizer.state.get(p))]
    kept = {each: each.detach().to("cpu", copy=True) for each in dict.fromkeys(moved)}
    with random_state_kept(job.comm.device):
        use_final_weights(job)
        job.model.eval()
        yield
    job.model.train()  # First, since a layer may take back what its eval() made of these weights.
    job.set_optimizer_mode(training=True)
    for each, values in kept.items():
        each.detach().copy_(values)


def validation_steps(job: Job, *, in_parts: bool = False) -> Iterator[Any]:
    """The same each time: the loader's `steps()`, or with `in_parts` the items of `Job.batches`."""
    loader = job.validation_loader
    assert loader is not None
    loader.epoch = 0
    cuts = job.config.logical_ranks or job.config.micro_batches
    steps = job.batches(loader) if in_parts else loader.steps(cuts)
    for count, parts in enumerate(steps):
        if count == _LONG_STREAM and not isinstance(job.validation_data, Sized):
            warn(
                f"the validation stream has given {count:,} batches, and is read to its end. If it "
                "has none, stop the job and make it end after the samples to validate on."
            )
        yield parts


@torch.no_grad()
def validate(job: Job, goes_on: Callable[[], bool]) -> dict[str, float | None] | None:
    """The `val_` entries of a row, or None if `goes_on` says no after a batch. Collective."""
    if job.validation_loader is None:
        return {}
    # Batch norm without running statistics needs the whole batch in evaluation too.
    converted = (
        m for m in job.modules.modules() if isinstance(m, dpar.MultiNodeBatchNormalization)
    )
    norms = [each for each in converted if each.running_mean is None and not each.training]
    for each in norms:
        each.train()
    with _buffers_as_exported(job):
        row = _validate(job, goes_on, job.objective.communicates or bool(norms))
    for each in norms:
        each.eval()  # A callback may evaluate on one rank.
    return row


@contextmanager
def _buffers_as_exported(job: Job) -> Iterator[None]:
    """A block with rank 0's buffers, after which each rank has its own again, as they were.

    A buffer whose shape differs between the ranks, as a hidden state's may, stays the rank's own.
    """
    globs = job.config.checks.local_buffers
    slots = [  # Any other is a cache, which may have to stay in step with a plain attribute.
        slot
        for slot in buffer_slots(job.modules)
        if slot.is_persistent() or any(fnmatchcase(slot.name, glob) for glob in globs)
    ]
    own = [slot.get() for slot in slots]
    named = {slot.name: each for slot, each in zip(slots, own, strict=True) if each is not None}
    kept = {each: each.detach().to("cpu", copy=True) for each in set(named.values())}
    if job.comm.size > 1:
        shapes = job.comm.allgather_object({name: each.shape for name, each in named.items()})
        alike = {n: t for n, t in named.items() if all(s.get(n) == t.shape for s in shapes)}
        dpar.copy_from_rank_0(alike, job.comm)
    yield
    for slot, each in zip(slots, own, strict=True):
        slot.set(each)
    for each, values in kept.items():
        if each.shape != values.shape:
            each.data = values.to(each.device)
        elif each.layout is not torch.strided or not torch.equal(each.cpu(), values):
            each.detach().copy_(values)


def _validate(
    job: Job, goes_on: Callable[[], bool], communicates: bool
) -> dict[str, float | None] | None:
    tally, states = Tally(), MetricStates(job.objective.stateful, job.comm)
    sums = torch.zeros(2 * len(job.measure_names), dtype=torch.float64, device=job.comm.device)
    for parts in validation_steps(job, in_parts=True):
        if isinstance(parts, dpar.Parts):
            of_batch, outputs = tally_parts(job, parts, backward=False)
            sums += of_batch
        else:
            for batch, samples in parts:
                if samples or communicates:
                    with dpar.excluded_from_batchnorm(job.comm, not samples):
                        measured = job.measure(batch, is_borrowed=not samples)
                tally.add(measured if samples else None)
            outputs = states.gather(tally.take_outputs())
        states.update(outputs)
        if not goes_on():
            return None
    totals = sums if job.config.logical_ranks else tally.over_ranks(job)
    return means(job.measure_names, totals.tolist(), "val_", states.compute())
