"""The weights that are evaluated and exported, and their metrics on the validation set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

import dpar
from dpar.train.job import Job
from dpar.train.stateful_metrics import MetricStates
from dpar.train.tally import Tally, means
from dpar.util.seeding import random_state_kept


def use_final_weights(job: Job) -> None:
    """Put into the model the weights to evaluate or export, where training has others."""
    job.optimizer.wait_for_parameters()
    job.set_optimizer_mode(training=False)
    if job.average is not None:
        job.average.copy_to_model()
    job.model.eval()


@contextmanager
def evaluating(job: Job) -> Iterator[None]:
    """A block with the final weights. It leaves training's weights and random numbers as they were.

    So neither the number of evaluations nor a stop in the middle of one changes the run.
    """
    job.optimizer.wait_for_parameters()
    moved = [] if job.average is None else job.average.weights
    if job.optimizer_has_modes:  # Its train() undoes its eval() only up to rounding.
        members = (each for group in job.optimizer.param_groups for each in group["params"])
        moved = [*moved, *(p for p in members if p.requires_grad or job.optimizer.state.get(p))]
    kept = {each: each.detach().to("cpu", copy=True) for each in dict.fromkeys(moved)}
    with random_state_kept(job.comm.device):
        use_final_weights(job)
        yield
    job.set_optimizer_mode(training=True)
    for each, values in kept.items():
        each.detach().copy_(values)
    job.model.train()


@torch.no_grad()
def validate(job: Job, goes_on: Callable[[], bool]) -> dict[str, float | None] | None:
    """The `val_` entries of a row, or None if `goes_on` says no after a batch. Collective."""
    if job.validation_loader is None:
        return {}
    if job.comm.size > 1:  # Unsynchronised statistics differ, and rank 0's are what is saved.
        dpar.copy_from_rank_0(dict(job.model.named_buffers()), job.comm)
    tally, states = Tally(), MetricStates(job.objective.stateful, job.comm)
    job.validation_loader.epoch = 0
    for parts in job.validation_loader.steps(job.config.micro_batches):
        for batch, samples in parts:
            if samples or job.objective.communicates:
                measured = job.measure(batch, is_borrowed=not samples)
            tally.add(measured if samples else None)
        states.update(states.gather(tally.take_outputs()))
        if not goes_on():
            return None
    sums = tally.over_ranks(job).tolist()
    return means(job.measure_names, sums, "val_", states.compute())
