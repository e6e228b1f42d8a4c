"""Jobs in which no rank advances. They mostly sleep, so they run side by side."""

import math
import os
import re
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import dpar
from dpar.train import progress_timeout
from dpar.train.config import load_config
from tests.faults.test_faults import the_message
from tests.support import launch

JOB = Path(__file__).with_name("standing_job.py")
CONFIG = f"""
model: {{name: "torch.nn:Linear", in_features: 2, out_features: 2}}
data: {{name: "{JOB}:data"}}
batch_size: 100
epochs: 1
optimizer: SGD
device: cpu
progress_timeout_s: 3
report: {{tensorboard: false, curves: false}}
"""
# The ranks, the MPI and the arguments of each job.
JOBS = {
    "suspended": (2, "default", JOB, "is_suspended"),
    "mpich": (3, "default", JOB, "blocks_after_pauses"),
    "openmpi": (3, "openmpi", JOB, "blocks_after_pauses"),
    "one rank": (1, "default", JOB, "blocks_after_pauses"),
    "no launcher": (None, "default", JOB, "blocks_after_pauses"),
    "warns": (2, "default", JOB, "only_warns"),
    "waits": (2, "default", JOB, "waits_for_a_rank"),
    "last": (2, "default", JOB, "blocks_after_the_others_left"),
    "closed": (2, "default", JOB, "is_quiet_once_closed"),
    "prompts": (None, "default", JOB, "idles_at_prompts"),
    "download": (None, "default", JOB, "waits_for_a_download"),
    "monitor": (None, "default", JOB, "blocks_beside_a_monitor"),
    "polls": (2, "default", JOB, "polls_for_ever"),
    "all hold the GIL": (2, "default", JOB, "holds_the_gil", 2),
    "alone with the GIL": (None, "default", JOB, "holds_the_gil", 1),
    "rank 0 holds the GIL": (2, "default", JOB, "holds_the_gil", 1),
    "cannot print": (None, "default", JOB, "cannot_print"),
    # Without the trial, both ranks read as many samples, and so block in the same step.
    "train": (2, "default", "-m", "dpar.train", "job.yaml", "checks.exactness=false"),
    "train's config": (None, "default", "-m", "dpar.train", "fifo", "progress_timeout_s=3"),
}
HOST = r"on [\w.-]+"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standstill")
    os.mkfifo(folder / "fifo")
    (folder / "job.yaml").write_text(CONFIG)
    has_open_mpi = launch.OPEN_MPI.exists()
    with ExitStack() as stack:
        started = {}
        for name, (ranks, mpi, *arguments) in JOBS.items():
            if mpi == "default" or has_open_mpi:
                job = launch.Job(ranks, *arguments, mpi=mpi, cwd=folder)
                started[name] = stack.enter_context(job)
            if name == "suspended":
                suspended = suspend(job)
        time.sleep(11)  # Past the limit, and past that of the sentinel.
        for process in suspended:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)
        yield started


def suspend(job):
    """Stop the ranks alone. The sentinel runs on, as it does when a launcher suspends a job."""
    job.wait_for(lambda: job.output()[1].count("<pid") == 2)
    ranks = [each for each in job.processes() if f"<pid {each.pid}>" in job.output()[1]]
    assert len(ranks) == 2
    for process in ranks:
        process.send_signal(signal.SIGSTOP)
    return ranks


def finish(jobs, name):
    if name not in jobs:
        pytest.skip("Open MPI is not installed; `make dev` installs it")
    return jobs[name].finish(90)


@pytest.mark.parametrize("name", ["mpich", "openmpi", "one rank", "no launcher"])
def test_a_standstill_is_warned_of_once_and_then_ends_the_job(jobs, name):
    result = finish(jobs, name)
    assert result.code == 1
    harmless_pauses, _, rest = result.stderr.partition("<blocking>")
    assert "dpar:" not in harmless_pauses
    assert rest.count("dpar: warning: no progress") == 1
    message = the_message(result)
    assert re.match(r"no progress for \d+ s, and no rank is waiting for another", message)
    assert "progress timeout of 2 s" in message
    stacks = message.split("Python stack of ")[1:]
    assert re.search(r"in step 7, after collective \d+, barrier:\n  MainThread:", stacks[0])
    assert all("in stuck_on_the_server" in stack for stack in stacks)
    if JOBS[name][0] == 3:
        assert len(stacks) == 2
        assert re.match(rf"rank 0 {HOST}, rank 2 {HOST}, in step", stacks[0])
        assert re.match(rf"rank 1 {HOST}, in .*\n  writer:\n.*in writes", stacks[1], re.DOTALL)


