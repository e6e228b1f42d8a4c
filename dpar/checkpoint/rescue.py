"""Lets one survivor of a failed job save the last step that it finished, all by itself.

After each step the program leaves a mark, which is a snapshot of its objects. The mark is withdrawn
just before the next update. Once the job has failed, a thread that would withdraw or replace it is
parked instead, so a mark that is being saved never holds half an update.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from dpar.checkpoint import contents, format, lock, random_state
from dpar.checkpoint.encoding import Encoder
from dpar.checkpoint.pieces import PART_BYTES, into_parts
from dpar.checkpoint.saving import Pending, file_name
from dpar.checkpoint.snapshot import Snapshot
from dpar.checkpoint.store import Store
from dpar.communicator import Communicator, group_of
from dpar.data.loader import Loader
from dpar.nn.random_streams import RandomStreams
from dpar.optim.drift import Replicas
from dpar.optim.sharding import Sharding
from dpar.optim.wrapper import has_gradients_in_flight
from dpar.util import files
from dpar.util.current_gpu import has_finished
from dpar.util.outcome import Outcome
from dpar.util.supervision import NoRescueError, Supervision

T = TypeVar("T")

_UPDATE_S = 10  # For an update that is under way when the job fails.
_USE_LOGICAL_RANKS = "Set logical_ranks to avoid that"
_free_threads = threading.Semaphore(32)  # Each has a file open.


class _Mark(NamedTuple):
    step: int
    metric: float | None
    snapshot: Snapshot
    random: list[dict[str, np.ndarray]]  # By rank.
    finished: torch.cuda.Event | None  # On a GPU, the step's work may still be queued.


class Rescue:
    """Keeps this rank's mark. Making it is collective, and so is `mark`.

    `workspace` is rank 0's in the folder of checkpoints, which `new_store` opens.
    """

    def __init__(
        self,
        comm: Communicator,
        supervision: Supervision,
        workspace: Path,
        new_store: Callable[[], Store],
        pending: Pending,
    ) -> None:
        self._comm, self._supervision = comm, supervision
        self._new_store, self._pending = new_store, pending
        self._workspace, self._can_write = workspace, os.access(workspace, os.W_OK | os.X_OK)
        self.obstacle = ""  # Why no rank can save a step, now or later.
        self._mark: _Mark | None = None
        self._offered: _Mark | None = None
        self._first: Snapshot | None = None
        self._marked_step = 0
        self._own_state = ""  # What the ranks have ever been seen to differ in.
        self._has_local_buffers = bool(group_of(comm).shared(Replicas).local_buffers())
        self._changing = threading.Lock()
        self._hooks: dict[Optimizer, RemovableHandle] = {}
        # Another rank's generator can be saved only if it never moves, or moves with this rank's.
        group_of(comm).shared(RandomStreams).separate()  # Later, it would count as a draw.
        # Each part of a batch has its own stream, so what is drawn outside them is drawn by all.
        self._random = random_state.gather(comm)
        self._in_step = {
            name
            for name, first in self._random[0].items()
            if comm.logical_ranks and all(np.array_equal(r[name], first) for r in self._random)
        }
        supervision.rescuer = self
        supervision.report_rescuer()

    def mark(
        self, step: int, metric: float | None, steady: Mapping[str, Any], objects: Mapping[str, Any]
    ) -> None:
        comm, self._marked_step = self._comm, step
        if obstacle := _obstacle_in(*steady.values(), *objects.values()):
            self._give_up(obstacle)
            return
        for each in objects.values():
            if isinstance(each, Optimizer) and each not in self._hooks:
                self._hooks[each] = each.register_step_pre_hook(lambda *_: self.withdraw())
        if self._first is None:
            everything = {**objects, **steady}
            self.note_differences(contents.collect(comm, everything), everything)
        snapshot, mine = Snapshot(steady, objects), random_state.of_this_rank(comm)
        self._first = self._first or snapshot
        known = self._random[comm.rank]
        has_drawn = any(not np.array_equal(mine[n], known[n]) for n in mine.keys() - self._in_step)
        random = [each | {name: mine[name] for name in self._in_step} for each in self._random]
        finished = None
        if comm.device != "cpu":
            finished = torch.cuda.current_stream(comm.device).record_event()
        if has_drawn:
            self._give_up(self._lost_stream())
        else:  # Before the checks, which a rank that has just died will never join.
            self._replace_mark(_Mark(step, metric, snapshot, random, finished))

        check = partial(group_of(comm).check, f"marking step {step}")
        if check(has_drawn).high:
            self._give_up(self._lost_stream())
        if check(hash((snapshot.hash.intdigest(), snapshot.writes - self._first.writes))).differ:
            self._own_state = self._own_state or "state"

    def note_differences(self, found: contents.Contents, objects: Mapping[str, Any]) -> None:
        """A survivor has only its own copy, so it saves nothing once the ranks have differed."""
        for name in found.state.get("differences", ()):
            if not isinstance(objects.get(name), Loader):  # Any rank's gives the same position.
                self._own_state = self._own_state or name

    def withdraw(self) -> None:
        """Call it before changing what the mark has not copied."""
        if self._mark is not None:
            if self._comm.device != "cpu":  # An update must not be queued behind a dead exchange.
                torch.cuda.current_stream(self._comm.device).synchronize()
            self._replace_mark(None)

    def close(self) -> None:
        self.withdraw()
        for hook in self._hooks.values():
            hook.remove()
        if self._supervision.rescuer is self:
            self._supervision.rescuer = None

    def offer(self) -> int | None:
        is_parked = self._supervision.is_parked
        _wait_for(lambda: bool(self.obstacle) or self._mark is not None or is_parked.is_set())
        with self._changing:
            mark = self._offered = self._mark
        if self.obstacle:
            raise NoRescueError(self.obstacle)
        if self._marked_step == self._pending.saved_step and (mark is None or mark.metric is None):
            return None
        if mark is None or not _wait_for(partial(self._has_finished, mark)):
            raise NoRescueError("the survivors were in the middle of an update or a callback")
        if not self._can_write:
            raise NoRescueError(f"no survivor can write to {self._workspace.parent}")
        mark.snapshot.require_intact()
        assert self._first is not None
        if not self._comm.logical_ranks or self._has_local_buffers:
            with self._on_another_stream():
                name = mark.snapshot.local_buffer_changed_since(self._first)
            if name is not None:
                fix = "" if self._has_local_buffers else f". {_USE_LOGICAL_RANKS}"
                raise NoRescueError(f"a rank's own {name} is lost{fix}")
        if self._own_state:
            raise NoRescueError(f"a rank's own {self._own_state} is lost")
        if mark.snapshot.large_tensors != self._first.large_tensors:
            raise NoRescueError("a large tensor has changed, and a rank's own copy may be lost")
        return mark.step

    def save(self) -> None:
        with lock.no_release:
            self._take_folder_and_write()

    def _take_folder_and_write(self) -> None:
        mark, store = self._offered, self._new_store()
        assert mark is not None
        if self._pending.save is not None:  # It must not land later, and pass for the newest.
            self._pending.save.abandon()
        if not _wait_for(store.try_to_open):
            raise NoRescueError(f"{store.directory} is locked")
        try:
            store.require_held()
            if store.newest_step() != mark.step or mark.metric is not None:
                with self._on_another_stream():
                    self._write(mark, store)
        finally:
            store.close()

    def _write(self, mark: _Mark, store: Store) -> None:
        encoder = Encoder()
        objects = mark.snapshot.encode(encoder)
        state = {"objects": objects, "random": encoder.encode(mark.random, "random")}
        parts = into_parts(encoder.pieces.values(), PART_BYTES)
        folder = store.begin()

        # Training has ended, so every core can help, and the next attempt wants the files cached.
        checksums, syncs = {}, []
        for index, part in enumerate(parts):
            path = folder / file_name(0, index)
            format.write_part(path, part)
            checksums[path.name] = _on_a_thread(format.checksum, path)
            syncs.append(_on_a_thread(files.sync, path))
        mark.snapshot.require_intact()
        for each in syncs:
            each.result()
        found = {name: each.result() for name, each in checksums.items()}
        format.write_outline(folder, format.Outline(mark.step, mark.metric, state, found))
        store.add(folder, mark.step)

    def _has_finished(self, mark: _Mark) -> bool:
        return mark.finished is None or has_finished(mark.finished, self._comm.device)

    def _replace_mark(self, mark: _Mark | None) -> None:
        with self._changing:
            if self._mark is None or not self._supervision.has_failed:
                self._mark = mark
                return
        self._supervision.park()

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self._replace_mark(None)

    def _lost_stream(self) -> str:
        fix = "Seed all ranks alike" if self._comm.logical_ranks else _USE_LOGICAL_RANKS
        return f"a rank's random stream is lost. {fix}"

    @contextmanager
    def _on_another_stream(self) -> Iterator[None]:
        """The program's own may be stuck for good, in a collective with the dead rank."""
        if (device := self._comm.device) == "cpu":
            yield
            return
        torch.cuda.set_device(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            yield


def _obstacle_in(*objects: Any) -> str:
    for each in objects:
        if isinstance(each, Optimizer) and Sharding.of(each):
            return "a shard of the optimizer's state is lost"
        if isinstance(each, Optimizer) and has_gradients_in_flight(each):
            return "the gradient that double_buffering had in flight is lost"
        if isinstance(each, Optimizer) and not hasattr(each, "check_drift"):
            return "an optimizer is not wrapped, so a rank's own weights may be lost"
    return ""


def _on_a_thread(work: Callable[[Path], T], path: Path) -> Outcome[T]:
    """Not an executor, since those refuse all work once the script has called `sys.exit`."""
    outcome = Outcome[T]()

    def run() -> None:
        try:
            outcome.set(work(path))
        except Exception as error:
            outcome.set(error=error)
        finally:
            _free_threads.release()

    _free_threads.acquire()
    threading.Thread(target=run, name="dpar-rescue", daemon=True).start()
    return outcome


def _wait_for(ready: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _UPDATE_S
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
