"""One job at a time in a folder. This file is also the program of the other job.

To a second job, a stopped process looks like a dead host on NFS: its lock stays, and it is silent.
"""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import dpar
from dpar import InputError, JobError
from dpar.checkpoint import lock
from dpar.checkpoint.store import Store
from tests.support import launch

LOST = "no longer holds"


@pytest.fixture
def comm(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_S", 0.05)
    return dpar.create_communicator(device="cpu")


def main(folder):
    """Saves step 1, and then step 2 with a pause before it is published."""
    lock.BEAT_S = 0.05
    checkpointer = dpar.Checkpointer(folder, dpar.create_communicator(device="cpu"), keep=1)
    checkpointer.save(1, values={"run": "old"})
    checkpointer.wait()
    add = Store.add

    def add_later(*arguments):
        input("paused\n")
        add(*arguments)

    Store.add = add_later
    checkpointer.save(2, values={"run": "old"})
    checkpointer.wait()


@contextmanager
def python(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    variables = {**os.environ, "PYTHONPATH": str(launch.ROOT)}
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, text=True, env=variables, **pipes) as process:
        try:
            assert process.stdout.readline() == "paused\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def assert_it_stops(old):
    old.send_signal(signal.SIGCONT)
    assert LOST in old.communicate("\n", timeout=60)[1] and old.returncode == 1


def assert_holds(checkpointer, step, run):
    assert (checkpointer.restore(values=(values := {})), values) == (step, {"run": run})


def is_locked(folder):
    program = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), 2 | fcntl.LOCK_NB)"
    command = [sys.executable, "-c", program, folder / "lock"]
    return "BlockingIOError" in subprocess.run(command, capture_output=True, text=True).stderr


def without_locks(*arguments):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def for_this_host_alone(*arguments):
    """Always gets the lock, as on NFS with `nolock`."""


@pytest.mark.parametrize("lockf", [fcntl.lockf, without_locks, for_this_host_alone])
def test_a_live_holder_is_left_alone_and_a_stale_one_cannot_come_back(
    tmp_path, comm, monkeypatch, capsys, lockf
):
    monkeypatch.setattr(fcntl, "lockf", lockf)
    with python(__file__, tmp_path) as old:
        its_name = rf"another job \(process {old.pid} "
        with monkeypatch.context() as patch, pytest.raises(JobError, match=its_name) as refusal:
            patch.setattr(lock, "BEAT_S", 10)  # A busy machine must not pass for a dead one.
            dpar.Checkpointer(tmp_path, comm)
        assert isinstance(refusal.value, InputError)

        old.send_signal(signal.SIGSTOP)
        os.waitpid(old.pid, os.WUNTRACED)
        monkeypatch.setattr(lock, "STALE_S", 0.5)
        with dpar.Checkpointer(tmp_path, comm) as new:
            warning = capsys.readouterr().err
            assert ("no sign of life" in warning) == (lockf is not for_this_host_alone)
            assert_holds(new, 1, "old")
            new.save(7, values={"run": "new"})
            assert_it_stops(old)
            assert_holds(new, 7, "new")
            assert is_locked(tmp_path) == (lockf not in (without_locks, for_this_host_alone))
    assert sorted(os.listdir(tmp_path)) == ["000001-step-1", "000002-step-7", "lock"]


def test_a_dead_holders_folder_is_free_at_once_and_is_tidied(tmp_path, comm, monkeypatch):
    monkeypatch.setattr("dpar.checkpoint.checkpointer.time", None)
    with python(__file__, tmp_path):
        assert list(tmp_path.glob("*.running/*/state.json"))
    with dpar.Checkpointer(tmp_path, comm) as new:
        assert_holds(new, 1, "old")
    assert sorted(os.listdir(tmp_path)) == ["000001-step-1", "lock"]


def test_a_save_in_progress_does_not_land_in_a_new_run(tmp_path, comm):
    with python(__file__, tmp_path / "out") as old:
        shutil.rmtree(tmp_path / "out")
        with dpar.Checkpointer(tmp_path / "out", comm) as new:
            new.save(7, values={"run": "new"})
            new.wait()
            assert_it_stops(old)
            assert_holds(new, 7, "new")


