"""Runs the main job, the GPU benchmarks and the GPU tests, and writes one report."""

import argparse
import faulthandler
import os
import shlex
import signal
import sys
from functools import partial
from pathlib import Path

from benchmarks.running import OPEN_MPI_VARIABLES, ROOT
from tests.gpu_check import driver, needs, stages

FOLDER = ROOT / "build" / "gpu-check"
AMPLE_BUDGET_S = 1800
INCOMPLETE = 3


def main(words=None):
    arguments = parse(words)
    os.environ.update(OPEN_MPI_VARIABLES)
    chosen = [each for each in stages.CHECKS if {each.name, each.group} & set(arguments.stages)]
    # In case the driver itself gets stuck, say on a process that hangs in the GPU's driver.
    faulthandler.dump_traceback_later(arguments.budget - 2, exit=True, file=sys.__stderr__)
    try:
        report = driver.run_stages(
            [*stages.PREPARATION, *chosen],
            budget=arguments.budget,
            kit=arguments.kit.absolute(),
            folder=arguments.folder.absolute(),
            report_path=arguments.report,
            command_for=partial(command_for, arguments),
            jobs=arguments.jobs,
        )
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(*report.verdict(), f"The report is {arguments.report}", sep="\n")
    return 1 if report.failed else INCOMPLETE if report.incomplete else 0


def parse(words):
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    add = parser.add_argument
    groups = list(dict.fromkeys(stage.group for stage in stages.CHECKS))
    names = [*groups, *(stage.name for stage in stages.CHECKS)]
    # A test stage has three ranks and pytest. More stages would only queue for the card.
    jobs = min(4, max(1, len(os.sched_getaffinity(0)) // 4))
    add("--stages", nargs="+", choices=names, default=groups, metavar="NAME", help=" ".join(names))
    add("--budget", type=float, default=driver.BUDGET_S, help="seconds (default: %(default)s)")
    add("--jobs", type=int, default=jobs, help="test stages at once (default: %(default)s)")
    add("--kit", type=Path, default=needs.KIT, help="default: build/gpu-kit")
    add("--folder", type=Path, default=FOLDER, help="for logs and packages")
    add("--report", type=Path, help="default: report.md in that folder")
    arguments = parser.parse_args(words)
    if not driver.CLOSING_S < arguments.budget <= 86400:
        parser.error(f"--budget must be over {driver.CLOSING_S} seconds, and at most a day")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    arguments.report = arguments.report or arguments.folder / "report.md"
    return arguments


def command_for(arguments, names):
    """It gives those stages time enough, and leaves this run's report alone."""
    checks = [stage.name for stage in stages.CHECKS if stage.name in names]
    words = ["--stages", *(checks or arguments.stages)]
    words += [f"--budget={max(AMPLE_BUDGET_S, arguments.budget):.0f}", f"--jobs={arguments.jobs}"]
    if arguments.kit != needs.KIT:
        words.append(f"--kit={arguments.kit}")
    if arguments.folder != FOLDER:
        words.append(f"--folder={arguments.folder}")
    words.append(f"--report={arguments.report.with_stem(f'{arguments.report.stem}-rest')}")
    python = shlex.quote(sys.executable)
    return f"make gpu-check PYTHON={python} ARGS={shlex.quote(shlex.join(words))}"


if __name__ == "__main__":
    # As an exception, a signal also ends the running stages' processes.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
