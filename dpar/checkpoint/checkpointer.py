"""dpar.Checkpointer."""

import math
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal

from dpar.checkpoint import contents, restoring
from dpar.checkpoint.encoding import Encoder
from dpar.checkpoint.health import Health
from dpar.checkpoint.interval import SaveTimer
from dpar.checkpoint.pieces import Window
from dpar.checkpoint.reading import open_checkpoint
from dpar.checkpoint.saving import Pending, Save
from dpar.checkpoint.store import Store
from dpar.communicator import Communicator, group_of
from dpar.errors import InputError, JobError
from dpar.sync.arriving import wait_for_all
from dpar.util import stop_signals, supervision

_LOCK_POLL_S = 0.2


class _Request(IntEnum):
    """What a rank asks of all at a safe point, from the least urgent."""

    NOTHING = 0
    SAVE_IS_DUE = 1
    RESIZE = 2  # dpar.run has more hosts.
    SIGNAL = 3
    SAVE_FAILED = 4  # Or the folder was lost, so the next one would.


class Checkpointer:
    """Saves and restores a job, at any number of ranks. Every rank calls every method.

    The ranks that can see rank 0's `directory` share the work, but it need not be shared. It keeps
    the last `keep` checkpoints that `save` wrote, the one whose `metric` is lowest (or highest,
    with `best="max"`), and those of `mark` that a restart needs. A rank copies up to `window_mib`
    of its share of a checkpoint, to write in the background, and writes the rest at once.

    On the same number of ranks, each gets back what it saved. On another, an object that differed
    between the ranks is an InputError, unless its name is in `from_rank_0`: then all get rank 0's.

    Attributes:
        is_save_due: Whether `mark` would save, as the latest `stop_requested()` found. It is for
            a loop that has work to do before a save, and is the same on all ranks.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        comm: Communicator,
        *,
        keep: int = 3,
        best: Literal["min", "max"] = "min",
        window_mib: float = 512,
        from_rank_0: Collection[str] = (),
    ) -> None:
        if not (isinstance(keep, int) and keep >= 1):
            raise ValueError(f"keep must be 1 or more, not {keep!r}")
        if best not in ("min", "max"):
            raise ValueError(f'best must be "min" or "max", not {best!r}')
        if not (isinstance(window_mib, int | float) and window_mib >= 0):
            raise ValueError(f"window_mib must be 0 or more, not {window_mib!r}")
        if isinstance(from_rank_0, str) or not all(isinstance(each, str) for each in from_rank_0):
            raise ValueError(f"from_rank_0 must be a list of objects' names, not {from_rank_0!r}")
        self._from_rank_0 = set(from_rank_0)
        self._comm, self._group, self._window = comm, group_of(comm), Window(window_mib * 2**20)
        store = self._store = None if comm.rank else Store(Path(directory).absolute(), keep, best)
        # In rounds, because finding that a lock is stale can take longer than the ranks' timeout.
        while not comm.broadcast_object(
            comm.on_rank_0("opening checkpoints", lambda: store and store.try_to_open())
        ):
            time.sleep(_LOCK_POLL_S)
        self._holds_another_run = bool(store and store.checkpoints())
        self._pending = Pending()
        self._health = Health(self._group)
        self._timer = None if store is None else SaveTimer(store.lock.history)
        self._has_marked = self._has_asked_about_stop = self._closed = self.is_save_due = False
        self._unread_request: _Request | None = None  # The last mark's, for `stop_requested`.

    def save(self, step: int, *, metric: float | None = None, **objects: Any) -> None:
        """Take the objects' state and the random state now, and finish in the background.

        An object is anything with `state_dict()` and `load_state_dict()`, or a dict of values.
        `step` is what `restore` will return, and `metric` ranks the checkpoint for `best`.
        """
        self._check_arguments(step, objects)
        self._save(step, metric, objects, is_automatic=False)

    def mark(
        self,
        step: int,
        steady: Mapping[str, Any] | None = None,
        /,
        *,
        metric: float | None = None,
        **objects: Any,
    ) -> None:
        """A safe point: `save` these objects if a save is due, or if a stop was asked for.

        Call it at the end of every step. When it does not save, it only makes one check between
        the ranks' hosts. `steady` holds more objects, by name.

        It starts catching SIGTERM and SIGUSR1, unless the program handles them. After a stop's
        save it exits with 75, unless the program has ever called `stop_requested`.
        """
        objects = {**(steady or {}), **objects}
        self._check_arguments(step, objects)
        if not self._has_marked:
            self._has_marked = True
            stop_signals.catch_unhandled_stop_signals()
            self._comm.on_rank_0("checking the checkpoints' folder", self._require_own_run)
        request = self._unread_request = self._share_request("marking a safe point")
        if request is not _Request.NOTHING:
            self._save(step, metric, objects, is_automatic=True)
        if request >= _Request.RESIZE and not self._has_asked_about_stop:
            self.wait()
            sys.exit(os.EX_TEMPFAIL)

    def restore(
        self,
        check: Callable[[dict[str, Any]], object] | None = None,
        /,
        *,
        best: bool = False,
        **objects: Any,
    ) -> int | None:
        """Load the newest finite checkpoint, or the best, into the objects and return its step.

        With no such checkpoint, change nothing and return None. Dicts are updated in place.
        `check` sees all the saved states by name before any is loaded, and may raise InputError.
        """
        self._finish_saving("restoring a checkpoint")
        objects = _present(objects)
        wait_for_all()
        self._health.register(objects)
        reader = open_checkpoint(self._comm, self._store, objects, best=best)
        if reader is None:
            return None
        restoring.restore(self._comm, reader, check, objects, self._from_rank_0)
        if reader.is_finite:
            self._health.allow_current_values(objects)
        self._holds_another_run = False
        if not best:
            self.is_save_due = False
        self._comm.set_step(reader.step + 1)
        return reader.step

    @staticmethod
    def require_savable(**objects: Any) -> None:
        """Raise now the TypeError that `save` would raise for these objects. It writes nothing."""
        for name, each in _present(objects).items():
            Encoder().encode(contents.state_of(name, each), name)

    def require_directory(self) -> None:
        """On rank 0, raise JobError unless this job holds its directory and can save there.

        Call it at the start of a job that will save, and before you write files of your own beside
        the checkpoints. Not collective.
        """
        if self._store is not None and not self._closed:
            self._store.require_held()

    def stop_requested(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. The first call starts catching them.

        It is also true if dpar.run waits to start the job again on more hosts. The first call after
        a `mark` gives that mark's answer, and if that is true, the mark has started a save. Any
        other call saves nothing, so save before you stop.
        """
        if not self._has_asked_about_stop:
            stop_signals.catch_stop_signals()
            self._has_asked_about_stop = True
        request, self._unread_request = self._unread_request, None
        if request is None:
            request = self._share_request("looking for a stop signal")
            self.is_save_due = request is _Request.SAVE_IS_DUE
        return request >= _Request.RESIZE

    def wait(self) -> None:
        """Return once the last checkpoint is safe on the disk, or raise why it is not."""
        self._finish_saving("waiting for a checkpoint")

    def close(self) -> None:
        """Wait, then let other jobs use the directory."""
        try:
            self.wait()
        finally:
            self._release()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
            return
        if self._store is not None:
            self._store.lock.history.note_error(error)
        self._release()  # The other ranks may not be here.

    def _check_arguments(self, step: int, objects: Mapping[str, Any]) -> None:
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise ValueError(f"step must be an integer from 0 up, not {step!r}")
        if "best" in objects:
            raise ValueError("`best` is an option of restore(); save that object by another name")
        if self._closed:
            raise ValueError("this Checkpointer is closed")

    def _share_request(self, label: str) -> _Request:
        """Collective. The most urgent request of any rank, in one check. A failed save raises."""
        request = _Request(self._group.check(label, self._own_request()).high)
        if request is _Request.RESIZE and supervision.current is not None:
            supervision.current.report_pause()
        if request is not _Request.SAVE_FAILED:
            return request
        self.wait()
        self._comm.together("checking the checkpoints' folder", self.require_directory)
        return _Request.NOTHING  # It has passed. A signal will be seen at the next call.

    def _own_request(self) -> _Request:
        save, store = self._pending.save, None if self._closed else self._store
        if store is not None:
            store.lock.history.begin()
        if (save is not None and save.problem) or (store is not None and store.lock.was_lost):
            return _Request.SAVE_FAILED
        if stop_signals.received():
            return _Request.SIGNAL
        if supervision.current is not None and supervision.current.wants_pause:
            return _Request.RESIZE
        # Only rank 0 has a timer, since the ranks' clocks would not agree.
        if self._timer is None or (save is not None and save.is_writing):
            return _Request.NOTHING
        return _Request.SAVE_IS_DUE if self._timer.is_due() else _Request.NOTHING

    def _save(
        self, step: int, metric: float | None, objects: dict[str, Any], *, is_automatic: bool
    ) -> None:
        comm, objects = self._comm, _present(objects)
        self._finish_saving(f"saving step {step}")
        began = time.monotonic()
        comm.on_rank_0("checking the checkpoints' folder", self._ready_to_write)
        wait_for_all()
        found = contents.collect(comm, objects, fix_rounding=not is_automatic)
        self._health.begin_save(objects, found.by_name)
        self.is_save_due = False
        if self._timer is not None:
            self._timer.reset()
        save = self._pending.save = Save(
            comm.rank,
            self._store,
            self._health,
            int(step),
            _score(metric),
            is_automatic=is_automatic,
        )
        save.start(comm, found, self._window, began)

    def _ready_to_write(self) -> None:
        self.require_directory()
        self._require_own_run()

    def _require_own_run(self) -> None:
        if self._holds_another_run and self._store is not None:
            raise InputError(
                f"{self._store.directory} holds checkpoints of an earlier run, which saving would "
                "in time delete. Call restore() first to go on from them, or use another directory."
            )

    def _finish_saving(self, label: str) -> None:
        """Collective. Rank 0 joins its thread last, so that a slow rank is the one waited for."""
        save, store = self._pending.save, self._store
        if save is not None and store is None:
            save.join()
        problems = self._group.allgather_object(save and save.problem, label)

        def land() -> JobError | None:
            if save is None or store is None:
                return None
            # Rank 0's may only say that another rank has failed.
            if problem := next(filter(None, reversed(problems)), None):
                save.abandon()
            save.join()
            problem = problem or save.problem
            return store.failure(save.step, problem) if problem else None

        failure = self._comm.broadcast_object(land())
        # Not before, since after Ctrl-C the next save must still wait for this one's window.
        self._pending.save = None
        if failure is not None:
            raise JobError(str(failure), on_every_rank=True)

    def _release(self) -> None:
        if (save := self._pending.save) is not None:
            save.join(self._group.waiter.timeout_s)
            save.abandon()
        if self._store is not None:
            self._store.close()
        self._closed, self._window = True, Window(0)


def _score(metric: float | None) -> float | None:
    return None if metric is None or not math.isfinite(metric) else float(metric)


def _present(objects: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in objects.items() if each is not None}
