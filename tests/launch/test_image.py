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


@pytest.mark.parametrize("variant", ["cpu", "cuda"])
def test_dockerfiles_pass_the_linter(variant):
    offline = ["--slow-checks", "off"]
    lint(
        "tally", "lint", *offline, "--fail-level", "warning", ROOT / f"docker/{variant}.Dockerfile"
    )


def test_shell_scripts_pass_the_linter():
    tools = [path for path in TOOLS.iterdir() if path.read_text().startswith("#!/bin/bash")]
    others = [ROOT / name for name in (".ci/run", "docker/install.sh", "launch/slurm/train.sbatch")]
    lint("shellcheck", *tools, *others)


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
