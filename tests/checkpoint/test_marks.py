"""Safe points in one process: when they save, what is kept, and how they stop a job."""

import errno
import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import dpar
from dpar import InputError, JobError
from dpar.checkpoint import format, lock
from dpar.checkpoint.interval import SaveTimer
from dpar.util import stop_signals, supervision
from tests.support import launch

SIGNALS = signal.SIGTERM, signal.SIGUSR1


@pytest.fixture
def comm():
    before = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    yield dpar.create_communicator(device="cpu")
    stop_signals._received.clear()
    for number, handler in before.items():
        signal.signal(number, handler or signal.SIG_DFL)


@pytest.fixture(autouse=True)
def timer(monkeypatch):
    """A save is always due, unless a test says otherwise."""
    timer = SimpleNamespace(is_due=True)
    monkeypatch.setattr(SaveTimer, "is_due", lambda _: timer.is_due)
    return timer


def steps_in(folder):
    return [int(path.name.partition("step-")[2]) for path in sorted(folder.glob("0*"))]


def history_in(folder):
    return json.loads((folder / "history.json").read_text())


def mark(checkpointer, *steps, **objects):
    for step in steps:
        checkpointer.mark(step, **objects)
        checkpointer.wait()


def test_a_mark_with_no_save_due_makes_one_check_and_leaves_the_objects_alone(
    tmp_path, comm, timer
):
    timer.is_due, model = False, mock.Mock()
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.mark(1, model=model)
        with mock.patch.object(comm._group, "begin", wraps=comm._group.begin) as check:
            checkpointer.mark(2, {"steady": model}, model=model)
            assert not checkpointer.stop_requested()
        assert check.call_count == 1
    assert not model.mock_calls and not steps_in(tmp_path)


def test_no_save_is_due_while_one_is_being_written(tmp_path, comm, monkeypatch):
    may_write, write = threading.Event(), format.write_part
    monkeypatch.setattr(format, "write_part", lambda *a: may_write.wait(60) and write(*a))
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.mark(1, {"steady": {"a": 1}}, values={})
        checkpointer.mark(2, values={})
        may_write.set()
        assert checkpointer.restore(steady=(steady := {})) == 1 and steady == {"a": 1}
        assert not checkpointer.stop_requested() and not checkpointer.stop_requested()
        assert checkpointer.is_save_due
        checkpointer.mark(3, values={})
        assert not checkpointer.is_save_due
    assert steps_in(tmp_path) == [1, 3]


def test_a_mark_raises_the_failure_of_the_last_save(tmp_path, comm, monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(format, "write_part", mock.Mock(side_effect=full))
    with (
        dpar.Checkpointer(tmp_path, comm) as checkpointer,
        pytest.raises(JobError, match=r"step 1 .*No space left"),
    ):
        for step in range(1, 6000):
            checkpointer.mark(step, values={})
            time.sleep(0.01)


def test_the_first_mark_refuses_the_folder_of_another_run(tmp_path, comm, timer):
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1)
    timer.is_due = False
    with (
        dpar.Checkpointer(tmp_path, comm) as checkpointer,
        pytest.raises(InputError, match="earlier run"),
    ):
        checkpointer.mark(1)


def test_automatic_saves_push_out_only_each_other(tmp_path, comm):
    with dpar.Checkpointer(tmp_path, comm, keep=2) as checkpointer:
        for step, metric in enumerate([5, 9, 9, 9]):
            checkpointer.save(step, metric=metric)
        checkpointer.wait()
        mark(checkpointer, 4, metric=1)
        mark(checkpointer, 5, 6, 7, 8)
        assert steps_in(tmp_path) == [0, 2, 3, 4, 7, 8]
        assert checkpointer.restore() == 8 and checkpointer.restore(best=True) == 4
        checkpointer.save(9, metric=0)
    assert steps_in(tmp_path) == [3, 9]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("restores", [True, False])
