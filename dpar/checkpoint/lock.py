"""Gives a folder to one job at a time, even if the file system keeps a dead host's lock.

Three things work together:

- A POSIX lock, which the kernel drops when its holder dies. Forked workers do not inherit it.
- A workspace: a subfolder of the job's own. Checkpoints are built there and renamed out of it, and
  renamed into it to be deleted. Whoever takes the folder removes the other workspaces, as `rm -rf`
  does. So a job that wakes up after losing the folder can neither add nor delete a checkpoint.
- A heartbeat in the workspace, since a lock may outlive its holder or be unknown to other hosts.
"""

import atexit
import fcntl
import itertools
import os
import re
import secrets
import shutil
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from dpar.checkpoint.history import History
from dpar.errors import JobError, RetryableError
from dpar.util import supervision
from dpar.util.text import say

BEAT_S = 2.0
STALE_S = 60.0
_BEATS_MISSED_IF_UNLOCKED = 3
_HEARTBEAT = "heartbeat"
_WORKSPACE = re.compile(r"job-[0-9a-f]{16}\.running")
# One byte, past the text. On SMB nobody else can read a range that is locked.
_LOCKED_BYTE = 1 << 16

# A process must not open a lock file twice: closing either descriptor would drop the lock.
_held: list["FolderLock"] = []


def lock_for(directory: Path) -> "FolderLock":
    """The lock that this process holds on `directory`, or else a new one to `try_to_take`."""
    for lock in _held:
        with suppress(OSError):
            if lock.workspace.samefile(directory / lock.workspace.name):
                lock.users += 1
                return lock
    return FolderLock(directory)


