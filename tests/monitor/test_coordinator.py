"""The coordinator's decisions, on a fake clock and made-up reports."""

import json
import math
import re

import pytest

from dpar.monitor.coordinator import Coordinator
from dpar.monitor.status import Activity, Exit, PendingWait, Status

TICK_S = 0.25


class Job:
    """Ranks that answer each poll with their `statuses`, unless they are `silent`."""

    def __init__(self, size=3, hold_s=0, **fields):
        self.now, self.said, self.orders = 0.0, [], []
        self.coordinator = Coordinator(self.obey, self.said.append, lambda: self.now, hold_s)
        usual = {"size": size, "step": 7, "timeout_s": 600, "where": "here", "stack": "usual"}
        usual |= {"calls": {"world": [(4, "barrier")]}, "recent": [(4, "barrier")], **fields}
        self.statuses = [Status(f"rank {rank}", rank, **usual) for rank in range(size)]
        self.activities = [Activity.BLOCKED] * size
        self.silent, self.waits = set(), {}
        self.obey("poll")

    def hear(self, *message):
        self.coordinator.hear(json.loads(json.dumps(message)))

    def obey(self, *order):
        self.orders.append(order)
        if order != ("poll",):
            return
        self.hear("activity", {str(rank): each for rank, each in enumerate(self.activities)})
        for rank, status in enumerate(self.statuses):
            if rank in self.waits:
                wait, since = self.waits[rank]
                status = status._replace(waits=[wait._replace(waited_s=self.now - since)])
            if rank not in self.silent:
                self.hear("status", str(rank), status)

    def change(self, *ranks, **fields):
        for rank in ranks:
            self.statuses[rank] = self.statuses[rank]._replace(**fields)

    def wait_in(self, *ranks, label="allreduce", timeout_s=600, **fields):
        wait = PendingWait("world", 5, label, None, 0, timeout_s)._replace(**fields)
        self.waits |= dict.fromkeys(ranks, (wait, self.now))
        if wait.sequence:
            self.change(*ranks, calls={wait.communicator: [(wait.sequence, label)]})

    def run(self, seconds):
        """The verdict, if one comes in that time."""
        end = self.now + seconds
        while self.now < end and not self.coordinator.verdict:
            self.now += TICK_S
            self.coordinator.tick()
        return self.coordinator.verdict


def test_a_late_rank_is_warned_of_once_and_then_shown():
    job = Job()
    job.change(1, stack="in read_data")
    job.wait_in(0, 2)
    assert not job.run(59) and not job.said
    assert not job.run(540)
    [warning] = job.said
    assert re.match(r"warning: waited 60 s in collective 5, allreduce, in step 7\. ", warning)
    assert "Stalled before reaching it: rank 1." in warning
    verdict = job.run(2)
    assert verdict.text.startswith("timed out after 600 s") and job.said == [warning, verdict.text]
    assert verdict.text.count("Python stack") == 1 and "rank 1:\n  in read_data" in verdict.text
    assert job.orders[-1] == ("end", 1, None)


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (lambda job: job.silent.add(1), "No answer from rank 1:"),
        (lambda job: job.wait_in(1, timeout_s=10), "the transfer does not finish"),
        (
            lambda job: job.wait_in(1, label="gather", communicator="other"),
            "rank 1 is itself waiting in gather",
        ),
    ],
)
def test_a_timeout_says_what_holds_the_collective_up(others, cause):
    job = Job()
    job.wait_in(0, 2, timeout_s=10)
    others(job)
    assert cause in job.run(11).text


def test_a_timeout_names_only_the_communicators_ranks():
    job = Job(4)
    job.wait_in(3, timeout_s=10, ranks=[3, 1])
    assert "Stalled before reaching it: rank 1." in job.run(11).text


