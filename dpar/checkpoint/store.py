"""A folder of checkpoints: locked to one job, and whole at every instant."""

import errno
import fcntl
import os
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from dpar.checkpoint import format
from dpar.errors import InputError, JobError
from dpar.util import files
from dpar.util.text import say

# A serial number orders them, because one step can be saved twice.
_NAME = re.compile(r"(\d+)-step-\d+(\.damaged|\.partial)?")


class Store:
    """Keeps the last `keep` checkpoints, and the one whose metric is `best`: "min" or "max"."""

    def __init__(self, directory: Path, keep: int, best: str) -> None:
        self.directory, self._keep = directory, keep
        self._sign = 1 if best == "min" else -1
        self._lock: int | None = None
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._take_lock()
        except OSError as error:
            # A folder that can only be read can still be restored from.
            if not (directory.is_dir() and error.errno in (errno.EACCES, errno.EROFS)):
                raise InputError(
                    f"cannot keep checkpoints in {directory}: {error.strerror}. "
                    "Choose a folder that can be written."
                ) from None
        else:
            for leftover in self._entries(".partial"):
                shutil.rmtree(leftover, ignore_errors=True)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return self._entries(None)

    def add(self, contents: format.Contents) -> None:
        taken = [_serial(each) for kind in (None, ".damaged") for each in self._entries(kind)]
        final = self.directory / f"{max(taken, default=0) + 1:06d}-step-{contents.step}"
        partial = final.with_suffix(".partial")
        try:
            format.write(partial, contents)
            partial.rename(final)
            files.sync(self.directory)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise JobError(
                f"cannot write the checkpoint of step {contents.step} to {self.directory}: "
                f"{error.strerror or error}. Earlier checkpoints are intact. Free some space or "
                "fix the folder, then run the job again to resume."
            ) from None
        for old in set(self.checkpoints()[: -self._keep]) - set(self._best_first()[:1]):
            with suppress(OSError):  # Renamed first, so that none is ever seen half deleted.
                shutil.rmtree(old.rename(old.with_suffix(".partial")))

    def load(self, *, best: bool = False) -> format.Contents | None:
        """The newest or best checkpoint that is whole. Damaged ones are set aside, not deleted."""
        damaged: dict[Path, Exception] = {}
        for folder in self._best_first() if best else self.checkpoints()[::-1]:
            try:
                contents = format.read(folder)
            except PermissionError as error:
                raise InputError(f"cannot read {error.filename}; check its permissions") from None
            except (format.DamagedError, OSError) as error:
                damaged[folder] = error
                continue
            for bad, reason in damaged.items():
                say(f"warning: checkpoint {bad} is damaged ({reason}). Using {folder.name}.")
                if isinstance(reason, format.DamagedError):  # A read error may pass.
                    with suppress(OSError):
                        bad.rename(bad.with_suffix(".damaged"))
            return contents
        if damaged:
            reasons = "".join(f"\n  {bad.name}: {reason}" for bad, reason in damaged.items())
            raise InputError(
                f"every checkpoint in {self.directory} is damaged:{reasons}\n"
                "Restore one from a backup, or move the folder away to start again."
            )
        return None

    def _best_first(self) -> list[Path]:
        scores = {}
        for folder in self.checkpoints():
            with suppress(format.DamagedError, InputError, OSError):
                if (metric := format.read_manifest(folder)["metric"]) is not None:
                    scores[folder] = self._sign * metric
        return sorted(scores, key=scores.__getitem__)

    def _entries(self, suffix: str | None) -> list[Path]:
        matches = (_NAME.fullmatch(name) for name in os.listdir(self.directory))
        found = [self.directory / match[0] for match in matches if match and match[2] == suffix]
        return sorted(found, key=_serial)

    def _take_lock(self) -> None:
        """A POSIX lock: it works over NFS, forked workers do not inherit it, and death frees it."""
        lock = os.open(self.directory / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = os.read(lock, 200).decode(errors="replace").strip()
            os.close(lock)
            raise InputError(
                f"another job ({holder}) is using {self.directory}. "
                "Wait for it to end, or choose another output."
            ) from None
        except OSError as error:
            say(f"warning: cannot lock {self.directory} ({error.strerror}); run one job at a time.")
        self._lock = lock
        with suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, f"process {os.getpid()} on {socket.gethostname()}\n".encode())


def _serial(folder: Path) -> int:
    return int(folder.name.partition("-")[0])
