"""Restarts under a real Slurm with two nodes."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.run import test_healing
from tests.support import launch
from tests.support.hosts import INTERFACE, HostsUnavailableError
from tests.support.slurm import make_cluster
from tests.train.runs import assert_same_bits

pytestmark = pytest.mark.integration

SCRIPT = """
import json, os, signal, socket, sys, time, dpar

comm, attempt = dpar.create_communicator(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
place = socket.gethostname(), sorted(os.sched_getaffinity(0)), os.environ["TASK"]
places = comm.allgather_object(place)
comm.rank or print("places", json.dumps(places))
comm.set_step(attempt + 1)
comm.barrier()
if comm.rank == comm.size - 1 - attempt:
    match sys.argv[1 + attempt]:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            1 / 0
        case "bad-input":
            raise dpar.InputError("no such label")
if sys.argv[1 + attempt] == "wait":
    stops = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: stops.append(1))
    print("ready")
    while not any(comm.allgather_object(stops)):
        time.sleep(0.05)
    time.sleep(1)
    print("saved")
    sys.exit(75)
comm.barrier()
"""
# Stands for what Slurm gives each task, such as its GPUs.
OWN_VARIABLE = ["sh", "-c", 'TASK=$SLURM_LOCALID exec "$@"', "sh"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    try:
        with make_cluster() as made:
            yield made
    except HostsUnavailableError as error:
        pytest.skip(str(error))


def start(cluster, *faults, options=("--mpi=pmi2",), env=None, run_options=()):
    srun = cluster.words("srun", "--nodes=2", "--ntasks=3", *options, *OWN_VARIABLE)
    words = "-m", "dpar.run", "--max-restarts", "2", *run_options, "script.py", *faults
    return launch.Job(None, *words, prefix=srun, env=cluster.variables | (env or {}))


@pytest.mark.parametrize("mpi", ["default", "openmpi"])
def test_a_script_is_restarted_in_its_own_tasks(cluster, mpi):
    library = launch.launcher(2, mpi)[1]
    options = "--mpi=pmix" if mpi == "openmpi" else "--mpi=pmi2", "--cpu-bind=cores"
    with start(cluster, "kill", "raise", "pass", options=options, env=library) as job:
        result = job.finish(120).succeeded()
    places = [json.loads(text) for text in re.findall("places (.*)", result.stdout)]
    assert places == [[["host-a", [0], "0"], ["host-a", [1], "1"], ["host-b", [0], "0"]]] * 3
    assert result.stderr.count("rank 2 on host-b was killed in step 1, by signal 9") == 1
    assert result.stderr.count("ZeroDivisionError") == 1 and "restart 2 of 2" in result.stderr


def test_the_job_goes_on_after_a_link_was_down(cluster):
    with start(cluster, "wait", "pass", run_options=["--host-timeout", "1"]) as job:
        job.wait_for(lambda: job.output()[0].count("ready") == 3)
        cluster.nodes[1].run("ip", "link", "set", INTERFACE, "down")
        job.wait_for(lambda: "host-b does not answer" in job.output()[1])
        time.sleep(3)  # Until that side has given up too.
        cluster.nodes[1].run("ip", "link", "set", INTERFACE, "up")
        assert job.finish(120).succeeded().stdout.count("places") == 2


def test_a_node_that_cannot_reach_the_launcher_is_named(cluster):
    with start(cluster, "pass", env={"DPAR_RUN_ADDRESS": "127.0.0.1"}) as job:
        result = job.finish(120)
    assert result.code != 0 and "host-b cannot reach dpar" in result.stderr, result


def test_mpich_starts_whatever_lies_in_memory_after_its_address(cluster):
    srun = cluster.words("srun", "--mpi=pmi2", "--kill-on-bad-exit", "--nodes=2", "--ntasks=2")
    program = "import dpar; dpar.create_communicator().barrier()"
    env = cluster.variables | {"MALLOC_PERTURB_": "90"}
    launch.run(None, "-c", program, prefix=srun, env=env, timeout=60).succeeded()


def test_srun_has_the_jobs_exit_code(cluster):
    with start(cluster, "bad-input") as job:
        result = job.finish(120)
    assert (result.code, result.stdout.count("places")) == (2, 1), result


def test_no_task_waits_for_a_step_that_cannot_start(cluster, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/srun").write_text("#!/bin/sh\necho refused >&2; exit 9\n")
    (tmp_path / "bin/srun").chmod(0o755)
    path = f"PATH={tmp_path}/bin:{os.environ['PATH']}"
    with start(cluster, options=["--mpi=pmi2", "env", path]) as job:
        result = job.finish(60)
    assert result.code == 9 and "in the same way twice" in result.stderr, result


@pytest.mark.parametrize("how", [[], ["--signal=TERM"], ["--signal=USR1"]], ids=str)
def test_a_signal_from_slurm_gives_time_to_save(cluster, how):
    with start(cluster, "wait", run_options=["--label"]) as job:
        job.wait_for(lambda: job.output()[0].count("ready") == 3)
        cluster.run("scancel", *how, "1")
        result = job.finish(120)
    assert (result.stdout.count("saved"), result.stdout.count("places")) == (3, 1), result
    assert result.code == 75, result


def submit(cluster, folder, *arguments, tasks, variables=()):
    """The template, on nodes with no GPUs. Returns its log."""
    template = (launch.ROOT / "launch/slurm/train.sbatch").read_text()
    (folder / "train.sbatch").write_text(re.sub(r"#SBATCH --gres.*\n", "", template))
    (folder / "log").touch()
    path = f"PATH={Path(sys.executable).parent}:/usr/bin:/bin"
    options = f"--ntasks-per-node={tasks}", "--cpus-per-task=1", "--output=log"
    cluster.run(path, *variables, "sbatch", *options, "train.sbatch", *arguments)
    return folder / "log"


def wait_until(cluster, log, state, ready=0):
    deadline = time.monotonic() + 180
    while (
        cluster.run("squeue", "--noheader", "--states=all", "--format=%T") != f"{state}\n"
        or log.read_text().count("ready") != ready
    ):
        assert time.monotonic() < deadline, (state, cluster.run("squeue"), log.read_text())
        time.sleep(0.1)


def test_the_template_restarts_a_script_and_requeues_it(cluster, tmp_path):
    script = SCRIPT.replace('os.environ["TASK"]', "0").replace(
        "comm.set_step",
        'attempt += 2 * int(os.environ.get("SLURM_RESTART_COUNT", 0))\ncomm.set_step',
    )
    (tmp_path / "script.py").write_text(script)
    log = submit(cluster, tmp_path, "script.py", "kill", "wait", "pass", tasks=2)
    wait_until(cluster, log, "RUNNING", ready=4)
    cluster.run("scancel", "--signal=USR1", "1")
    wait_until(cluster, log, "PENDING", ready=4)
    # Slurm would wait two minutes. Its nodes refuse a job in the second in which it was requeued.
    time.sleep(2)
    cluster.run("scontrol", "update", "JobId=1", "StartTime=now")
    wait_until(cluster, log, "COMPLETED", ready=4)
    text = log.read_text()
    assert (text.count("places"), text.count("saved"), text.count("restart 1 of 3")) == (3, 4, 1)


def test_the_template_restarts_a_config(cluster, tmp_path):
    (tmp_path / "job.yaml").write_text(test_healing.CONFIG)
    faults = f"FAULTS={json.dumps([[1, 6, 'forward', 'kill']])}", f"PYTHONPATH={launch.ROOT}"
    log = submit(cluster, tmp_path, "job.yaml", "output=run", variables=faults, tasks=1)
    wait_until(cluster, log, "COMPLETED")
    assert "rank 1 on host-b was killed in step 6" in log.read_text()
    assert_same_bits(tmp_path / "run", test_healing.unbroken(tmp_path))
