"""The batch script's decisions, with stand-ins for Slurm's commands."""

import itertools
import subprocess

import pytest

from tests.launch.pods import ROOT

ARGUMENTS = ["my config.yaml", "optimizer={name: SGD, lr: 0.1}", "output=$(date) *"]


def run_script(folder, *, srun="exit 0", state="RUNNING", env=None, more_commands=()):
    commands = {
        "srun": f'printf "%s\\n" "$@" > arguments; export -p > variables; {srun}',
        "squeue": f"echo {state}",
        "scontrol": 'echo "$@"',
        **dict.fromkeys(more_commands, ""),
    }
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return subprocess.run(
        ["/bin/bash", ROOT / "launch/slurm/train.sbatch", *ARGUMENTS],
        env={"PATH": str(folder), "SLURM_JOB_ID": "12", **(env or {})},
        cwd=folder,
        capture_output=True,
        text=True,
    )


def in_a_container(folder, env=None, **options):
    """There, the script itself has to restart the job."""
    (folder / "dpar.sif").touch()
    env = {"DPAR_APPTAINER_IMAGE": "dpar.sif", **(env or {})}
    return run_script(folder, env=env, more_commands=["apptainer"], **options)


def program(folder):
    """What srun was given, after its own options."""
    words = (folder / "arguments").read_text().splitlines()
    return list(itertools.dropwhile(lambda word: word.startswith("--"), words))


@pytest.mark.parametrize(
    ("srun", "state", "code", "requeued"),
    [
        ("exit 0", "RUNNING", 0, False),
        ("exit 1", "RUNNING", 1, False),
        ("exit 75", "RUNNING", 75, True),
        ("exit 138", "RUNNING", 138, False),
        ("kill -TERM $PPID; exit 75", "COMPLETING", 75, False),
    ],
    ids=["finished", "failed", "near the time limit", "starting", "cancelled"],
)
def test_only_a_stopped_job_is_requeued(tmp_path, srun, state, code, requeued):
    result = run_script(tmp_path, srun=srun, state=state)
    assert (result.returncode, result.stdout) == (code, "requeue 12\n" * requeued)
    supervised = ["python", "-m", "dpar.run", "--max-restarts", "3"]
    assert program(tmp_path) == [*supervised, "-m", "dpar.train", *ARGUMENTS]


@pytest.mark.parametrize(
    ("endings", "options", "code"),
    [
        (["exit 137", "exit 1", "exit 0"], {}, 0),
        (["exit 137", "exit 75"], {}, 75),
        (["exit 1", "exit 138"], {}, 138),
        (["exit 1"] * 4, {}, 1),
        (["exit 1"], {"env": {"DPAR_MAX_RESTARTS": "0"}}, 1),
        (["exit 2"], {}, 2),
        (["exit 137"], {"state": "COMPLETING"}, 137),
        (["kill -TERM $PPID; exit 143"], {}, 143),
    ],
    ids=[
        "passes",
        "then stopped",
        "restarting",
        "lasts",
        "turned off",
        "bad input",
        "cancelled",
        "preempted",
    ],
)
def test_a_crash_in_a_container_is_restarted_in_the_allocation(tmp_path, endings, options, code):
    cases = "".join(f"{'x' * number}) {ending};; " for number, ending in enumerate(endings, 1))
    srun = f"printf x >> starts; read -r starts < starts; case $starts in {cases}esac"
    result = in_a_container(tmp_path, srun=srun, **options)
    assert (result.returncode, result.stdout) == (code, "requeue 12\n" * (code in (75, 138)))
    assert (tmp_path / "starts").read_text() == "x" * len(endings)
    assert result.stderr.count("Starting it again") == len(endings) - 1


@pytest.mark.parametrize("value", ["-1", "08", "many"])
def test_a_bad_number_of_restarts_is_one_error(tmp_path, value):
    result = run_script(tmp_path, env={"DPAR_MAX_RESTARTS": value})
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert f"DPAR_MAX_RESTARTS is '{value}'" in message


@pytest.mark.parametrize(
    ("asked", "kept"),
    [
        ({}, False),
        ({"SLURM_GPU_BIND": "none"}, False),
        ({"SLURM_GPU_BIND": "closest"}, True),
        ({"SLURM_TRES_BIND": "gres/gpu:closest"}, True),
    ],
    ids=["implied", "none", "--gpu-bind", "--tres-bind"],
)
def test_gpus_are_bound_to_ranks_only_on_request(tmp_path, asked, kept):
    binding = {"SLURM_GPUS_PER_TASK": "1", "SLURM_TRES_BIND": "gres/gpu:per_task:1", **asked}
    run_script(tmp_path, env=binding | {"SLURM_GPUS_PER_NODE": "4"})
    variables = (tmp_path / "variables").read_text()
    assert {name: f"{name}=" in variables for name in binding} == dict.fromkeys(binding, kept)
    assert "SLURM_GPUS_PER_NODE=" in variables


def test_ranks_run_in_an_apptainer_image(tmp_path):
    image = "-my $(image) *.sif"
    (tmp_path / image).touch()
    result = run_script(tmp_path, env={"DPAR_APPTAINER_IMAGE": image}, more_commands=["apptainer"])
    assert result.returncode == 0, result.stderr
    container = ["apptainer", "exec", "--nv", "--", image]
    once = ["python", "-m", "dpar.run", "--max-restarts", "0"]
    assert program(tmp_path) == [*container, *once, "-m", "dpar.train", *ARGUMENTS]
    assert "MPIR_CVAR_CH4_CMA_ENABLE=" in (tmp_path / "variables").read_text()


@pytest.mark.parametrize(
    ("image", "cause"), [("absent.sif", "no image at absent.sif"), ("dpar.sif", "not on PATH")]
)
def test_a_missing_image_or_apptainer_is_one_error(tmp_path, image, cause):
    (tmp_path / "dpar.sif").touch()
    result = run_script(tmp_path, env={"DPAR_APPTAINER_IMAGE": image})
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert cause in message
    assert not (tmp_path / "arguments").exists()
