"""--check: builds the job, reads its data and runs the model, without training or writing."""

import warnings
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch

from dpar import Communicator
from dpar.train import adapter, identity
from dpar.train.best import settle_best
from dpar.train.config import Config
from dpar.train.evaluation import validation_steps
from dpar.train.exactness import require_exactness
from dpar.train.job import Job
from dpar.train.labels import as_classes, stored_labels
from dpar.train.objectives import inputs_and_target
from dpar.train.report.console import summary
from dpar.train.report.understood import understood
from dpar.train.stateful_metrics import MetricStates
from dpar.util.batches import is_map_style

# Of a stream or a sampler that may have no end.
_MOST_BATCHES = 1000


def check(config: Config, comm: Communicator) -> int:
    """Print what was understood and return 0, or raise what training would raise. Collective."""
    job = Job(config, comm)
    comm.together("checking the config", lambda: settle_best(job))
    comm.on_rank_0("trying the export", lambda: adapter.try_export(job))
    identity.of(job)
    require_exactness(job)
    job.model.eval()
    limit, cuts = None, config.logical_ranks or config.micro_batches
    if config.max_steps and job.steps_per_epoch is None:
        limit = min(config.max_steps, _MOST_BATCHES)
    read, counts = _read_through(job, islice(job.train_loader.steps(cuts), limit))
    options = config.loader
    if read == limit or job.has_sampler or options.drop_last or options.batches_per_epoch:
        labels = stored_labels(job.train_data) if is_map_style(job.train_data) else None
        classes = {"read": counts} if labels is None else {"training": Counter(labels.tolist())}
    else:
        classes = {"training": counts}
    if job.validation_loader is not None:
        _, classes["validation"] = _read_through(job, validation_steps(job))
    if comm.rank == 0:
        lines = understood(job, classes)
        if read == limit:
            lines.append(f"Only the first {limit:,} training batches were read.")
        print(summary(job), *lines, "The config and its data are sound.", sep="\n")
    return 0


@torch.no_grad()
def _read_through(job: Job, steps: Iterable[list[tuple[Any, int]]]) -> tuple[int, Counter[Any]]:
    """Return the number of batches, and the classes' counts if the targets are classes.

    The model runs on the first batch, and on each that holds a label outside those seen.
    """
    seen, batches, counts = np.array([-np.inf, -np.inf]), 0, Counter[Any]()
    for parts in steps:
        # This also keeps the ranks in step, and so within the timeout.
        extremes = job.comm.allreduce(np.max([_extremes(batch) for batch, _ in parts], 0), "max")
        if (extremes > seen).any():
            _measure(job, parts)
        seen, batches = np.maximum(seen, extremes), batches + 1
        for batch in (batch for batch, samples in parts if samples):
            labels = as_classes(inputs_and_target(batch)[1])
            counts.update([None] if labels is None else labels.tolist())
    counts = sum(job.comm.allgather_object(counts), Counter[Any]())
    return batches, Counter() if None in counts else counts


def _measure(job: Job, parts: list[tuple[Any, int]]) -> None:
    outputs = [job.measure(batch, is_borrowed=not samples).outputs for batch, samples in parts]
    states = MetricStates(job.objective.stateful, job.comm)
    whole = states.gather(outputs)
    job.comm.together("trying the metrics", lambda: states.update(whole))
    with warnings.catch_warnings(action="ignore"):  # One batch may well lack a class.
        states.compute(may_be_too_few=True)


def _extremes(batch: object) -> tuple[float, float]:
    """The highest label, and the lowest with its sign changed."""
    target = batch[-1] if isinstance(batch, list | tuple) else None
    if not isinstance(target, torch.Tensor) or target.is_floating_point() or not target.numel():
        return 0.0, 0.0
    return float(target.max()), -float(target.min())
