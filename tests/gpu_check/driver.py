"""Runs stages in order within one time budget, and keeps the report current."""

import itertools
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from tests.gpu_check import process
from tests.gpu_check.report import FAILED, NOT_REACHED, RUNNING, Report, Result, tail

BUDGET_S = 480
CLOSING_S = 10  # Of the budget, for killing the last stage's processes and writing the report.
LEAST_S = 15  # With less, a stage could hardly do more than import torch.
TESTS = "tests"
TESTS_SHARE = 0.3  # Of the budget, which the stages before the tests must leave.


class Stage(NamedTuple):
    name: str
    allowance: float  # The seconds that it may take even if later stages then go without.
    run: Callable
    group: str = ""
    side_by_side: bool = False


@dataclass
class Check:
    """What a stage works with."""

    report: Report
    kit: Path
    folder: Path
    scratch: Path
    log: Path
    deadline: float
    stopping: threading.Event

    @property
    def gpus(self):
        return int(self.report.facts.get("GPUs", 1))

    @property
    def seconds_left(self):
        return self.deadline - time.monotonic()

    def run(self, command, variables=None):
        """Stops the command when the stage's time is up."""
        if self.seconds_left <= 0:
            return process.Ended(None, "")
        return process.run(command, self.seconds_left, self.log, variables, self.stopping)


def time_limit(stage, later, seconds_left, budget):
    """The stage's allowance, or more if the later stages' allowances leave more."""
    if stage.group != TESTS and any(each.group == TESTS for each in later):
        seconds_left -= TESTS_SHARE * budget
        later = [each for each in later if each.group != TESTS]
    unclaimed = seconds_left - sum(each.allowance for each in later)
    return min(seconds_left, max(stage.allowance, unclaimed))


def run_stages(stages, *, budget, kit, folder, report_path, command_for, jobs=1):
    """`command_for(names)` is the command that runs those stages. At most `jobs` run at once."""
    deadline = time.monotonic() + budget - CLOSING_S
    started = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    results = {stage.name: Result(NOT_REACHED) for stage in stages}
    report = Report(started, budget, results, command_for)
    folder.mkdir(parents=True, exist_ok=True)
    report.write(report_path)
    lock, stopping = threading.Lock(), threading.Event()

    def note(stage, result):
        with lock:
            results[stage.name] = result
            report.write(report_path)
            if result.status != RUNNING:
                line = f"{stage.name:21}{result.status:12}{result.seconds or 0:4.0f} s"
                print(f"{line}  {result.summary}", flush=True)

    def run(stage):
        began = time.monotonic()
        limit = time_limit(stage, stages[stages.index(stage) + 1 :], deadline - began, budget)
        if limit < min(LEAST_S, stage.allowance) or stopping.is_set():
            note(stage, Result(NOT_REACHED))
            return
        note(stage, Result(RUNNING))
        log = folder / f"{stage.name}.log"
        log.write_bytes(b"")
        check = Check(report, kit, folder, Path(scratch), log, began + limit, stopping)
        try:
            result = stage.run(check)
        except Exception:
            result = Result(FAILED, "The check itself failed.", [tail(traceback.format_exc())])
        result.seconds = time.monotonic() - began
        note(stage, result)

    with tempfile.TemporaryDirectory(prefix="dpar-gpu-check-") as scratch:
        for side_by_side, batch in itertools.groupby(stages, lambda stage: stage.side_by_side):
            with ThreadPoolExecutor(jobs if side_by_side else 1) as pool:
                try:
                    futures = [pool.submit(run, stage) for stage in batch]
                    # Briefly, since a signal that reaches another thread does not wake this one.
                    while wait(futures, timeout=0.1).not_done:
                        pass
                    for future in futures:
                        future.result()
                except BaseException:
                    stopping.set()
                    raise
    return report
