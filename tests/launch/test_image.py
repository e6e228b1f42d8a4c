import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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


@pytest.mark.parametrize(
    ("variant", "has_triton"), [("cpu", False), ("cuda", True), ("cuda12", True)]
)
def test_only_the_cuda_images_have_what_triton_compiles_with(tmp_path, variant, has_triton):
    needed = {"gcc", "libc6-dev", "python3-dev"}  # The compiler, stdlib.h and Python.h.
    assert debian_packages(variant, tmp_path) & needed == (needed if has_triton else set())


def pip_request(variant, tools):
    """The extras and the constraints of install.sh's last pip command, which is where it stops."""
    for name in ("cp", "dirname", "mktemp", "realpath", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    # bash finds a function before a program, even one that is named by its path.
    script = """
        apt-get() { :; }; rm() { :; }; python3() { :; }
        /opt/dpar/bin/pip() {
            [ "${!#}" = torch ] && return
            echo "${!#}"
            while [ "$1" != --constraint ]; do shift; done
            cp "$2" constraints
            exit 42
        }
        source "$0" "$1"
    """
    result = subprocess.run(
        [shutil.which("bash"), "-c", script, ROOT / "docker/install.sh", variant],
        env={"PATH": str(tools), "TMPDIR": str(tools)},
        cwd=tools,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 42, result.stderr
    extras = result.stdout.strip().rpartition("[")[2].removesuffix("]").split(",")
    lines = (tools / "constraints").read_text().splitlines()
    return extras, [Requirement(line) for line in lines if not line.startswith("#")]


@pytest.mark.parametrize(
    ("variant", "nccl"),
    [("cpu", []), ("cuda", ["nvidia-nccl-cu13"]), ("cuda12", ["nvidia-nccl-cu12"])],
)
def test_an_image_has_one_nccl_and_no_pin_that_its_extras_refuse(tmp_path, variant, nccl):
    assert f"install.sh {variant}\n" in (ROOT / f"docker/{variant}.Dockerfile").read_text()
    extras, constraints = pip_request(variant, tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        Requirement(each) for name in extras for each in project["optional-dependencies"][name]
    ]
    assert [each.name for each in wanted if "nccl" in each.name] == nccl
    assert "ml_dtypes" in [each.name for each in constraints]
    pins = {
        each.name: rule.version
        for each in constraints
        for rule in each.specifier
        if rule.operator == "=="
    }
    assert [
        each for each in wanted if each.name in pins and pins[each.name] not in each.specifier
    ] == []


@pytest.mark.parametrize("value", ["0", "15m", "x[$(echo ran >&2)]"])
@pytest.mark.parametrize(
    ("tool", "variable", "code"),
    [("dpar-mpiexec", "DPAR_WORKER_WAIT_S", 2), ("dpar-sshd", "DPAR_WORKER_IDLE_S", 0)],
)
def test_a_bad_limit_is_one_error(tool, variable, code, value):
    # With no `exec`, a script that let the value through could still start no server.
    command = [shutil.which("bash"), "-c", 'exec() { exit 99; }; source "$0"', TOOLS / tool]
    env = {"PATH": "", "HYDRA_HOST_FILE": os.devnull, variable: value}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    (message,) = result.stderr.splitlines()
    assert result.returncode == code
    assert f"{variable} is '{value}'. Set it to a whole number" in message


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
