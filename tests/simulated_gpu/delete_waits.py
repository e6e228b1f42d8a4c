"""Shows that the simulator finds a race without any one of dpar's stream waits.

    python -m tests.simulated_gpu.delete_waits

Each wait is deleted in turn, in a copy of the tree. Run this after adding or moving one.
"""

import ast
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu import ROOT

_WAITS = ("wait_event", "wait_stream")
_COPIED = ("benchmarks", "build/simulated-gpu", "configs", "dpar", "tests")
_SUITE = [
    *("-m", "tests.simulated_gpu", "--hostile", str(Path(sys.executable).with_name("mpiexec"))),
    *("-n", "3", sys.executable, "-m", "tests.support.suite"),
]
_RUNS = [
    [*_SUITE, "tests/nn/test_api.py", "gpu", "-", "streams.branches", "sharded_gradients.forward"],
    [*_SUITE, "tests/distributed/test_process_group.py", "gpu", "-", "reductions", "handles"],
    [*_SUITE, "tests/horovod/test_horovod.py", "gpu", "-", "calls.a_result"],
    [*_SUITE, "tests/graphs/test_graphed.py", "gpu", "-", "replays.schedules"],
    [*_SUITE, "tests/checkpoint/test_ranks.py", "gpu", "-", "a_save_has_the_values"],
    ["-m", "pytest", "--exitfirst", "tests/train/test_on_simulated_gpu.py"],
]


def without_each_wait(source):
    """The line of each wait, and the source without that call."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _WAITS:
            lines = source.encode().splitlines(keepends=True)
            before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
            after = lines[node.end_lineno - 1][node.end_col_offset :]
            yield node.lineno, b"".join([before, b"None", after, *lines[node.end_lineno :]])


def failure_in(tree):
    """The output of the first of the runs that fails, or "" if none does."""
    for arguments in _RUNS:
        run = subprocess.run([sys.executable, *arguments], cwd=tree, capture_output=True, text=True)
        if run.returncode or "FAILED" in run.stdout:
            return run.stdout + run.stderr
    return ""


def main(tree):
    for name in _COPIED:
        if (ROOT / name).exists():
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tree)
    if untouched := failure_in(tree):
        sys.exit(f"The tests fail with every wait in place:\n{untouched}")
    unnoticed = 0
    for path in sorted(tree.glob("dpar/**/*.py")):
        source = path.read_text()
        for line, changed in without_each_wait(source):
            path.write_bytes(changed)
            noticed = "a race" in failure_in(tree)
            unnoticed += not noticed
            verdict = "a race is reported" if noticed else "NO RACE IS REPORTED"
            print(f"{path.relative_to(tree)}:{line}: {verdict}", flush=True)
        path.write_text(source)
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
