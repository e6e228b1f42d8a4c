"""Which processes count as ranks under Slurm. The variables are those that Slurm 22.05 sets."""

import os
import pty
import shlex
import shutil
import subprocess
import sys

import pytest

from dpar.util import launch_detection
from tests.launch.pods import ROOT

TASK = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "3"}
PMI2 = TASK | {"PMI_SIZE": "4", "PMI_RANK": "3"}
PMIX = TASK | {"PMIX_RANK": "3"}
HYDRA = {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALRANKID": "1"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
TERMINAL = {"SLURM_PTY_PORT": "35373"}

PROGRAM = "from dpar.util.launch_detection import detect_launch as d; print(d() and d()[1:])"
PYTHON = shlex.join([sys.executable, "-c", PROGRAM]) + " > seen"


@pytest.mark.parametrize(
    ("variables", "size", "local_rank"),
    [(TASK, 4, 3), (PMI2, 4, 3), (PMIX, 4, 3), (PMI2 | HYDRA, 2, 1), (PMI2 | OPEN_MPI, 2, 1)],
    ids=["srun", "pmi2", "pmix", "MPICH in a job", "Open MPI in a job"],
)
def test_the_local_rank_comes_from_the_nearest_launcher(monkeypatch, variables, size, local_rank):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(launch_detection, "ancestors", list)
    assert launch_detection.detect_launch()[1:] == (size, local_rank)


def under_slurmstepd(command, step="0"):
    """The shell words that run `command` below a process with the name and title of Slurm's."""
    title = shlex.quote(f"slurmstepd: [12.{step}]")
    return f"(exec -a {title} ./slurmstepd -c {shlex.quote(f'{command}; exit')})"


@pytest.fixture
def seen(tmp_path):
    """Runs a step on a real terminal, with `typed` as its input. Gives (size, local rank)."""
    (tmp_path / "slurmstepd").symlink_to(shutil.which("bash"))
    (tmp_path / "job.sh").write_text(f"{PYTHON}\nexit\n")
    (tmp_path / "empty").touch()

    def run(command, variables, *, typed="", step="0"):
        keyboard, terminal = pty.openpty()
        try:
            os.write(keyboard, f"{typed}\nexit\n".encode())
            subprocess.run(
                ["bash", "-c", under_slurmstepd(command, step)],
                env={"PATH": os.defpath, "HOME": tmp_path, "PYTHONPATH": ROOT, **variables},
                cwd=tmp_path,
                stdin=terminal,
                capture_output=True,
                start_new_session=True,
                timeout=60,
            )
        finally:
            os.close(keyboard)
            os.close(terminal)
        return (tmp_path / "seen").read_text().strip()

    return run


@pytest.mark.parametrize(
    ("shell", "typed", "variables"),
    [
        ("bash", PYTHON, TASK),
        ("bash --norc -i", PYTHON, PMI2),
        ("bash --rcfile empty", "bash job.sh", PMIX),
        ("sh", PYTHON, PMI2),
        ("bash +H", f"unshare --user {PYTHON} || {PYTHON}", PMI2),
    ],
    ids=["srun", "pmi2", "a script", "another shell", "in a container"],
)
def test_a_command_typed_in_an_interactive_step_runs_alone(seen, shell, typed, variables):
    assert seen(shell, variables | TERMINAL, typed=typed) == "None"


@pytest.mark.parametrize(
    "command",
    [PYTHON, "bash job.sh", "bash -ic '. job.sh'", "bash < job.sh"],
    ids=["python", "a script", "a command", "commands from a file"],
)
def test_a_terminal_alone_does_not_make_a_step_interactive(seen, command):
    assert seen(command, PMI2 | TERMINAL) == "(4, 3)"


def test_a_launcher_typed_in_an_interactive_step_starts_ranks(seen):
    assert seen("bash", PMI2 | TERMINAL, typed=under_slurmstepd(PYTHON, "1")) == "(4, 3)"
    assert seen("bash", PMI2 | TERMINAL | HYDRA, typed=PYTHON) == "(2, 1)"
    assert seen("bash", PMI2 | TERMINAL, typed=f"PMI_SIZE=8 {PYTHON}") == "(8, 3)"


def test_a_batch_script_submitted_from_a_step_is_not_one_of_its_ranks(seen):
    assert seen("bash job.sh", PMI2 | {"SLURM_PROCID": "0"}, step="batch") == "None"
