"""Runs the main job, the GPU tests and the GPU benchmarks, and writes one report."""

import argparse
import os
import signal
import sys
from pathlib import Path

from benchmarks.running import OPEN_MPI_VARIABLES, ROOT
from tests.gpu_check import needs, stages
from tests.gpu_check.driver import run_stages


def main(words=None):
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    names, add = [stage.name for stage in stages.CHECKS], parser.add_argument
    add("--stages", nargs="+", choices=names, default=names, help="default: all")
    add("--budget", type=float, default=570, help="seconds for all the stages (default: 570)")
    add("--kit", type=Path, default=needs.KIT, help="default: build/gpu-kit")
    add("--folder", type=Path, default=ROOT / "build" / "gpu-check", help="for logs and packages")
    add("--report", type=Path, help="default: report.md in that folder")
    arguments = parser.parse_args(words)
    if not 0 < arguments.budget < float("inf"):
        parser.error("--budget must be a positive number of seconds")

    os.environ.update(OPEN_MPI_VARIABLES)
    path = arguments.report or arguments.folder / "report.md"
    report = run_stages(
        [*stages.PREPARATION, *(each for each in stages.CHECKS if each.name in arguments.stages)],
        budget=arguments.budget,
        kit=arguments.kit.absolute(),
        folder=arguments.folder.absolute(),
        report_path=path,
    )
    print(f"The report is {path}")
    return 1 if report.not_passed else 0


if __name__ == "__main__":
    # As an exception, a signal also ends the running stage's processes.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