@pytest.mark.parametrize("finite", ["save", "mark"])
def test_a_state_that_is_not_finite_displaces_nothing(
    tmp_path, comm, capfd, value, restores, finite
):
    model = nn.Linear(2, 2)
    with dpar.Checkpointer(tmp_path, comm, keep=1) as checkpointer:
        if restores:
            checkpointer.restore(model=model)
        getattr(checkpointer, finite)(1, metric=2, model=model)
        checkpointer.wait()
        model.bias.data[0] = value
        mark(checkpointer, 2, 3, model=model)
        assert steps_in(tmp_path) == [1]
        for step in (4, 5):
            checkpointer.save(step, metric=1, model=model)
    assert steps_in(tmp_path) == [1, 5]
    assert capfd.readouterr().err.count("not finite in model/bias") == 1
    with dpar.Checkpointer(tmp_path, comm, keep=1) as checkpointer:
        assert checkpointer.restore(best=True) == 1
        assert checkpointer.restore(model=nn.Linear(2, 2)) == 1
        assert "step-5 is not finite. Using 000001-step-1" in capfd.readouterr().err
        checkpointer.save(2, metric=0)
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize("as_dict", [False, True])
def test_nor_does_it_become_the_first_checkpoint(tmp_path, comm, capfd, as_dict):
    model = nn.Linear(2, 2)
    model.bias.data[0] = torch.nan
    optimizer = dpar.create_multi_node_optimizer(torch.optim.SGD(model.parameters()), comm)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        mark(checkpointer, 1, 2, model=model.state_dict() if as_dict else model, sgd=optimizer)
    assert not steps_in(tmp_path) and capfd.readouterr().err.count("not finite") == 1


@pytest.mark.parametrize("restores", [True, False])
def test_what_is_not_finite_by_design_is_saved(tmp_path, comm, capfd, restores):
    model = nn.Linear(2, 2)
    model.bias.data[0] = -torch.inf
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    model.register_buffer("least_seen", torch.tensor(torch.inf))
    model.register_buffer("huge", torch.full((2,), 1e300, dtype=torch.float64))
    records = {"best": float("inf"), "losses": []}
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        if restores:
            model.register_buffer("unfilled", torch.full((2,), torch.nan))
            records["curve"] = np.full(5, np.nan)
            checkpointer.restore(model=model, records=records)
        mark(checkpointer, 1, model=model, records=records)
        records["losses"] += [torch.tensor(torch.nan), np.float64("nan"), float("nan")]
        records["best of each"] = torch.full((2,), torch.inf)
        mark(checkpointer, 2, model=model, records=records)
    assert steps_in(tmp_path) == [1, 2] and not capfd.readouterr().err


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "place", ["parameter", "complex", "wrapped", "state", "buffer", "param_groups", "log"]
)
def test_only_what_training_updates_is_judged(tmp_path, comm, place, value):
    model, wrapped, log = nn.Linear(2, 2), nn.Linear(2, 2), {"norms": torch.zeros(2)}
    model.register_buffer("mask", torch.zeros(2))
    model.phase = nn.Parameter(torch.zeros(2, dtype=torch.complex64))
    wrapped.weight.data[0] = -torch.inf  # By design.
    optimizer = torch.optim.SGD([{"params": wrapped.parameters(), "limit": torch.zeros(2)}])
    dpar.create_multi_node_optimizer(optimizer, comm)
    optimizer.state[wrapped.bias]["momentum_buffer"] = torch.zeros(2)
    trainer = SimpleNamespace(state_dict=lambda: {"net": wrapped.state_dict()})
    objects = {"model": model, "trainer": trainer, "optimizer": optimizer, "log": log}
    tensors = {
        "parameter": model.bias.data,
        "complex": model.phase.data,
        "wrapped": wrapped.bias.data,
        "state": optimizer.state[wrapped.bias]["momentum_buffer"],
        "buffer": model.mask,
        "param_groups": optimizer.param_groups[0]["limit"],
        "log": log["norms"],
    }
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.restore(**objects)
        mark(checkpointer, 1, metric=1, **objects)
        tensors[place][0] = value
        checkpointer.restore(best=True, model={})  # This changes neither kinds nor what is allowed.
        mark(checkpointer, 2, **objects)
    is_kept = place in ("param_groups", "log") or (place, value) == ("buffer", torch.inf)
    assert steps_in(tmp_path) == ([1, 2] if is_kept else [1])


@pytest.mark.parametrize("number", SIGNALS)
def test_a_loop_that_only_marks_is_saved_and_ended_by_a_signal(tmp_path, comm, timer, number):
    timer.is_due = False
    with pytest.raises(SystemExit, match="75"), dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.mark(1)
        assert callable(signal.getsignal(number))
        signal.raise_signal(number)
        checkpointer.mark(2)
    assert steps_in(tmp_path) == [2]
    assert history_in(tmp_path).items() >= {"failures": 0, "is_running": False}.items()


