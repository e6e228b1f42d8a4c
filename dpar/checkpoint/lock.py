"""Gives a folder to one job at a time, even if the file system keeps a dead host's lock.

Three things work together:

- A POSIX lock, which the kernel drops when its holder dies. Forked workers do not inherit it.
- A heartbeat in the lock file. A lock that stays while the heartbeat stands still is stale.
- A workspace: a subfolder of the job's own. Checkpoints are built there and renamed out of it, and
  renamed into it to be deleted. Whoever takes the folder removes the other workspaces, as `rm -rf`
  does. So a job that wakes up after losing the folder can neither add nor delete a checkpoint.
"""

import atexit
import fcntl
import itertools
import os
import re
import secrets
import shutil
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from dpar.errors import JobError, RetryableError
from dpar.util.text import say

BEAT_S = 2.0
STALE_S = 60.0
_HEARTBEAT = "heartbeat"
_WORKSPACE = re.compile(r"job-[0-9a-f]{16}\.partial")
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
        self.workspace = directory / f"job-{secrets.token_hex(8)}.partial"
        self.users = 1
        self.was_lost = False  # As of the latest heartbeat.
        self.writers: set[threading.Thread] = set()  # Of checkpoints that have yet to land.
        self.changing = threading.Lock()  # For adding and deleting checkpoints.
        self._pid = os.getpid()
        self._descriptor: int | None = None
        self._watched: tuple[str, float] | None = None  # Another job's heartbeat, and since when.
        self._has_warned = False
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="dpar-heartbeat", daemon=True)

    def try_to_take(self) -> bool:
        """False while it is unclear whether another holder lives. RetryableError if one does."""
        if self._descriptor is not None:
            return True
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            is_free = self._lock(descriptor)
            if is_free is None:  # Then only a workspace shows that there is a holder.
                is_free = not self._other_workspaces()
            if not is_free:
                if not self._is_stale(os.pread(descriptor, 400, 0).decode(errors="replace")):
                    os.close(descriptor)
                    return False
                descriptor = self._replace_lock_file(descriptor)
            # Before, to free the space of a half-written checkpoint. After, so that of two jobs
            # that take over at once, at least one removes the other's.
            self._remove_other_workspaces()
            self.workspace.mkdir()
            self._remove_other_workspaces()
        except BaseException:
            shutil.rmtree(self.workspace, ignore_errors=True)
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        _held.append(self)
        atexit.register(self._give_up)
        self._write_heartbeat(0)
        self._heart.start()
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

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._give_up()

    def _give_up(self) -> None:
        if self._descriptor is None or os.getpid() != self._pid:
            return
        self._stop.set()
        self._heart.join()
        shutil.rmtree(self.workspace, ignore_errors=True)
        os.close(self._descriptor)
        self._descriptor = None
        _held.remove(self)
        atexit.unregister(self._give_up)

    @staticmethod
    def _lock(descriptor: int) -> bool | None:
        """Whether it was free, or None where the file system has no locks."""
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _LOCKED_BYTE)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            return None
        return True

    def _is_stale(self, text: str) -> bool:
        """This times the heartbeat by our own clock, because the hosts' clocks may differ."""
        holder = text.partition("\n")[0] or "unknown"
        in_use = f"another job ({holder}) is using {self._directory}."
        if self._watched is None:
            self._watched = text, time.monotonic()
        if text != self._watched[0]:
            raise RetryableError(f"{in_use} Wait for it to end, or choose another output.")
        if _HEARTBEAT not in text and not self._other_workspaces():
            # A job of a release with format version 1 would not notice a takeover.
            raise RetryableError(
                f"{in_use} Wait for it to end, or choose another output. If its host has died, "
                f"delete {self._file}."
            )
        still_s = time.monotonic() - self._watched[1]
        if still_s > 2 * BEAT_S and not self._has_warned:
            self._has_warned = True
            say(
                f"warning: {holder} has locked {self._directory}, but shows no sign of life. This "
                f"job takes over after {STALE_S:g} s of that."
            )
        return still_s >= STALE_S

    def _replace_lock_file(self, stale: int) -> int:
        self._file.unlink(missing_ok=True)
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        os.close(stale)
        self._lock(descriptor)
        return descriptor

    def _other_workspaces(self) -> list[Path]:
        names = filter(_WORKSPACE.fullmatch, os.listdir(self._directory))
        return [self._directory / name for name in names if name != self.workspace.name]

    def _remove_other_workspaces(self) -> None:
        for workspace in self._other_workspaces():
            # Renamed first, or its job could still publish a checkpoint that is half deleted.
            with suppress(FileNotFoundError):
                for entry in list(workspace.iterdir()):
                    shutil.rmtree(entry.rename(workspace / secrets.token_hex(8)), True)
            shutil.rmtree(workspace, ignore_errors=True)

    def _beat(self) -> None:
        for count in itertools.count(1):
            if self._stop.wait(BEAT_S):
                return
            self._write_heartbeat(count)
            with suppress(OSError):
                self.was_lost = not self.workspace.is_dir()

    def _write_heartbeat(self, count: int) -> None:
        assert self._descriptor is not None
        text = f"process {self._pid} on {socket.gethostname()}\n{_HEARTBEAT} {count}\n".encode()
        self._lock(self._descriptor)  # The program drops it if it copies the folder, for one.
        with suppress(OSError):
            os.ftruncate(self._descriptor, os.pwrite(self._descriptor, text, 0))
            os.fsync(self._descriptor)