def test_no_timeout_runs_while_a_rank_is_in_a_debugger():
    job = Job(progress_timeout_s=5)
    job.wait_in(0, 2, timeout_s=10)
    job.change(1, is_in_a_debugger=True)
    assert not job.run(100) and not job.said
    job.change(1, is_in_a_debugger=False)
    assert not job.run(9) and job.run(2)


@pytest.mark.parametrize("frozen", ["ranks", "everything"])
def test_nor_while_the_job_is_suspended(frozen):
    job = Job(progress_timeout_s=12)
    job.wait_in(0, 2, timeout_s=10)
    assert not job.run(2)
    if frozen == "ranks":
        job.silent, job.activities = {0, 1, 2}, [Activity.SUSPENDED] * 3
        assert not job.run(100)
        job.silent = set()
    else:
        job.now += 100
    assert not job.run(9) and job.run(2).text.startswith("timed out")


def test_a_rank_that_has_left_ends_only_a_wait_that_needs_it():
    job = Job()
    job.change(1, exit_code=0, calls={"world": [(5, "allreduce")]})
    job.wait_in(0)  # It has done its part in this one.
    job.wait_in(2, communicator="closed or never joined", sequence=9)
    assert not job.run(10)
    job.wait_in(0, sequence=6)
    assert re.match(
        "rank 1 exited here, while rank 0 waits for it in collective 6", job.run(1).text
    )


def test_the_last_checks_after_all_have_left_are_no_fault():
    job = Job()
    job.change(0, 1, 2, exit_code=3)
    job.wait_in(0)
    assert not job.run(30) and not job.said


def test_a_receive_fails_once_all_its_senders_have_left_and_had_time_to_deliver():
    job = Job()
    job.wait_in(0, label="recv", sequence=None, ranks=[1, 2])
    job.change(1, exit_code=0)
    assert not job.run(10)
    job.change(2, exit_code=0)
    assert not job.run(3) and job.run(1).text.startswith("rank 2 exited")


@pytest.mark.parametrize(("code", "ends"), [(3, True), (0, False), (75, False)])
def test_a_rank_may_go_on_alone_unless_another_has_failed(code, ends):
    job = Job(timeout_s=20)
    job.change(1, 2, exit_code=code)
    assert not job.run(5)
    verdict = job.run(100)
    [text] = job.said
    assert (verdict and verdict.code) == (3 if ends else None)
    assert ("exited with code 3" if ends else "exited 20 s ago") in text


def test_a_mismatch_behind_unchecked_calls_is_named_early():
    job = Job(2)
    job.wait_in(0, sequence=6, follows_unchecked_calls=True)
    job.change(0, calls={"world": [(5, "batch norm"), (6, "allreduce")]})
    job.change(1, calls={"world": [(5, "global_mean")]})
    assert "collective 5:\n  rank 0: batch norm\n  rank 1: global_mean" in job.run(5).text


def test_a_start_that_never_ends_times_out():
    job = Job(1, start_timeout_s=30, timeout_s=math.inf)
    job.silent = {0}  # MPI_Init holds the GIL.
    assert not job.run(30) and "before create_communicator()" in job.run(1).text


@pytest.mark.parametrize(
    ("activities", "seconds"),
    [
        ("blocked blocked", 100),
        ("blocked suspended", 100),
        ("blocked working", 1000),
        ("blocked advancing", None),
        ("suspended suspended", None),
        ("blocked", 100),
        ("working", None),
    ],
)
def test_how_long_a_job_may_stand_still(activities, seconds):
    job = Job(len(activities.split()), progress_timeout_s=100)
    job.activities = activities.split()
    assert not job.run(0.97 * (seconds or 2000))
    verdict = job.run(0.06 * (seconds or 2000))
    assert len(job.said) == (2 if seconds else 0)
    assert not seconds or "progress timeout of 100 s" in verdict.text


def test_a_wait_is_no_standstill_and_nor_is_a_rank_with_no_open_communicator():
    closed = {"timeout_s": math.inf, "progress_timeout_s": math.inf}
    for change in (lambda job: job.wait_in(0), lambda job: job.change(0, **closed)):
        job = Job(progress_timeout_s=5)
        change(job)
        assert not job.run(50) and not job.said


