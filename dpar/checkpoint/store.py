"""A folder of checkpoints, which is whole at every instant. Only rank 0 has one of these."""

import errno
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dpar.checkpoint import format, retention
from dpar.checkpoint.lock import lock_for
from dpar.checkpoint.probe import try_a_save
from dpar.errors import InputError, JobError, RetryableError
from dpar.util import files
from dpar.util.text import listing, say

# A serial number orders them, because one step can be saved twice.
_NAME = re.compile(r"(\d+)-step-\d+(\.damaged|\.partial)?")
_IS_FULL = (errno.ENOSPC, errno.EDQUOT)
# ENOENT comes of another job that is taking the folder at the same moment.
_MAY_PASS = errno.ENOENT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ENOTCONN


class Store:
    """Keeps what `retention` says. The `best` metric is the "min" or the "max"."""

    def __init__(self, directory: Path, keep: int, best: str) -> None:
        self.directory, self._keep = directory, keep
        self._sign = 1 if best == "min" else -1
        self.lock = lock_for(directory)
        self.is_closed = False
        # Why the folder could not be taken, and what it held then. It can still be read.
        self._unwritable: tuple[OSError, list[Path]] | None = None
        self._damaged: list[Path] = []  # To be renamed once the folder has been taken.
        self._has_warned = False  # Since the last finite checkpoint.

    def try_to_open(self) -> bool:
        """False while the lock's holder is being watched. Call it again until it is True."""
        is_locked = False
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            if not (is_locked := self.lock.try_to_take()):
                return False
            try_a_save(self.lock.scratch_path(), self.lock.leftover_path())
        except OSError as error:
            held = []
            with suppress(OSError):
                held = self.checkpoints()
            # With nothing to restore it is of no use, and with no lock it may be another job's.
            if not held or (error.errno in _MAY_PASS and not is_locked):
                self.close()
                kind = RetryableError if error.errno in (*_MAY_PASS, *_IS_FULL) else InputError
                raise kind(self._refusal(error)) from None
            self._unwritable = error, held
        else:
            self._unwritable = None
            for leftover in self._entries(".partial"):  # From format version 1.
                shutil.rmtree(leftover, ignore_errors=True)
            self._set_damaged_aside()
        return True

    def close(self) -> None:
        """Let other jobs use the folder. It can still be read."""
        if not self.is_closed:
            self.is_closed = True
            self.lock.release()

    def require_held(self) -> None:
        """Raise JobError unless this job may write."""
        with suppress(OSError):  # Space may have been freed since.
            if self._unwritable is not None and self._unwritable[1] == self.checkpoints():
                self.try_to_open()
        if self._unwritable is not None:
            raise JobError(self._refusal(self._unwritable[0]))
        self.lock.require_held()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return self._entries(None)

    def candidates(self, best: bool) -> list[Path]:
        """Those to restore from, in order, once this process's other saves have landed."""
        for ended in self.lock.saves:
            ended.wait()
        self._require_not_lost()
        entries = self._described()
        order = retention.in_order_of_preference(entries, best=best)
        if not best and order and order[0] != entries[-1]:
            say(f"warning: {entries[-1].folder} is not finite. Using {order[0].folder.name}.")
        return [each.folder for each in order]

    def begin(self) -> Path:
        """A new folder to build a checkpoint in."""
        folder = self.lock.scratch_path()
        folder.mkdir()
        return folder

    def add(self, folder: Path, step: int) -> None:
        """Make the complete `folder` the newest checkpoint, and then delete those too old."""
        with self.lock.changing:
            taken = [_serial(each) for kind in (None, ".damaged") for each in self._entries(kind)]
            folder.rename(self.directory / f"{max(taken, default=0) + 1:06d}-step-{step}")
            files.sync(self.directory)
            entries = self._described()
            for old in set(entries) - retention.to_keep(entries, self._keep):
                with suppress(OSError):  # Renamed first, so that none is ever seen half deleted.
                    shutil.rmtree(old.folder.rename(self.lock.scratch_path()))

    def warn_non_finite(self, step: int, names: list[str]) -> None:
        """Call it for each save. After a warning, there is no other until a save is finite."""
        if names and not self._has_warned:
            say(
                f"warning: at step {step}, values are not finite in {listing(names)}. While that "
                "lasts, automatic saves are dropped, and no other save displaces a finite one. If "
                "they are meant, put them in the module before restore(), or keep them in a "
                "buffer with persistent=False or in a dict of their own."
            )
        self._has_warned = bool(names)

    def failure(self, step: int, reason: str) -> JobError:
        """The error for a save that failed."""
        try:
            self._require_not_lost()
        except JobError as error:
            return error
        return JobError(
            f"cannot write the checkpoint of step {step} to {self.directory}: {reason}. Earlier "
            f"checkpoints are intact. {files.way_to_write(reason)}, then run the job again "
            "to resume."
        )

    def sharing(self, name: str, checksum: str) -> list[Path]:
        """The file `name` of each checkpoint in which it should have that checksum."""
        found = []
        for folder in self.checkpoints():
            with suppress(OSError):
                if format.recorded_checksums(folder).get(name) == checksum:
                    found.append(folder / name)
        return found

    def repair(self, path: Path, data: bytes, checksum: str) -> bool:
        """Put `data` in the place of a damaged file and its links. Return whether that worked."""
        if not self._has_taken_folder():
            return False
        try:
            (new := self.lock.scratch_path()).write_bytes(data)
            files.sync(new)
            new.rename(path)
        except OSError:
            with suppress(OSError):
                new.unlink()
            return False
        for other in set(self.sharing(path.name, checksum)) - {path}:
            with suppress(OSError):  # With no hard links, the others never shared the damage.
                os.link(path, link := self.lock.scratch_path())
                link.rename(other)
        return True

    def pass_over(self, damaged: Mapping[Path, Exception], chosen: Path | None) -> None:
        """Set the `damaged` ones aside, without deleting them, if another has been `chosen`."""
        self._require_not_lost()
        if chosen is not None:
            for bad, reason in damaged.items():
                say(f"warning: checkpoint {bad} is damaged ({reason}). Using {chosen.name}.")
                if isinstance(reason, format.DamagedError):  # A read error may pass.
                    self._damaged.append(bad)
            self._set_damaged_aside()
        elif damaged:
            may_pass = any(isinstance(reason, OSError) for reason in damaged.values())
            reasons = "".join(f"\n  {bad.name}: {reason}" for bad, reason in damaged.items())
            raise (RetryableError if may_pass else InputError)(
                f"every checkpoint in {self.directory} is damaged:{reasons}\n"
                "Restore one from a backup, or move the folder away to start again."
            )

    def _refusal(self, error: OSError) -> str:
        reason = error.strerror or str(error)
        return (
            f"cannot keep checkpoints in {self.directory}: {reason}. {files.way_to_write(reason)}, "
            "then run the job again."
        )

    def _set_damaged_aside(self) -> None:
        while self._damaged and self._has_taken_folder():
            bad = self._damaged.pop()
            with suppress(OSError):
                bad.rename(bad.with_suffix(".damaged"))

    def _has_taken_folder(self) -> bool:
        return self._unwritable is None and not self.is_closed

    def _require_not_lost(self) -> None:
        if self._has_taken_folder():
            self.lock.require_held()

    def _described(self) -> list[retention.Entry]:
        """Oldest first."""
        entries = []
        for folder in self.checkpoints():
            entry = retention.Entry(folder)
            with suppress(format.DamagedError, InputError, OSError):
                manifest = format.read_manifest(folder)
                score = None if manifest["metric"] is None else self._sign * manifest["metric"]
                entry = retention.Entry(folder, score, *format.kind_of(manifest))
            entries.append(entry)
        return entries

    def _entries(self, suffix: str | None) -> list[Path]:
        matches = (_NAME.fullmatch(name) for name in os.listdir(self.directory))
        found = [self.directory / match[0] for match in matches if match and match[2] == suffix]
        return sorted(found, key=_serial)


def _serial(folder: Path) -> int:
    return int(folder.name.partition("-")[0])
