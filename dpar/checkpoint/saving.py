"""One save: the ranks write their files side by side, and rank 0 publishes the folder.

Training waits while a rank hands its files to the kernel, except for a last window of them, which
it copies. A thread writes those, checks that the values are finite, waits for the disk, and leaves
a receipt. Rank 0's thread waits for the receipts, so the checkpoint lands with no further call from
the program.
"""

import atexit
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dpar.checkpoint import format, pieces
from dpar.checkpoint.contents import Contents
from dpar.checkpoint.health import Health
from dpar.checkpoint.pieces import Part, Window, into_parts, size_of
from dpar.checkpoint.plan import Job, plan
from dpar.checkpoint.store import Store
from dpar.communicator import Communicator, group_of
from dpar.util import files
from dpar.util.text import say

_POLL_S = 0.005
_LONGEST_POLL_S = 0.2


class Save:
    """A checkpoint on its way to the disk. Only rank 0 has a `store`."""

    def __init__(
        self,
        rank: int,
        store: Store | None,
        health: Health,
        step: int,
        metric: float | None,
        *,
        is_automatic: bool,
    ) -> None:
        self.step, self._metric, self._is_automatic = step, metric, is_automatic
        self.problem: str | None = None  # Why it has failed, as far as this rank knows.
        self._rank, self._store, self._health = rank, store, health
        self._names: list[str] = []  # Of this rank's files.
        self._copies: dict[str, Part] = {}  # Of those that the thread has yet to write.
        self._abandoned, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._finish, name="dpar-checkpoint")
        self._pid = os.getpid()  # A fork has no such thread, and leaves the save to its parent.

    def start(self, comm: Communicator, contents: Contents, window: Window, began: float) -> None:
        """Collective. When it returns, the program may change its tensors again.

        Training has stood still since the monotonic time `began`.
        """
        store, self._window = self._store, window
        self._outline = format.Outline(
            self.step, self._metric, contents.state, {}, self._is_automatic
        )
        folders = None
        if store is not None:
            with self._noting_failure():
                folders = store.begin(), next(reversed(store.checkpoints()), None)
        if (folders := comm.broadcast_object(folders)) is None:
            return
        self._folder, self._previous = folders
        # The folder's name is new and random, so whoever finds it shares it with rank 0.
        mine = size_of(contents.own), not comm.rank or os.access(self._folder, os.W_OK | os.X_OK)
        own_bytes, can_write = zip(*comm.allgather_object(mine), strict=True)
        job = plan(contents, comm.rank, own_bytes, can_write)
        self._writers, self._frozen = job.writers, set(job.frozen)

        for rank in range(comm.size):
            if own_bytes[rank] and not can_write[rank]:
                self._write_for(rank, job.pieces, comm, window)
        # The ranks meet between files, so that their timeout applies to each file and not to all.
        steps = self._hand_over(job, window) if comm.rank in job.writers else iter(())
        while group_of(comm).check(f"writing step {self.step}", next(steps, False)).high:
            pass
        self._pause_s, self._shares_cpu = time.monotonic() - began, comm.device == "cpu"
        if comm.rank in job.writers:
            self._thread.start()
            if store is not None:
                store.lock.saves = [
                    *(each for each in store.lock.saves if not each.is_set()),
                    self._ended,
                ]

    @property
    def is_writing(self) -> bool:
        """On rank 0, that lasts until every rank has written."""
        return self._thread.ident is not None and not self._ended.is_set()

    def join(self, timeout_s: float | None = None) -> None:
        """Wait for this rank's part, which on rank 0 includes waiting for the others."""
        # After Ctrl-C has interrupted `Thread.join`, a running thread may pass for a finished one.
        if self._thread.ident is not None and self._pid == os.getpid():
            self._ended.wait(timeout_s)

    def abandon(self) -> None:
        """Stop waiting for the other ranks' receipts."""
        self._abandoned.set()
        self.join()

    def exit_if_failed(self) -> None:
        """For an exit handler, which has no other way to fail the job."""
        if self.problem is None or self._pid != os.getpid():
            return
        if self._store is None:
            say(f"rank {self._rank} cannot write its part of step {self.step}: {self.problem}")
        else:
            say(str(self._store.failure(self.step, self.problem)))
        os._exit(1)

    def _write_for(self, rank: int, mine: Part, comm: Communicator, window: Window) -> None:
        """Rank 0 writes the pieces of a rank that cannot, one part at a time. Collective."""
        parts = iter(into_parts(mine, pieces.PART_BYTES) if comm.rank == rank else ())
        index = 0
        while part := pieces.broadcast(next(parts, []), comm, rank, window):
            if comm.rank == 0 and self.problem is None:
                with self._noting_failure():
                    self._write(file_name(rank, index), part)
            index += 1

    def _hand_over(self, job: Job, window: Window) -> Iterator[bool]:
        """Link, write or copy each of this rank's files, and yield True after each slow one."""
        with self._noting_failure():
            self._note(self._rank, "writing").touch()
            parts = {}
            for name, part in job.frozen.items():
                if not self._link(name, part):
                    parts[name] = part
                yield True
            for index, part in enumerate(into_parts(job.pieces, pieces.PART_BYTES)):
                parts[file_name(self._rank, index)] = part
            left = sum(map(size_of, parts.values()))
            while left > window.most_bytes:
                name = next(iter(parts))
                left -= size_of(parts[name])
                self._write(name, parts.pop(name))
                yield True
            self._copies = dict(zip(parts, window.start_copy(list(parts.values())), strict=True))

    def _link(self, name: str, part: Part) -> bool:
        """Give the last checkpoint's file a second name, if it has the very same values."""
        if self._previous is None:
            return False
        path = self._folder / name
        try:
            os.link(self._previous / name, path)
        except OSError:  # It has no such file, or the file system has no hard links.
            return False
        if not format.holds_exactly(path, part):
            path.unlink()
            return False
        self._names.append(name)
        return True

    def _write(self, name: str, part: Part) -> None:
        format.write_part(self._folder / name, part)
        self._names.append(name)

    def _finish(self) -> None:
        try:
            self._write_and_publish()
        finally:
            self._ended.set()

    def _write_and_publish(self) -> None:
        with self._noting_failure():
            if self.problem is None:
                self._complete_own_files()
        with suppress(OSError):  # This needs no space, so it works on a full disk too.
            self._note(self._rank, "writing").unlink()
        self._copies.clear()
        if self._store is None:
            return
        with self._noting_failure():
            self._publish(self._store)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _complete_own_files(self) -> None:
        checksums, non_finite = {}, set[str]()
        while not self._window.is_done():
            if self._abandoned.wait(_POLL_S):
                raise OSError("the GPU has not finished its copy")
        for name in [*self._names, *self._copies]:
            if name in self._copies:
                self._write(name, part := self._copies.pop(name))
            else:
                part = format.read_part(self._folder / name)
            non_finite.update(self._health.non_finite_names(part))
            del part  # The kernel keeps a file in its cache while it is mapped.
            # Checkpoints of both kinds share a frozen file, and find it by its checksum.
            is_quick = self._is_automatic and name not in self._frozen
            checksums[name] = format.checksum(self._folder / name, is_quick=is_quick)
            if name not in self._frozen:  # The next save will want those in the kernel's cache.
                files.start_sync(self._folder / name)
        for name in self._names:
            files.sync(self._folder / name)
        receipt = {
            "checksums": checksums,
            "non_finite": list(non_finite),
            "cpu_s": time.thread_time(),
        }
        self._note(self._rank, "writing").write_text(json.dumps(receipt))
        self._note(self._rank, "writing").rename(self._note(self._rank, "receipt"))

    def _publish(self, store: Store) -> None:
        pause_s = _POLL_S
        # Listing a folder, unlike looking for a name, makes NFS ask the server.
        while any(name.endswith(".writing") for name in os.listdir(self._folder)):
            if self._abandoned.wait(pause_s):
                break
            pause_s = min(1.1 * pause_s, _LONGEST_POLL_S)
        if self.problem is not None:
            return
        non_finite, cpu_s = set[str](), 0.0
        for rank in self._writers:
            if not (path := self._note(rank, "receipt")).exists():
                raise OSError(f"rank {rank} could not write its files")
            receipt = json.loads(path.read_bytes())
            path.unlink()
            self._outline.checksums.update(receipt["checksums"])
            non_finite.update(receipt["non_finite"])
            cpu_s = max(cpu_s, receipt["cpu_s"])
        store.warn_non_finite(self.step, sorted(non_finite))
        if not (non_finite and self._is_automatic):
            format.write_outline(self._folder, self._outline._replace(is_finite=not non_finite))
            store.add(self._folder, self.step)
        # Where the CPU trains, the slowest writer's time is taken from every rank's steps.
        taken_s = max(cpu_s, time.thread_time()) if self._shares_cpu else 0
        store.lock.history.note_save(self._pause_s + taken_s)

    def _note(self, rank: int, kind: str) -> Path:
        return self._folder / f"rank-{rank}.{kind}"

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.problem = self.problem or getattr(error, "strerror", None) or str(error)


class Pending:
    """Holds the latest save until the program has seen its outcome, or else reports it at exit."""

    def __init__(self) -> None:
        self.save: Save | None = None
        # Now and not at each save, so that the handlers that the program adds later still run.
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if self.save is not None:
            self.save.exit_if_failed()


def file_name(rank: int, index: int) -> str:
    """Of one of the files of tensors that a rank writes."""
    return f"rank-{rank}-{index:04d}.safetensors"
