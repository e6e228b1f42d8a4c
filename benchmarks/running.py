"""Starts the workers, and prints their rows."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
ROOT = Path(__file__).parents[1]
# For all contenders alike. Otherwise whichever one glibc happens to hand fresh pages pays for them.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR", "KINETO_LOG_LEVEL": "6"}
# Open MPI refuses root, and more ranks than cores, unless it is told otherwise.
OPEN_MPI_VARIABLES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


def mpiexec(ranks: int) -> list[str] | None:
    found = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return None if found is None else [found, "-n", str(ranks)]


def run_section(
    launcher: Sequence[str], section: str, rounds: int, only: Sequence[str] = ()
) -> list[Row]:
    worker = [sys.executable, "-m", "benchmarks.worker", section, str(rounds)]
    # Between two real saves, training would have taken freed memory back.
    return results_of([*launcher, *worker], only, keep_memory=section != "checkpoints")


def results_of(
    command: Sequence[str],
    arguments: Sequence[str] = (),
    *,
    variables: Mapping[str, str] | None = None,
    keep_memory: bool = True,
) -> Any:
    """Run `command FILE *arguments`, and return the JSON that it writes to that file."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.json")
        subprocess.run(
            [*command, str(output), *arguments],
            env={
                **(KEEP_FREED_MEMORY if keep_memory else {}),
                **QUIET,
                **(variables or {}),
                **os.environ,
                "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]]),
            },
            stdin=subprocess.DEVNULL,
            check=True,
            timeout=3600,
        )
        return json.loads(output.read_text())


def table(title: str, rows: Sequence[Row]) -> str:
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n".join([f"\n{title}", *text])


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "*" * value
    if isinstance(value, list):
        return " to ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value)
