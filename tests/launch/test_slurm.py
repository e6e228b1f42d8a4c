"""The batch script's decisions, with stand-ins for Slurm's commands."""

import subprocess

import pytest

from tests.launch.pods import ROOT


@pytest.mark.parametrize(
    ("srun", "state", "code", "requeued"),
    [
        ("exit 0", "RUNNING", 0, False),
        ("exit 1", "RUNNING", 1, False),
        ("exit 75", "RUNNING", 75, True),
        ("kill -TERM $PPID; exit 75", "COMPLETING", 75, False),
    ],
    ids=["finished", "failed", "near the time limit", "cancelled"],
)
def test_only_a_stopped_job_is_requeued(tmp_path, srun, state, code, requeued):
    commands = {
        "srun": f'printf "%s\\n" "$@" > arguments; {srun}',
        "squeue": f"echo {state}",
        "scontrol": 'echo "$@"',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    arguments = ["my config.yaml", "optimizer={name: SGD, lr: 0.1}", "output=$(date) *"]
    result = subprocess.run(
        ["/bin/bash", ROOT / "launch/slurm/train.sbatch", *arguments],
        env={"PATH": str(tmp_path), "SLURM_JOB_ID": "12"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (code, "requeue 12\n" * requeued)
    assert (tmp_path / "arguments").read_text().splitlines()[-4:] == ["dpar.train", *arguments]
