"""Runs stages in order within one time budget, and keeps the report current."""

import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from tests.gpu_check import process
from tests.gpu_check.report import FAILED, NOT_RUN, RUNNING, Report, Result, tail


class Stage(NamedTuple):
    name: str
    weight: float  # Its share of the time, relative to the other stages'.
    run: Callable


@dataclass
class Check:
    """What the stages share."""

    report: Report
    kit: Path
    folder: Path
    scratch: Path
    log: Path | None = None
    gpus: int = 1

    def run(self, command, seconds, variables=None):
        return process.run(command, seconds, self.log, variables)


def time_limit(stages, seconds_left):
    """For the first of `stages`. It counts double, since most stages leave some time unused."""
    own = 2 * stages[0].weight
    return max(0, seconds_left) * own / (own + sum(stage.weight for stage in stages[1:]))


def run_stages(stages, *, budget, kit, folder, report_path):
    deadline = time.monotonic() + budget
    started = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    report = Report(started, budget, {stage.name: Result(NOT_RUN) for stage in stages})
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dpar-gpu-check-") as scratch:
        check = Check(report, kit, folder, Path(scratch))
        for index, stage in enumerate(stages):
            report.results[stage.name] = Result(RUNNING)
            report.write(report_path)
            began, check.log = time.monotonic(), folder / f"{stage.name}.log"
            check.log.write_bytes(b"")
            try:
                result = stage.run(check, time_limit(stages[index:], deadline - began))
            except Exception:
                result = Result(FAILED, "The check itself failed.", [tail(traceback.format_exc())])
            result.seconds = time.monotonic() - began
            report.results[stage.name] = result
            report.write(report_path)
            line = f"{stage.name:11}{result.status:10}{result.seconds:4.0f} s  {result.summary}"
            print(line, flush=True)
    return report
