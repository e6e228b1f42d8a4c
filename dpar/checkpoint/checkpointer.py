"""dpar.Checkpointer."""

import atexit
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch

from dpar.checkpoint import random_state, rank_state
from dpar.checkpoint.encoding import Encoder, decode
from dpar.checkpoint.format import Contents
from dpar.checkpoint.store import Store
from dpar.communicator import Communicator, group_of
from dpar.errors import InputError, JobError
from dpar.faults import stop_signals
from dpar.nn.replicas import load_optimizer_state
from dpar.util.text import say


class Checkpointer:
    """Saves and restores a job, at any number of ranks. Every rank calls every method.

    Only rank 0 touches `directory`, so it need not be shared. It keeps the last `keep`
    checkpoints, and the one whose `metric` is lowest (or highest, with `best="max"`).
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        comm: Communicator,
        *,
        keep: int = 3,
        best: Literal["min", "max"] = "min",
    ) -> None:
        if not (isinstance(keep, int) and keep >= 1):
            raise ValueError(f"keep must be 1 or more, not {keep!r}")
        if best not in ("min", "max"):
            raise ValueError(f'best must be "min" or "max", not {best!r}')
        self._comm, self._group = comm, group_of(comm)
        self._store = self._comm.on_rank_0(
            "opening checkpoints", lambda: Store(Path(directory).absolute(), keep, best)
        )
        self._holds_another_run = bool(self._store and self._store.checkpoints())
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._listening = self._closed = False
        atexit.register(self._report_unseen_failure)

    def save(self, step: int, *, metric: float | None = None, **objects: Any) -> None:
        """Copy the objects' state and the random state now, and write them in the background.

        An object is anything with `state_dict()` and `load_state_dict()`, or a dict of values.
        `step` is what `restore` will return, and `metric` ranks the checkpoint for `best`.
        """
        if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
            raise ValueError(f"step must be an integer from 0 up, not {step!r}")
        if "best" in objects:
            raise ValueError("`best` is an option of restore(); save that object by another name")
        if self._closed:
            raise ValueError("this Checkpointer is closed")
        self._comm.on_rank_0(f"saving step {step}", self._ready_to_write)
        # On every rank, because a sharded optimizer gathers its state.
        states = {name: _state_of(name, each) for name, each in objects.items() if each is not None}
        generators = random_state.gather(self._comm)
        buffers = rank_state.gather(self._comm, objects, states)
        if self._store is None:
            return
        encoder = Encoder()
        state = {
            "objects": {name: encoder.encode(each, name) for name, each in states.items()},
            "random": encoder.encode(generators, "random"),
        }
        if buffers:
            state["ranks"] = encoder.encode(buffers, "ranks")
        score = None if metric is None or not math.isfinite(metric) else float(metric)
        contents = Contents(int(step), score, state, encoder.tensors)
        self._writer = threading.Thread(
            target=self._write, args=(self._store, contents), name="dpar-checkpoint"
        )
        self._writer.start()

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
        contents = self._load(best)
        if contents is None:
            return None
        states = {
            name: decode(state, contents.tensors)
            for name, state in contents.state["objects"].items()
        }

        def load() -> None:
            if check is not None:
                check(states)
            targets = {name: each for name, each in objects.items() if each is not None}
            buffers = decode(contents.state.get("ranks", []), contents.tensors)
            rank_state.restore(self._comm, buffers, states, targets)
            _load_states(targets, states)

        self._comm.together(f"restoring step {contents.step}", load)
        random_state.restore(self._comm, decode(contents.state["random"], contents.tensors))
        self._holds_another_run = False
        self._comm.set_step(contents.step + 1)
        return contents.step

    @staticmethod
    def require_savable(**objects: Any) -> None:
        """Raise now the TypeError that `save` would raise for these objects. It writes nothing."""
        for name, each in objects.items():
            if each is not None:
                Encoder().encode(_state_of(name, each), name)

    def stop_requested(self) -> bool:
        """Whether any rank has had SIGTERM or SIGUSR1. The first call starts catching them."""
        if not self._listening:
            stop_signals.catch_stop_signals()
            self._listening = True
        if self._failure is not None:
            self._finish_writing()
        return self._group.check("looking for a stop signal", stop_signals.received()).high > 0

    def wait(self) -> None:
        """Return once the last checkpoint is safe on the disk, or raise why it is not."""
        self._comm.on_rank_0("waiting for a checkpoint", self._finish_writing)

    def close(self) -> None:
        """Wait, then let other jobs use the directory."""
        try:
            self.wait()
        finally:
            self._release()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # The other ranks may not be here.
            self._release()

    def _load(self, best: bool) -> Contents | None:
        def read() -> Contents | None:
            self._finish_writing()
            return self._store.load(best=best) if self._store else None

        contents, outline = self._comm.on_rank_0("reading a checkpoint", read), None
        if contents is not None:
            forms = {name: (each.shape, each.dtype) for name, each in contents.tensors.items()}
            outline = contents._replace(tensors={}), forms
        if (outline := self._comm.broadcast_object(outline)) is None:
            return None
        if contents is None:
            contents, forms = outline
            for name, (shape, dtype) in forms.items():
                contents.tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        for name in outline[1]:
            self._comm.broadcast(contents.tensors[name].view(-1).view(torch.uint8))
        return contents

    def _ready_to_write(self) -> None:
        self._finish_writing()
        if self._holds_another_run and self._store is not None:
            raise InputError(
                f"{self._store.directory} holds checkpoints of an earlier run, which saving would "
                "in time delete. Call restore() first to go on from them, or use another directory."
            )

    def _write(self, store: Store, contents: Contents) -> None:
        try:
            store.add(contents)
        except Exception as error:
            self._failure = error

    def _finish_writing(self) -> None:
        if self._writer is not None:
            self._writer.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _release(self) -> None:
        self._closed = True
        if self._writer is not None:
            self._writer.join()
        if self._store is not None:
            self._store.close()

    def _report_unseen_failure(self) -> None:
        if self._failure is not None:
            say(str(self._failure))
            os._exit(1)  # An exit handler has no other way to fail the job.


def _state_of(name: str, target: Any) -> Any:
    if isinstance(target, dict):
        return target
    if not hasattr(target, "state_dict"):
        raise TypeError(f"{name} has no state_dict(); put plain values in a dict")
    return target.state_dict()


def _load_states(objects: dict[str, Any], states: dict[str, Any]) -> None:
    if missing := [name for name in objects if name not in states]:
        raise InputError(
            f"the checkpoint holds no {missing[0]!r}, only {', '.join(map(repr, states))}. "
            "Restore under the names that were saved."
        )
    # A scheduler may set the learning rate as it loads, so it must come after its optimizer.
    for name in sorted(objects, key=lambda name: hasattr(objects[name], "optimizer")):
        if isinstance(objects[name], dict):
            objects[name].update(states[name])
            continue
        try:
            if isinstance(objects[name], torch.optim.Optimizer):
                load_optimizer_state(objects[name], states[name])
            else:
                objects[name].load_state_dict(states[name])
        except (InputError, JobError):
            raise
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"the checkpoint's {name!r} does not fit this job's: {error}\n"
                "Build it as it was saved, or start a new run in another directory."
            ) from None