def test_without_a_limit_each_standstill_gets_one_warning(jobs):
    printed = finish(jobs, "warns").succeeded().stderr
    assert printed.count("dpar:") == printed.count("dpar: warning: no progress for") == 2
    assert "The job goes on" in printed


@pytest.mark.parametrize("name", ["suspended", "waits", "closed", "prompts", "download"])
def test_these_are_no_standstill(jobs, name):
    assert "dpar:" not in finish(jobs, name).succeeded().stderr


def test_the_limit_holds_for_the_last_rank_too(jobs):
    result = finish(jobs, "last")
    assert "warning: no progress" not in result.stderr
    pattern = rf"Python stack of rank 1 {HOST}.*in stuck_on_the_server"
    assert re.search(pattern, the_message(result), re.DOTALL)
    # At a tenth of the speed, as for a rank that works, the count would take 20 s.
    assert int(re.match(r"no progress for (\d+) s", the_message(result))[1]) < 15


def test_a_thread_that_only_polls_hides_no_standstill(jobs):
    assert "in stuck_on_the_server" in the_message(finish(jobs, "monitor"))


def test_ranks_that_run_without_advancing_get_longer(jobs):
    message = the_message(finish(jobs, "polls"))
    assert int(re.match(r"no progress for (\d+) s", message)[1]) >= 5
    assert "progress timeout of 1 s" in message


@pytest.mark.parametrize("name", ["all hold the GIL", "alone with the GIL"])
def test_the_job_ends_even_if_no_rank_can_run_python(jobs, name):
    result = finish(jobs, name)
    assert result.code != 2
    pattern = rf"no progress for \d+ s: rank 0 {HOST} is blocked .* GIL.* in holds_the_gil"
    assert re.match(pattern, the_message(result), re.DOTALL)


def test_the_last_rank_speaks_if_the_first_cannot(jobs):
    result = finish(jobs, "rank 0 holds the GIL")
    assert result.code == 1
    pattern = rf"No answer from rank 0 .*Python stack of rank 1 {HOST}.*in stuck_on_the_server"
    assert re.search(pattern, the_message(result), re.DOTALL)


def test_the_job_ends_even_if_its_log_is_blocked(jobs):
    assert finish(jobs, "cannot print").code == 1


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("train", rf"rank 0 {HOST}, rank 1 {HOST}, in step [1-9].*in stuck_on_the_server"),
        ("train's config", "in read_document"),
    ],
)
def test_the_train_command_ends_at_its_limit(jobs, name, pattern):
    result = finish(jobs, name)
    assert result.code == 1
    assert re.search(f"{pattern}.*progress timeout of 3 s", the_message(result), re.DOTALL)


def test_waiting_for_a_busy_child_process_is_no_standstill():
    assert "dpar:" not in launch.run(None, JOB, "waits_for_a_child").succeeded().stderr


@pytest.mark.parametrize(
    ("overrides", "limit_s"),
    [
        (["epochs=3"], 1800),
        (["progress_timeout_s=5", "progress_timeout_s=1e4"], 10_000),
        (["progress_timeout_s=null"], math.inf),
        (["progress_timeout_s=soon"], 1800),
        (["progress_timeout_s=0"], 1800),
    ],
)
def test_an_override_holds_before_the_config_is_read(overrides, limit_s):
    assert progress_timeout.before_config(overrides) == limit_s


@pytest.mark.parametrize(
    ("overrides", "limit_s"),
    [([], 1800), (["timeout_s=7200"], 7200), (["timeout_s=7200", "progress_timeout_s=9"], 9)],
)
def test_the_default_limit_gives_way_to_a_longer_timeout(tmp_path, overrides, limit_s):
    (tmp_path / "job.yaml").write_text(CONFIG.replace("progress_timeout_s: 3", ""))
    config = load_config(tmp_path / "job.yaml", overrides)
    assert config.progress_timeout_s == config.resolved()["progress_timeout_s"] == limit_s


@pytest.mark.parametrize("limit", [0, -1, math.nan])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="progress_timeout must be a positive number"):
        dpar.create_communicator(device="cpu", progress_timeout=limit)


def test_the_report_stays_short_at_1000_ranks():
    def warning(stack_of):
        answers = {
            f"rank {rank}": report.Stillness(9, 9, False, "here", stack_of(rank))
            for rank in range(1000)
        }
        return report.standstill_warning(answers, math.inf)

    alike = warning(lambda rank: "rare" if rank == 900 else "usual")
    assert "rank 7 and 991 more, here:\n  usual\nPython stack of rank 900, here:\n  rare" in alike
    assert len(warning(str).splitlines()) < 40
