"""Faults injected into real jobs. `launch.run` also fails if the job hangs or leaves a process."""

import re
import time
from pathlib import Path

import pytest

from tests import simulated_gpu
from tests.run import jobs
from tests.support import launch

JOB = Path(__file__).with_name("faulty_job.py")
both_mpis = pytest.mark.parametrize(
    "mpi", ["default", pytest.param("openmpi", marks=pytest.mark.integration)]
)
RANK_1 = r"rank 1 on [\w.-]+"
ALLREDUCE = r"allreduce \(sum\) of float64\[4\]"


def run(fault, mpi="default", backend="shm", timeout=600):
    """With the default timeout, a job that ends at all has not waited for it."""
    env = simulated_gpu.environment() if backend == "nccl" else None
    return launch.run(3, JOB, fault, backend, timeout, mpi=mpi, env=env, timeout=90)


def the_message(result):
    messages = re.split(r"^dpar: ", result.stderr, flags=re.MULTILINE)[1:]
    errors = [text for text in messages if not text.startswith("warning")]
    assert result.code != 0
    assert len(errors) == 1, result.stderr
    return errors[0]


@both_mpis
@pytest.mark.parametrize(
    ("fault", "backend", "pattern"),
    [
        (
            "raise",
            "shm",
            rf"{RANK_1} failed after collective \d+, {ALLREDUCE}.*ValueError: invalid",
        ),
        ("all-raise", "mpi", r"rank \d on .* failed .*KeyError: 'on every rank'"),
        ("exit", "mpi", rf"{RANK_1} exited after collective \d+, {ALLREDUCE}.*sys.exit"),
        ("kill", "shm", rf"{RANK_1} was killed.*last collective was {ALLREDUCE}"),
        ("disagree", "mpi", rf"{ALLREDUCE}\n  {RANK_1}: allreduce \(sum\) of float32\[5\]"),
    ],
)
def test_a_fault_ends_the_job_with_one_message(mpi, fault, backend, pattern):
    assert re.search(pattern, the_message(run(fault, mpi, backend)), re.DOTALL)


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("exit-unawaited", rf"{RANK_1} exited with code 3"),
        ("bad-exit-before-start", rf"{RANK_1} failed before start-up"),
        ("hard-exit", rf"{RANK_1} was killed"),
        ("single-threaded-mpi", rf"{RANK_1} exited"),
        ("raise-before-start", rf"{RANK_1} failed before start-up"),
    ],
)
def test_rarer_faults_are_named_too(fault, pattern):
    assert re.search(pattern, the_message(run(fault)))


@pytest.mark.parametrize("attempt", range(3))  # Left to itself, MPICH misses about half of these.
def test_a_hard_exit_with_an_error_code_ends_the_job(attempt):
    assert re.search(rf"{RANK_1} was killed", the_message(run("hard-exit-7")))


@pytest.mark.integration
@pytest.mark.parametrize("statement", ["sys.stderr.close()", "sys.stderr = None"])
def test_a_stall_ends_the_job_though_its_warning_cannot_be_printed(statement):
    program = f"""
import sys, time, dpar
comm = dpar.create_communicator(device="cpu").subgroup([0, 1], timeout=2)
{statement}
time.sleep(600 * comm.rank)
comm.barrier()
"""
    assert the_message(launch.run(2, "-c", program, timeout=60)).startswith("timed out after 2 s")


@both_mpis
def test_a_stall_is_warned_of_and_then_shown(mpi):
    result = run("stall", mpi, timeout=6)
    assert re.search(
        rf"warning: waited .*{ALLREDUCE}. Stalled before reaching it: {RANK_1}\.", result.stderr
    )
    message = the_message(result)
    assert re.match(rf"timed out after 6 s in collective \d+, {ALLREDUCE}", message)
    assert re.search(
        rf"Recent collectives:\n  rank 0 .*, rank 2 .*\n(    \d+\. .*\n)+  {RANK_1}:", message
    )
    assert re.search(rf"Python stack of {RANK_1}:.*in stuck_in_user_code", message, re.DOTALL)


@pytest.mark.parametrize(("fault", "mpi"), [("freeze", "default"), ("hold-gil", "openmpi")])
def test_a_rank_that_cannot_answer_is_named(fault, mpi):
    assert re.search(rf"No answer from {RANK_1}:", the_message(run(fault, mpi, "mpi", timeout=5)))


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("nccl-error", rf"{RANK_1} had a GPU or NCCL error .*NCCL_ERROR_SYSTEM_ERROR"),
        ("kernel-crash", rf"{RANK_1} had a GPU or NCCL error .*cudaErrorLaunchFailure"),
        ("break", rf"{RANK_1} exited .* left its loop early"),
        ("disagree", rf"{ALLREDUCE} on the GPU\n  {RANK_1}: allreduce \(sum\) of float32\[5\]"),
    ],
)
def test_faults_on_the_simulated_gpu_are_named(fault, pattern):
    assert re.search(pattern, the_message(run(fault, backend="nccl")), re.DOTALL)