def test_a_loop_that_asks_hears_of_a_stop_only_once_a_mark_has_saved(tmp_path, comm, timer):
    timer.is_due = False
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        assert not checkpointer.stop_requested()
        checkpointer.mark(1)
        signal.raise_signal(signal.SIGTERM)
        assert not checkpointer.stop_requested()
        checkpointer.mark(2)
        assert checkpointer.stop_requested()
    assert steps_in(tmp_path) == [2]


def test_a_mark_takes_no_signal_from_the_program_or_on_another_thread(tmp_path, comm):
    signal.signal(signal.SIGTERM, own := mock.Mock())
    with dpar.Checkpointer(tmp_path / "thread", comm) as checkpointer, ThreadPoolExecutor() as pool:
        pool.submit(checkpointer.mark, 1).result()
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    with dpar.Checkpointer(tmp_path / "main", comm) as checkpointer:
        checkpointer.mark(1)
    assert signal.getsignal(signal.SIGTERM) is own and callable(signal.getsignal(signal.SIGUSR1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("asks", [False, True])
def test_a_forked_child_outlives_sigusr1_and_can_be_terminated(tmp_path, comm, timer, asks):
    timer.is_due, fork = False, multiprocessing.get_context("fork")
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.mark(1)
        if asks:
            checkpointer.stop_requested()
    signalled = fork.Process(target=signal.raise_signal, args=[signal.SIGUSR1])
    terminated = fork.Process(target=time.sleep, args=[30])
    signalled.start()
    terminated.start()
    terminated.terminate()
    signalled.join()
    terminated.join()
    assert (signalled.exitcode, terminated.exitcode) == (0, -signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    assert stop_signals.received() == signal.SIGTERM


def test_a_launcher_with_more_hosts_ends_the_job_at_the_next_mark(tmp_path, comm, timer):
    timer.is_due, launcher = False, mock.Mock(run="run", attempt=0, wants_pause=False)
    with (
        mock.patch.object(supervision, "current", launcher),
        dpar.Checkpointer(tmp_path, comm) as checkpointer,
    ):
        checkpointer.mark(1)
        launcher.wants_pause = True
        with pytest.raises(SystemExit, match="75"):
            checkpointer.mark(2)
        assert steps_in(tmp_path) == [2] and launcher.report_pause.call_count == 1


def test_the_history_follows_the_attempts(tmp_path, comm, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_S", 0.01)
    with suppress(ZeroDivisionError), dpar.Checkpointer(tmp_path, comm) as checkpointer:
        mark(checkpointer, 1)
        first = history_in(tmp_path)["running_s"]
        for _ in range(6000):  # The heartbeat writes it, with no call from the program.
            time.sleep(0.01 * (history_in(tmp_path)["running_s"] == first))
        assert history_in(tmp_path)["running_s"] > first
        with dpar.Checkpointer(tmp_path, comm) as second:
            second.stop_requested()
        raise ZeroDivisionError
    assert history_in(tmp_path)["failures"] == 1 and history_in(tmp_path)["save_cost_s"] > 0


def test_the_cost_of_a_save_on_the_cpu_includes_the_writers_time(tmp_path, comm, monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: 5000.0)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.mark(1)
    assert history_in(tmp_path)["save_cost_s"] > 5000


@pytest.mark.integration
@pytest.mark.parametrize(("ending", "failures"), [("pass", 0), ("1 / 0", 1)])
def test_a_program_that_never_closes_is_judged_at_exit(tmp_path, ending, failures):
    script = f"import dpar; dpar.Checkpointer('.', dpar.create_communicator()).mark(1); {ending}"
    launch.run(None, "-c", script, cwd=tmp_path)
    history = history_in(tmp_path)
    assert history["failures"] + history["is_running"] == failures


@pytest.mark.parametrize("damaged", ["rank-0-0000.safetensors", "XXH128SUMS"])
def test_damage_to_an_automatic_checkpoint_is_found(tmp_path, comm, damaged):
    model = nn.Linear(2, 2)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        mark(checkpointer, 1, 2, model=model)
        newest = tmp_path / "000002-step-2"
        assert format.read_manifest(newest)["format_version"] == 3
        assert checkpointer.restore(model=model) == 2
        data = bytearray((newest / damaged).read_bytes())
        data[-2] ^= 1
        (newest / damaged).write_bytes(data)
        assert checkpointer.restore(model=model) == 1
