"""dpar.Checkpointer."""

import math
import os
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from dpar.checkpoint import contents, restoring
from dpar.checkpoint.encoding import Encoder
from dpar.checkpoint.pieces import Window
from dpar.checkpoint.reading import open_checkpoint
from dpar.checkpoint.rescue import Rescue
from dpar.checkpoint.saving import Pending, Save
from dpar.checkpoint.store import Store
from dpar.communicator import Communicator, group_of
from dpar.errors import InputError, JobError
from dpar.sync.arriving import wait_for_all
from dpar.util import stop_signals, supervision

_LOCK_POLL_S = 0.2
_PAUSE, _SIGNAL, _TROUBLE = 1, 2, 3  # Reasons to stop, from the least urgent.


class Checkpointer:
    """Saves and restores a job, at any number of ranks. Every rank calls every method.

    The ranks that can see rank 0's `directory` share the work, but it need not be shared. It keeps
    the last `keep` checkpoints, and the one whose `metric` is lowest (or highest, with
    `best="max"`). A rank copies up to `window_mib` of its share of a checkpoint, to write in the
    background, and writes the rest before `save` returns.

    On the same number of ranks, each gets back what it saved. On another, an object that differed
    between the ranks is an InputError, unless its name is in `from_rank_0`: then all get rank 0's.

    Attributes:
        can_rescue: Whether `mark` has any effect. It takes `dpar.run -n` and a second rank, and
            becomes false if a mark finds state that no survivor would have.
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
        self._listening = self._closed = self._is_pausing = False
        self._keep, self._best = keep, best
        self._rescue: Rescue | None = None
        job = supervision.current
        is_kept = job is not None and job.ranks == comm.size > 1
        self.can_rescue = bool(self._group.check("looking for dpar.run", is_kept).low)

    def save(self, step: int, *, metric: float | None = None, **objects: Any) -> None:
        """Take the objects' state and the random state now, and finish in the background.

        An object is anything with `state_dict()` and `load_state_dict()`, or a dict of values.
        `step` is what `restore` will return, and `metric` ranks the checkpoint for `best`.
        """
        self._check_arguments(step, objects)
        self._finish_saving(f"saving step {step}")
        self._comm.on_rank_0("checking the checkpoints' folder", self._ready_to_write)
        wait_for_all()
        found = contents.collect(self._comm, _present(objects))
        if self._rescue is not None:
            self._rescue.note_differences(found, objects)
        save = self._pending.save = Save(self._comm.rank, self._store, int(step), _score(metric))
        save.start(self._comm, found, self._window)
        self._is_pausing = supervision.current is not None and supervision.current.wants_pause
        # A later step could be rescued, but not this one, which may be the best.
        is_marking = self._rescue is not None and self.can_rescue
        if is_marking and self._group.check("looking for a metric", metric is not None).high:
            self.wait()

    def mark(
        self,
        step: int,
        steady: Mapping[str, Any] | None = None,
        /,
        *,
        metric: float | None = None,
        **objects: Any,
    ) -> None:
        """Note what `save` would write now, so that a survivor can write it if the job fails.

        Call it at the end of every step. It copies what is small, and lasts until an optimizer
        among the `objects` begins its next step. Those in `steady`, by name, are read only at the
        first mark: they must stay alike on all ranks, and call `unmark` before you change one.
        """
        steady = _present(dict(steady or {}))
        self._check_arguments(step, {**objects, **steady})
        if self.can_rescue:
            self._rescue = self._rescue or self._start_rescue()
            self._rescue.mark(int(step), _score(metric), steady, _present(objects))
            self.can_rescue = not self._rescue.obstacle

    def unmark(self) -> None:
        """Drop the mark, before weights are changed other than by `step()`. Not collective."""
        if self._rescue is not None:
            self._rescue.withdraw()

    def restore(
        self,
        check: Callable[[dict[str, Any]], object] | None = None,
        /,
        *,
        best: bool = False,
        **objects: Any,
    ) -> int | None:
        """Load the newest whole checkpoint, or the best, into the objects and return its step.

        With no such checkpoint, change nothing and return None. Dicts are updated in place.
        `check` sees all the saved states by name before any is loaded, and may raise InputError.
        """
        self._finish_saving("restoring a checkpoint")
        self.unmark()
        reader = open_checkpoint(self._comm, self._store, _present(objects), best=best)
        if reader is None:
            return None
        wait_for_all()
        restoring.restore(self._comm, reader, check, _present(objects), self._from_rank_0)
        self._holds_another_run = False
        if not best:
            self._pending.saved_step = reader.step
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

        It is also true after a save, if dpar.run waits to start the job again on more hosts.
        """
        if not self._listening:
            stop_signals.catch_stop_signals()
            self._listening = True
        has_failed = self._pending.save is not None and self._pending.save.problem is not None
        was_lost = self._store is not None and self._store.lock.was_lost and not self._closed
        # One check carries the most urgent news of any rank, since this runs in every step.
        mine = _SIGNAL if stop_signals.received() else _PAUSE if self._is_pausing else 0
        mine = _TROUBLE if has_failed or was_lost else mine
        news = self._group.check("looking for a stop signal", mine).high
        if news == _PAUSE and supervision.current is not None:
            supervision.current.report_pause()
        if news != _TROUBLE:
            return bool(news)
        self.wait()
        self._comm.together("checking the checkpoints' folder", self.require_directory)
        return False  # It has passed. A signal will be seen at the next call.

    def wait(self) -> None:
        """Return once the last checkpoint is safe on the disk, or raise why it is not."""
        self._finish_saving("waiting for a checkpoint")

    def close(self) -> None:
        """Wait, then let other jobs use the directory."""
        try:
            self.wait()
        finally:
            self._stop_rescuing()
            self._release()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
            return
        if getattr(error, "on_every_rank", False):  # Such as drift: the state itself is in doubt.
            self._stop_rescuing()
        self._release()  # The other ranks may not be here.

    def _check_arguments(self, step: int, objects: Mapping[str, Any]) -> None:
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise ValueError(f"step must be an integer from 0 up, not {step!r}")
        if "best" in objects:
            raise ValueError("`best` is an option of restore(); save that object by another name")
        if self._closed:
            raise ValueError("this Checkpointer is closed")

    def _start_rescue(self) -> Rescue:
        """Collective."""
        comm, store = self._comm, self._store
        comm.on_rank_0("checking the checkpoints' folder", self._require_own_run)
        workspace: Any = comm.broadcast_object(store and store.lock.workspace)
        new_store = partial(Store, workspace.parent, self._keep, self._best)
        assert supervision.current is not None
        return Rescue(comm, supervision.current, workspace, new_store, self._pending)

    def _stop_rescuing(self) -> None:
        if self._rescue is not None:
            self._rescue.close()
            self._rescue = None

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
        if save is not None:
            self._pending.saved_step = save.step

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