def test_a_gpu_collective_that_never_ends_times_out():
    message = the_message(run("nccl-hang", backend="nccl", timeout=5))
    assert re.match("timed out .* on the GPU", message)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("kill", "rank 1 on host-b was killed"),
        ("all-raise", "KeyError: 'on every rank'"),
        ("stall", "Python stack of rank 1 on host-b:.*in stuck_in_user_code"),
        ("exit", "rank 1 on host-b exited"),
    ],
)
def test_a_job_on_two_hosts_gets_one_message_too(fault, pattern):
    with jobs.two_hosts() as (hosts, _):
        result = launch.run(None, JOB, fault, "shm", 6, prefix=hosts.mpiexec(1), timeout=90)
    assert re.search(pattern, the_message(result), re.DOTALL)


@pytest.mark.integration
def test_a_host_may_be_cleared_away_once_the_ranks_have_parted(tmp_path):
    program = f"""
import os, time, dpar
from mpi4py import MPI
dpar.create_communicator(device="cpu")
MPI.Finalize()
print("parted", flush=True)
while not os.path.exists("{tmp_path}/go"):
    time.sleep(0.1)
"""
    with (
        jobs.two_hosts() as (hosts, _),
        launch.Job(None, "-c", program, prefix=hosts.mpiexec(1)) as job,
    ):
        job.wait_for(lambda: job.output()[0].count("parted") == 2)
        for each in job.processes():
            there = Path(f"/proc/{each.pid}/ns/uts").samefile(f"/proc/{hosts[1].pid}/ns/uts")
            if there and "monitor.host" in str(each.cmdline()):
                each.kill()
        time.sleep(1)
        (tmp_path / "go").touch()
        assert "dpar:" not in job.finish().succeeded().stderr


def test_a_job_whose_monitor_is_killed_does_not_run_on_unwatched():
    with launch.Job(3, JOB, "stall", "shm", 600) as job:
        job.wait_for(lambda: "fault at" in job.output()[0])
        [monitor] = [each for each in job.processes() if "monitor.host" in str(each.cmdline())]
        monitor.kill()
        result = job.finish(60)
    assert result.code == 1 and re.search("the monitor of rank .* was killed", result.stderr)


def test_a_rank_that_never_starts_times_out():
    assert "before create_communicator()" in the_message(run("exit-before-start", timeout=3))


@both_mpis
def test_the_program_may_finalize_mpi_itself(mpi):
    assert "dpar:" not in run("finalize", mpi).succeeded().stderr


def test_rank_0_may_go_on_alone_past_the_timeout():
    result = run("rank-0-goes-on", timeout=5).succeeded()
    assert "finished alone" in result.stdout
    assert len(re.findall(r"warning: rank [12] on .* exited 5 s ago", result.stderr)) == 1


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_waiting_ranks_sleep_and_own_no_named_segment(backend):
    with launch.Job(3, JOB, "stall", backend, 600) as job:
        job.wait_for(lambda: "fault at" in job.output()[0])
        ranks = [each for each in job.processes() if each.cmdline()[1] == str(JOB)]
        time.sleep(0.5)
        before = [each.num_ctx_switches().voluntary for each in ranks]
        time.sleep(1)
        naps = [
            each.num_ctx_switches().voluntary - n for each, n in zip(ranks, before, strict=True)
        ]
        # Only a sleep gives up the core voluntarily; a spinning rank would count none.
        assert sorted(naps)[1] > 10
        ours = [m.path for m in ranks[0].memory_maps() if m.path.startswith("/dev/shm/dpar-")]
        assert len(ours) == (backend == "shm")
        assert not any(Path(path.removesuffix(" (deleted)")).exists() for path in ours)


TRAINING_JOB = JOB.with_name("training_job.py")


def test_replicas_that_part_in_the_last_step_fail_the_job():
    result = launch.run(2, TRAINING_JOB, "adds a term", timeout=90)
    assert re.search(r"drifted apart:\n.*0\.weight has checksum", the_message(result))


def test_a_mismatch_that_a_host_waits_behind_is_named_long_before_the_timeout():
    result = launch.run(
        2, TRAINING_JOB, "skips a layer", env=simulated_gpu.environment(), timeout=90
    )
    both_sides = rf"disagree on collective \d+:\n.*: batch norm '2'.*\n  {RANK_1}: global_mean"
    assert re.search(both_sides, the_message(result))