def test_without_a_limit_each_standstill_gets_one_warning():
    job = Job(timeout_s=10)
    for _ in range(2):
        assert not job.run(100)
        job.hear("activity", {"1": Activity.ADVANCING})
    assert [text.endswith("since it has no progress timeout.") for text in job.said] == [True] * 2


def test_the_limit_holds_for_the_last_rank_too():
    job = Job(progress_timeout_s=10)
    job.change(0, 2, exit_code=0)
    job.activities[0] = Activity.WORKING  # It polls for the others to leave.
    assert job.run(11).text == job.said[0]


def test_a_rank_that_cannot_answer_is_asked_for_its_stacks():
    job = Job(progress_timeout_s=10, timeout_s=math.inf)
    job.silent = {1}
    assert "No answer from rank 1" in job.run(11).text and job.orders[-1] == ("end", 1, "1")


def test_the_work_and_the_report_stay_small_at_1000_ranks():
    job = Job(1000, progress_timeout_s=20)
    job.change(900, stack="rare")
    text = job.run(30).text
    assert "rank 7 and 991 more, here:\n  usual\nPython stack of rank 900, here:\n  rare" in text
    assert job.orders.count(("poll",)) <= 6
    job = Job(1000, progress_timeout_s=1)
    for rank in range(1000):
        job.change(rank, stack=str(rank))
    assert len(job.run(30).text.splitlines()) < 40


def test_only_the_first_fault_is_reported():
    job = Job()
    job.hear("failed", "2", 2, "InputError", 7)
    job.hear("failed", "0", 1, "KeyError", 7)
    job.hear("exit", "1", Exit("a", False, -9, 7, "barrier"))
    job.hear("lost", "the host b")
    assert not job.said and job.orders[1:] == [("end", 2, "2")]


@pytest.mark.parametrize(("code", "named"), [(-9, "rank 2"), (-11, "rank 2"), (7, "rank 0")])
def test_a_death_by_signal_is_named_before_the_failures_of_mpi_that_it_causes(code, named):
    job = Job(hold_s=0.5)
    job.hear("exit", "0", Exit("a", False, 14, 7, "barrier"))
    job.hear("failed", "1", 1, "MPI.Exception", 7)
    assert not job.run(TICK_S)
    job.hear("exit", "2", Exit("b", False, code, 7, "barrier"))
    assert job.run(1).text.startswith(named) and len(job.said) == 1


def death(rank=1, code=-9, collective="barrier", **fields):
    job = Job()
    job.hear("exit", str(rank), Exit("a", False, code, 10, collective, **fields))
    return job.coordinator.verdict


@pytest.mark.parametrize(
    ("code", "exit_code", "text"),
    [
        (-9, 137, "by signal 9"),
        (0, 1, "os._exit"),
        (7, 7, "code 7"),
        (None, 1, "launcher's report"),
    ],
)
def test_a_death_is_named_with_its_step(code, exit_code, text):
    verdict = death(code=code)
    assert verdict.code == exit_code and text in verdict.text
    assert re.match("rank 1 was killed in step 10.*last collective was barrier", verdict.text)


def test_deaths_have_one_cause_only_if_they_are_alike_in_everything():
    assert death(free_shm_mib=1, code=-11).cause == death(free_shm_mib=2, code=-11).cause
    assert (
        len({each.cause for each in (death(), death(0), death(code=-11), death(1, -9, "a"))}) == 4
    )


@pytest.mark.parametrize(("free_mib", "is_named"), [(0, True), (31, True), (32, False)])
def test_a_crash_beside_a_small_dev_shm_names_it(free_mib, is_named):
    assert ("/dev/shm" in death(code=-11, free_shm_mib=free_mib, neighbours=2).text) == is_named
