"""Passes a run's events to its views."""

import math
import time
from collections import deque

from dpar.train.job import Job
from dpar.train.output import Folder
from dpar.train.progress import Progress, Row
from dpar.train.report.console import Console
from dpar.train.report.curves import Curves
from dpar.train.report.prometheus import Prometheus
from dpar.train.report.status import StatusFile
from dpar.train.report.tensorboard import TensorBoard
from dpar.train.report.view import Snapshot, View
from dpar.train.step import StepResult
from dpar.train.timing import Split

_REFRESH_S = 0.25


class Reporter:
    """Works out the rates and the time left, and tells each of `views`."""

    def __init__(self, job: Job, progress: Progress, views: list[View]) -> None:
        self._job, self._progress, self._views = job, progress, views
        self._samples = 0
        self._loss = [0.0, 0.0]
        # Time, step and samples at recent refreshes, from which the rates come.
        self._marks = deque([(time.monotonic(), progress.step, 0)], maxlen=120)
        self._ended = False

    def step(self, result: StepResult) -> None:
        if not self._views:
            return
        self._samples += result.samples
        if result.applied:
            self._loss = [self._loss[0] + result.sums[0], self._loss[1] + result.sums[1]]
        now, first = time.monotonic(), len(self._marks) == 1
        if first or now - self._marks[-1][0] >= _REFRESH_S:
            self._marks.append((now, self._progress.step, self._samples))
            snapshot, self._loss = self._snapshot(), [0.0, 0.0]
            for view in self._views:
                view.progress(snapshot)

    def evaluating(self) -> None:
        for view in self._views:
            view.evaluating()

    def timing(self, split: Split) -> None:
        for view in self._views:
            view.timing(self._progress.step, split)

    def row(self, row: Row) -> None:
        for view in self._views:
            view.row(row)

    def notice(self, text: str) -> None:
        for view in self._views:
            view.notice(text)

    def end(self, state: str, text: str) -> None:
        self._ended = True
        for view in reversed(self._views):
            view.end(state, text)

    def close(self) -> None:
        if not self._ended:
            self.end("failed", "")

    def _snapshot(self) -> Snapshot:
        job, progress = self._job, self._progress
        seconds, steps, samples = (
            b - a for a, b in zip(self._marks[0], self._marks[-1], strict=True)
        )
        # A stream's length is known once it has been through an epoch.
        per_epoch = progress.epoch and (progress.step - progress.epoch_steps) // progress.epoch
        total_steps = job.config.total_steps(job.steps_per_epoch or per_epoch)
        return Snapshot(
            epoch=progress.epoch + 1,
            step=progress.step,
            total_steps=total_steps,
            loss=self._loss[0] / self._loss[1] if self._loss[1] else math.nan,
            lr=float(job.optimizer.param_groups[0].get("lr", "nan")),
            samples_per_s=samples / seconds,
            seconds_left=total_steps and max(0, total_steps - progress.step) * seconds / steps,
            skipped_steps=progress.skipped + sum(row["skipped_steps"] for row in progress.rows),
        )


def open_reporter(job: Job, progress: Progress, folder: Folder) -> Reporter:
    """Collective. Only rank 0 has views."""
    config = job.config

    def open_views() -> list[View]:
        served = [] if config.report.prometheus_port is None else [Prometheus(config)]
        views = [Console(job, progress), StatusFile(folder, progress), *served]
        if config.report.tensorboard:
            views.append(TensorBoard(folder, progress.step))
        if config.report.curves:
            views.append(Curves(folder, progress, job.measure_names, config.counts_steps))
        return views

    return Reporter(job, progress, job.comm.on_rank_0("opening reports", open_views) or [])
