"""trace.json: a profile of rank 0's first steps, in which dpar's collectives are named."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from dpar.train.job import Job
from dpar.train.output import TRACE, Folder

_WARM_UP_STEPS = 2


@contextmanager
def profiled(job: Job, folder: Folder) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    steps = job.config.report.profile_steps
    if not steps or job.comm.rank != 0:
        yield lambda: None
        return
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=_WARM_UP_STEPS, active=steps, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(folder.file(TRACE))),
        acc_events=True,
    ) as profiler:
        yield profiler.step
