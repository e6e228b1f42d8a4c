"""What the monitor sees of real jobs in which no rank advances. They run side by side."""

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
from tests.monitor.test_faults import the_message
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
# The ranks and the arguments of each job.
JOBS = {
    "suspended": (2, JOB, "is_suspended"),
    "mpich": (3, JOB, "blocks_after_pauses"),
    "no launcher": (None, JOB, "blocks_after_pauses"),
    "closed": (2, JOB, "is_quiet_once_closed"),
    "prompts": (None, JOB, "idles_at_prompts"),
    "download": (None, JOB, "waits_for_a_download"),
    "monitor": (None, JOB, "blocks_beside_a_monitor"),
    "all hold the GIL": (2, JOB, "holds_the_gil"),
    "alone with the GIL": (None, JOB, "holds_the_gil"),
    "cannot print": (None, JOB, "cannot_print"),
    # Without the trial, both ranks read as many samples, and so block in the same step.
    "train": (2, "-m", "dpar.train", "job.yaml", "checks.exactness=false"),
    "train's config": (None, "-m", "dpar.train", "fifo", "progress_timeout_s=3"),
}
HOST = r"on [\w.-]+"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standstill")
    os.mkfifo(folder / "fifo")
    (folder / "job.yaml").write_text(CONFIG)
    with ExitStack() as stack:
        started = {}
        for name, (ranks, *arguments) in JOBS.items():
            job = started[name] = stack.enter_context(launch.Job(ranks, *arguments, cwd=folder))
            if name == "suspended":
                suspended = suspend(job)
        time.sleep(6)  # Well past the limit.
        for process in suspended:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)
        yield started


def suspend(job):
    """Stop the ranks alone. The monitor runs on, as it does when a launcher suspends a job."""
    job.wait_for(lambda: job.output()[1].count("<pid") == 2)
    ranks = [each for each in job.processes() if f"<pid {each.pid}>" in job.output()[1]]
    assert len(ranks) == 2
    for process in ranks:
        process.send_signal(signal.SIGSTOP)
    return ranks


def finish(jobs, name):
    return jobs[name].finish(90)


@pytest.mark.parametrize("name", ["mpich", "no launcher"])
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


@pytest.mark.parametrize("name", ["suspended", "closed", "prompts", "download"])
def test_these_are_no_standstill(jobs, name):
    assert "dpar:" not in finish(jobs, name).succeeded().stderr


def test_a_thread_that_only_polls_hides_no_standstill(jobs):
    assert "in stuck_on_the_server" in the_message(finish(jobs, "monitor"))


@pytest.mark.parametrize("name", ["all hold the GIL", "alone with the GIL"])
def test_the_job_ends_even_if_no_rank_can_run_python(jobs, name):
    result = finish(jobs, name)
    assert result.code != 2
    pattern = rf"no progress for \d+ s.*No answer from rank 0 {HOST}.* GIL.* in holds_the_gil"
    assert re.match(pattern, the_message(result), re.DOTALL)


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
