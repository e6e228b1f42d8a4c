"""--check: builds the job, reads all its data and runs the model, without training or writing."""

import torch

from dpar import Communicator, Loader
from dpar.train.config import Config
from dpar.train.job import Job
from dpar.train.loop import check_best_metric
from dpar.train.report.console import summary
from dpar.train.streams import StreamLoader


def check(config: Config, comm: Communicator) -> int:
    """Print a summary and return 0, or raise what training would raise. Collective."""
    job = Job(config, comm)
    comm.together("checking the config", lambda: check_best_metric(job))
    job.model.eval()
    for loader in (job.train_loader, job.validation_loader):
        if loader is not None:
            _read_through(job, loader)
    if comm.rank == 0:
        print(f"{summary(job)}\nThe config and its data are sound.")
    return 0


@torch.no_grad()
def _read_through(job: Job, loader: Loader | StreamLoader) -> None:
    """The model runs on the first batch, and on each that holds a label outside those seen."""
    seen: tuple[float, float] | None = None
    for parts in loader.steps(job.config.micro_batches):
        for batch, samples in parts:
            if not samples:
                continue
            lowest, highest = _label_range(batch)
            if seen is None or lowest < seen[0] or highest > seen[1]:
                job.measure(batch)
                seen = (
                    (lowest, highest)
                    if seen is None
                    else (min(lowest, seen[0]), max(highest, seen[1]))
                )
        job.comm.barrier()  # Keeps the ranks in step, and so within the timeout.


def _label_range(batch: object) -> tuple[float, float]:
    target = batch[-1] if isinstance(batch, list | tuple) else None
    if not isinstance(target, torch.Tensor) or target.is_floating_point() or not target.numel():
        return 0, 0
    return target.min().item(), target.max().item()
