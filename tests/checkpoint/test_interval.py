"""The interval between automatic saves, and the history that it follows from, on a fake clock."""

import json

import pytest

from dpar.checkpoint.history import FILE, History
from dpar.checkpoint.interval import SaveTimer, interval_s


class Run:
    """The attempts at one run."""

    def __init__(self, folder):
        self.now, self.workspace, self.file = 1000.0, folder / "workspace", folder / FILE
        self.workspace.mkdir()

    def attempt(self):
        history = History(self.workspace, lambda: self.now)
        history.begin()
        return history

    def seconds_until_due(self, history):
        timer, began = SaveTimer(history), self.now
        timer.reset()
        while not timer.is_due():
            self.now += 0.125
        return self.now - began


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize(("cost_s", "between_failures_s"), [(0.1, 10800), (2, 86400), (0.05, 200)])
def test_no_other_interval_loses_less(cost_s, between_failures_s):
    def lost(every_s):
        return cost_s / every_s + every_s / 2 / between_failures_s

    best = interval_s(cost_s, between_failures_s)
    assert lost(best) < min(lost(0.99 * best), lost(1.01 * best))


def test_saves_take_at_most_three_percent_however_often_the_job_fails():
    assert interval_s(6, 60) == pytest.approx(200)


def test_a_new_run_assumes_a_cost_until_it_has_measured_one(run):
    history = run.attempt()
    assert run.seconds_until_due(history) == 46.5
    history.note_save(1.5)
    assert run.seconds_until_due(history) == 180


@pytest.mark.parametrize("costs", [[1, 3], [1, 1, 1, 10], [10, 10, 10, 1]])
def test_saves_take_three_percent_however_their_cost_varies(run, costs):
    history, total_s = run.attempt(), 0
    for each in costs * 1000:
        history.note_save(each)
        total_s += interval_s(history.save_cost_s, 1)
    assert 1000 * sum(costs) / total_s == pytest.approx(0.03, rel=1e-3)


def saves_in_killed_attempts(run, lengths_s, cost_s):
    """For each attempt, the seconds into it at which it saved."""
    saves = []
    for length_s in lengths_s:
        history = run.attempt()
        timer = SaveTimer(history)
        saves.append([])
        while history.attempt_s < length_s:
            if timer.is_due():
                timer.reset()
                history.note_save(cost_s)
                saves[-1].append(history.attempt_s)
            run.now += 0.125
        history.write()
    return saves


@pytest.mark.parametrize("first_s", [6, 3600])
def test_attempts_shorter_than_the_interval_still_save_their_work(run, first_s):
    saves = saves_in_killed_attempts(run, [first_s] + [6] * 100, cost_s=0.3)[1:]
    times = [at for attempt in saves for at in attempt]
    assert len(times) >= 30 and min(times) >= 3
    assert 0.3 * (len(times) - 1) <= 0.03 * 600


def test_a_long_attempt_waits_a_whole_interval_after_its_restore(run):
    saves = saves_in_killed_attempts(run, [59] * 6, cost_s=0.3)
    assert [attempt[0] for attempt in saves[1:]] == [10] * 5


def test_attempts_that_are_killed_or_raise_count_as_failures(run):
    for ending in ("killed", "stopped", "raised"):
        history = run.attempt()
        history.note_save(0.125)
        run.now += 100
        history.note_error({"stopped": SystemExit(75), "raised": ValueError()}.get(ending))
        history.write(is_ending=ending != "killed")
        run.now += 5000  # In the scheduler's queue.
    history = run.attempt()
    assert (history.running_s, history.failures, history.save_cost_s) == (300, 2, 0.125)
    assert run.seconds_until_due(history) == 6.25  # sqrt(2 x 0.125 x 306.25 / 2) is 6.19.
    run.now += 30000
    assert run.seconds_until_due(history) > 60


def test_a_job_that_only_reads_leaves_the_history_alone(run):
    run.attempt()
    before = run.file.read_text()
    History(run.workspace).write(is_ending=True)
    assert run.file.read_text() == before


TIMES = "running_s", "save_cost_s", "saved_at_s", "attempt_s"
GOOD = dict.fromkeys(TIMES, 5.0) | {"failures": 2, "is_running": True}
BAD = dict(zip(GOOD, [float("nan"), "1", -1.0, float("inf"), -1, None], strict=True))


@pytest.mark.parametrize(
    "data", [b"", b"\xff", b"[]", *(json.dumps(GOOD | {key: BAD[key]}).encode() for key in BAD)]
)
def test_a_damaged_file_is_no_history(run, data):
    run.file.write_bytes(data)
    history = run.attempt()
    assert (history.running_s, history.failures, history.save_cost_s) == (0, 0, None)
    assert run.attempt().failures == 1