class FolderLock:
    """All of a process's Checkpointers on `directory` share one, and each calls `release`."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._file = directory, directory / "lock"
        self.workspace = directory / f"job-{secrets.token_hex(8)}.running"
        self.history = History(self.workspace)  # The heartbeat keeps its running time up to date.
        self.users = 1
        self.was_lost = False  # As of the latest heartbeat.
        self.saves: list[threading.Event] = []  # Each is set when a recent save has ended.
        self.changing = threading.Lock()  # For adding and deleting checkpoints.
        self._pid = os.getpid()
        self._name = f"process {self._pid} on {socket.gethostname()}"
        self._undo = ExitStack()
        self._watched: tuple[list[str], float] | None = None  # Others' heartbeats, and since when.
        self._has_warned = False

    def try_to_take(self) -> bool:
        """False while it is unclear whether another holder lives. RetryableError if one does."""
        if self in _held:
            return True
        with ExitStack() as undo:
            is_free = self._lock_file(undo)
            if not self._others_are_gone(is_free):
                return False
            if is_free is False:  # The stale lock stays with the old file.
                with suppress(OSError):  # The workspace is what keeps the old job out.
                    self._file.unlink()
                self._lock_file(undo)
            # Before, to free the space of a half-written checkpoint. After, so that of two jobs
            # that take over at once, at least one removes the other's.
            self._remove_other_workspaces()
            self.workspace.mkdir()
            undo.callback(shutil.rmtree, self.workspace, ignore_errors=True)
            self._write_heartbeat(0)
            self._remove_other_workspaces()

            undo.callback(self.history.write, is_ending=True)
            stop = threading.Event()
            heart = threading.Thread(target=self._beat, args=[stop], name="dpar-lock", daemon=True)
            heart.start()
            undo.callback(heart.join)
            undo.callback(stop.set)
            _held.append(self)
            undo.callback(_held.remove, self)
            self._undo = undo.pop_all()
        atexit.register(self._at_exit)
        return True

    def require_held(self) -> None:
        if not self.workspace.is_dir():
            raise JobError(
                f"this job no longer holds {self._directory}: the folder was removed or moved, or "
                "another job took it over while this one stood still. It stops, so as not to write "
                "into another run."
            )

    def scratch_path(self) -> Path:
        """A new name in the workspace."""
        return self.workspace / secrets.token_hex(8)

    def leftover_path(self) -> Path:
        """A new name beside the workspace. The next job removes whatever is left under it."""
        return self._directory / f"job-{secrets.token_hex(8)}.partial"

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            atexit.unregister(self._at_exit)
            self._give_up()

    def _at_exit(self) -> None:
        # Python sets this when it prints an exception that nothing has caught.
        self.history.note_error(getattr(sys, "last_value", None))
        self._give_up()

    def _give_up(self) -> None:
        if os.getpid() == self._pid:
            self._undo.close()

    def _lock_file(self, undo: ExitStack) -> bool | None:
        """Whether the lock was free. None if there are no locks, or the file is another user's."""
        try:
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        except PermissionError:
            if os.access(self._directory, os.W_OK):
                return None
            raise
        undo.callback(os.close, descriptor)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _LOCKED_BYTE)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            return None
        with suppress(OSError):
            text = f"{self._name}\nwith a {_HEARTBEAT}\n"
            os.ftruncate(descriptor, os.pwrite(descriptor, text.encode(), 0))
        return True

    def _others_are_gone(self, is_free: bool | None) -> bool:
        """This times their heartbeats by our own clock, because the hosts' clocks may differ."""
        beats = [_read(workspace / _HEARTBEAT) for workspace in self._other_workspaces()]
        if is_free is not False and all(map(_is_of_a_dead_process_here, beats)):
            return True
        if beats and all(map(_is_of_an_ended_attempt, beats)):
            return True
        text = beats[0] if beats else _read(self._file)
        holder = text.partition("\n")[0] or "unknown"
        in_use = (
            f"another job ({holder}) is using {self._directory}. Wait for it to end, or choose "
            "another output."
        )
        if not beats and _HEARTBEAT not in text:
            # A release that writes format version 1 would not notice a takeover.
            raise RetryableError(f"{in_use} If its host has died, delete {self._file}.")
        self._watched = self._watched or (beats, time.monotonic())
        if not set(beats) <= set(self._watched[0]):
            raise RetryableError(in_use)

        still_s = time.monotonic() - self._watched[1]
        if still_s < _BEATS_MISSED_IF_UNLOCKED * BEAT_S:
            return False
        if not (is_free or self._has_warned):
            self._has_warned = True
            say(
                f"warning: {holder} has locked {self._directory}, but shows no sign of life. This "
                f"job takes over after {STALE_S:g} s of that."
            )
        return is_free or still_s >= STALE_S

    def _other_workspaces(self) -> list[Path]:
        names = filter(_WORKSPACE.fullmatch, os.listdir(self._directory))
        return [self._directory / name for name in names if name != self.workspace.name]

    def _remove_other_workspaces(self) -> None:
        for workspace in self._other_workspaces():
            try:
                workspace.rename(workspace.with_suffix(".partial"))
            except FileNotFoundError:
                pass
            except OSError as error:
                raise RetryableError(
                    f"cannot take over {self._directory} ({error.strerror}). If no other job is "
                    f"using it, delete {workspace}."
                ) from None
        for leftover in self._directory.glob("job-" + "[0-9a-f]" * 16 + ".partial"):
            # An NFS client may still reach the folder by its old name, and could then publish a
            # checkpoint that is half deleted. So each entry is renamed too.
            with suppress(OSError):
                for entry in list(leftover.iterdir()):
                    entry.rename(leftover / secrets.token_hex(8))
            shutil.rmtree(leftover, ignore_errors=True)

    def _beat(self, stop: threading.Event) -> None:
        for count in itertools.count(1):
            if stop.wait(BEAT_S):
                return
            with suppress(OSError):
                self.was_lost = not self.workspace.is_dir()
                self._write_heartbeat(count)
            self.history.write()

    def _write_heartbeat(self, count: int) -> None:
        """In place, which works on a full disk. NFS sends it on when the file is closed."""
        descriptor = os.open(self.workspace / _HEARTBEAT, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "w") as file:
            file.write(f"{self._name}\n{count}\n")
            if (job := supervision.current) is not None:
                file.write(f"attempt {job.attempt} of {job.run}\n")


def _forget_saves() -> None:
    """A fork has none of the threads that would end them."""
    for lock in _held:
        lock.saves = []


os.register_at_fork(after_in_child=_forget_saves)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _is_of_an_ended_attempt(heartbeat: str) -> bool:
    """dpar.run knows that its own earlier ranks are done for, so there is no need to watch them."""
    job = supervision.current
    if job is None or not (match := re.search(rf"\nattempt (\d+) of {job.run}\n", heartbeat)):
        return False
    return int(match[1]) < job.attempt


def _is_of_a_dead_process_here(heartbeat: str) -> bool:
    match = re.match(r"process (\d+) on (.*)\n", heartbeat)
    return bool(match and match[2] == socket.gethostname() and not Path("/proc", match[1]).exists())