def test_a_job_whose_folder_was_replaced_stops_before_it_writes(tmp_path, comm):
    with dpar.Checkpointer(tmp_path / "out", comm) as old:
        old.require_directory()
        shutil.rmtree(tmp_path / "out")
        with dpar.Checkpointer(tmp_path / "out", comm):
            for call in (lambda: old.save(1), old.restore, old.require_directory):
                with pytest.raises(JobError, match=LOST):
                    call()
            old.close()
            assert is_locked(tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["lock"]


def test_a_holder_with_no_heartbeat_is_never_taken_over(tmp_path, comm, monkeypatch):
    monkeypatch.setattr(lock, "STALE_S", 0)
    program = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), 2); input('paused\\n')"
    with (
        python("-c", program, tmp_path / "lock"),
        pytest.raises(JobError, match=r"another job .* If its host has died, delete .*lock"),
    ):
        dpar.Checkpointer(tmp_path, comm)
    dpar.Checkpointer(tmp_path, comm).close()


def test_trouble_while_taking_over_is_never_final(tmp_path, comm, monkeypatch):
    def removed_by_another_job(self, count):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))

    monkeypatch.setattr(lock.FolderLock, "_write_heartbeat", removed_by_another_job)
    with pytest.raises(JobError):
        dpar.Checkpointer(tmp_path, comm)
    with pytest.raises(InputError, match="cannot keep checkpoints") as final:
        dpar.Checkpointer(tmp_path / "lock" / "inside a file", comm)
    assert not isinstance(final.value, JobError)


def test_another_users_lock_file_is_no_obstacle(tmp_path, comm, monkeypatch):
    def refuse_the_lock_file(path, *arguments, real=os.open, **options):
        if path == tmp_path / "lock":
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse_the_lock_file)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, values={"run": "mine"})
        assert_holds(checkpointer, 1, "mine")


def test_a_disk_that_is_full_at_first_can_be_read_and_later_written(tmp_path, comm, monkeypatch):
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, values={"run": "first"})
    with monkeypatch.context() as patch:
        patch.setattr(lock.FolderLock, "_write_heartbeat", no_space)
        checkpointer = dpar.Checkpointer(tmp_path, comm)
        assert_holds(checkpointer, 1, "first")
        with pytest.raises(JobError, match="No space left"):
            checkpointer.save(2)
    with checkpointer:
        checkpointer.save(2, values={"run": "second"})
        assert_holds(checkpointer, 2, "second")


def test_damage_found_on_a_full_disk_does_not_cost_the_best_one(tmp_path, comm, monkeypatch):
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, metric=2)
        checkpointer.save(2, metric=1)
    (tmp_path / "000002-step-2" / "state.json").write_text("damaged")
    with monkeypatch.context() as patch:
        patch.setattr(lock.FolderLock, "_write_heartbeat", no_space)
        checkpointer = dpar.Checkpointer(tmp_path, comm, keep=1)
        assert checkpointer.restore() == 1
    with checkpointer:
        checkpointer.save(2, metric=3)
        assert checkpointer.restore(best=True) == 1
    assert (tmp_path / "000002-step-2.damaged").is_dir()


def test_a_second_checkpointer_in_one_process_is_harmless(tmp_path, comm, monkeypatch):
    may_land, add = threading.Event(), Store.add
    monkeypatch.setattr(Store, "add", lambda *arguments: may_land.wait(60) and add(*arguments))
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with dpar.Checkpointer(tmp_path / "out", comm) as first:
        first.save(1, values={"run": "first"})
        dpar.Checkpointer(tmp_path / "link", comm).close()
        assert is_locked(tmp_path / "out")
        with dpar.Checkpointer(tmp_path / "out", comm) as second:
            threading.Timer(0.1, may_land.set).start()
            assert_holds(second, 1, "first")
            second.close()
        first.save(2, values={"run": "first"})
        assert_holds(first, 2, "first")
        assert is_locked(tmp_path / "out")
    assert not is_locked(tmp_path / "out")


if __name__ == "__main__":
    main(sys.argv[1])
