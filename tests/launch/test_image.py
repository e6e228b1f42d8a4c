import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launch.pods import IMAGE_FILES, ROOT

TOOLS = IMAGE_FILES / "usr" / "local" / "bin"


def lint(tool, *arguments):
    path = shutil.which(tool, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"{tool} is not installed")
    result = subprocess.run([path, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_shell_scripts_pass_the_linter():
    tools = [path for path in TOOLS.iterdir() if path.read_text().startswith("#!/bin/bash")]
    others = [ROOT / name for name in (".ci/run", "docker/install.sh", "launch/slurm/train.sbatch")]
    lint("shellcheck", *tools, *others)


def debian_packages(variant, tools):
    """What install.sh asks apt for. It stops there, and finds no program that changes anything."""
    for name in ("dirname", "realpath"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "apt-get").write_text('#!/bin/sh\n[ "$1" = update ] || { echo "$@"; exit 42; }\n')
    (tools / "apt-get").chmod(0o755)
    command = [shutil.which("bash"), ROOT / "docker/install.sh", variant]
    result = subprocess.run(command, env={"PATH": str(tools)}, capture_output=True, text=True)
    assert result.returncode == 42, result.stderr
    return set(result.stdout.split())


@pytest.mark.parametrize(("variant", "has_triton"), [("cpu", False), ("cuda", True)])
def test_only_the_cuda_image_has_what_triton_compiles_with(tmp_path, variant, has_triton):
    needed = {"gcc", "libc6-dev", "python3-dev"}  # The compiler, stdlib.h and Python.h.
    assert debian_packages(variant, tmp_path) & needed == (needed if has_triton else set())


def probe(path, limit_s):
    command = [sys.executable, TOOLS / "dpar-alive", path, str(limit_s)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("age_s", "limit_s", "alive"),
    [(0, 1800, True), (0.2, 0.1, False), (1e9, 0.1, True)],
    ids=["advancing", "stalled", "left by an earlier container"],
)
def test_the_liveness_probe(tmp_path, age_s, limit_s, alive):
    status = {"state": "training", "step": 7, "updated_unix_s": time.time() - age_s}
    (tmp_path / "status.json").write_text(json.dumps(status))
    result = probe(tmp_path / "status.json", limit_s)
    assert (result.returncode == 0) == alive
    assert ("training at step 7" in result.stderr) != alive


def test_a_run_that_has_not_started_is_alive(tmp_path):
    assert probe(tmp_path / "status.json", 0).returncode == 0
