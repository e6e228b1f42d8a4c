"""The start-up summary, and a progress bar on a terminal or plain lines elsewhere."""

import os
import sys
import time
from collections import Counter
from typing import Any

from tqdm import tqdm

from dpar.train.job import Job
from dpar.train.progress import Progress, Row
from dpar.train.report.terminal import terminal_columns
from dpar.train.report.view import Snapshot, View
from dpar.train.timing import Split
from dpar.util.batches import is_map_style
from dpar.util.text import listing

_LINE_EVERY_S = 15


def summary(job: Job) -> str:
    """A line each on the ranks, the model and the data."""
    comm, config = job.comm, job.config
    hosts = Counter(comm.hosts)
    parameters = sum(each.numel() for each in job.model.parameters())
    precision = str(job.dtype) if config.precision == "fp32" else config.precision
    validation = "no" if job.validation_data is None else _size(job.validation_data)
    steps = "; CUDA graphs" if job.uses_cuda_graph else "; no CUDA graphs" * (comm.device != "cpu")
    return (
        f"dpar: {comm.size} rank{'s' * (comm.size > 1)} on "
        f"{listing([f'{host} ({ranks})' for host, ranks in hosts.items()])}; "
        f"{listing(job.devices)}; {comm.backend} back end{steps}\n"
        f"model: {os.path.basename(config.model.name)}, {parameters:,} parameters, "
        f"{precision.removeprefix('torch.')}\n"
        f"data: {_size(job.train_data)} training and {validation} validation samples, "
        f"global batch {config.batch_size}"
    )


def _size(data: Any) -> str:
    return f"{len(data):,}" if is_map_style(data) else "streamed"


class Console(View):
    """Shows the run on standard output."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self._of_epochs = f"/{job.config.epochs}" if job.config.epochs else ""
        self._counts_steps = job.config.counts_steps
        self._columns = terminal_columns()
        self._bar: tqdm[Any] | None = None
        self._last_line_at = time.monotonic()
        self._slow_rank: str | None = None
        self.notice(summary(job))
        if progress.step:
            self.notice(f"Resuming after step {progress.step}.")

    def progress(self, snapshot: Snapshot) -> None:
        text = f"loss {snapshot.loss:.4f}, {snapshot.samples_per_s:,.0f} samples/s"
        if snapshot.seconds_left is not None:
            text += f", {tqdm.format_interval(snapshot.seconds_left)} left"
        epoch = f"epoch {snapshot.epoch}{self._of_epochs}"
        if self._columns:
            if self._bar is None:
                self._bar = tqdm(
                    file=sys.stdout,
                    ncols=self._columns - 1,
                    nrows=24,
                    leave=False,
                    bar_format="{desc} |{bar}| step {n_fmt}/{total_fmt}{postfix}",
                )
            self._bar.total, self._bar.n, self._bar.desc = (
                snapshot.total_steps,
                snapshot.step,
                epoch,
            )
            self._bar.set_postfix_str(text)
        elif time.monotonic() - self._last_line_at >= _LINE_EVERY_S:
            self.notice(f"{epoch}  step {snapshot.step}/{snapshot.total_steps or '?'}  {text}")

    def timing(self, step: int, split: Split) -> None:
        slow_rank = split.slow_rank and split.slow_rank.partition(":")[0]
        if split.slow_rank and slow_rank != self._slow_rank:
            self.notice(split.slow_rank)
        self._slow_rank = slow_rank

    def row(self, row: Row) -> None:
        shown = [key for key in row if key == "train_loss" or key.startswith("val_")]
        text = "  ".join(f"{key} {row[key]:.4f}" for key in shown if row[key] is not None)
        if "samples_per_s" in row:
            text += (
                f"  {row['samples_per_s']:,.0f} samples/s  ms: data {row['data_ms']:.1f}, "
                f"compute {row['compute_ms']:.1f}, comm {row['communication_ms']:.1f}"
            )
        step = f"  step {row['step']}" if self._counts_steps else ""
        self.notice(f"epoch {row['epoch']}{self._of_epochs}{step}  {text}")

    def notice(self, text: str) -> None:
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()
        self._last_line_at = time.monotonic()

    def end(self, state: str, text: str) -> None:
        if self._bar is not None:
            self._bar.close()
        if text:
            self.notice(text)
