"""This process's Python stacks, for reports."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

_FRAMES_SHOWN = 20

_pausing = threading.RLock()
# Or a DataLoader's worker could start with the collector paused for good.
os.register_at_fork(
    before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release
)


class _Call(NamedTuple):
    module: str | None
    file: str
    line: int
    function: str


def look_at_threads() -> tuple[str, bool]:
    """Where each of the program's threads is, and whether one has stopped in a debugger like pdb.

    There are no lines of source, because they may be on the file server that blocks the job.
    """
    threads = _threads()
    text = "\n".join(f"{name}:\n{_format(calls)}" for name, calls in threads)
    return text, any(call.module == "bdb" for _, calls in threads for call in calls)


def _threads() -> list[tuple[str, list[_Call]]]:
    """The name and the calls of each thread that is not a daemon, the main one first."""
    stacks, named = _calls_by_thread(), []
    for thread in threading.enumerate():
        calls = stacks.pop(thread.ident or 0, None)
        # On a GPU, backward runs on one of autograd's threads, which `threading` calls a dummy.
        if calls is not None and (not thread.daemon or thread.name.startswith("Dummy-")):
            named.append((thread.name, calls))
    return named + [("A thread from C", calls) for calls in stacks.values()]


def _calls_by_thread() -> dict[int, list[_Call]]:
    with _collector_paused():
        frames = {key: list(traceback.walk_stack(f)) for key, f in sys._current_frames().items()}
    calls = {ident: [_describe(*each) for each in stack] for ident, stack in frames.items()}
    # This function's own frame is among them, and that cycle would keep the program's tensors.
    del frames
    return calls


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Makes it safe to touch the frames of other threads.

    Python 3.11 may collect garbage inside `sys._current_frames` and `frame.f_back`. If a finalizer
    then gives up the GIL, as a tensor's does, the other thread runs on, and Python crashes on a
    frame that is gone, or deadlocks. `gc.disable` would clash with the program's own calls of it.
    """
    with _pausing:
        threshold = gc.get_threshold()[0]
        try:
            gc.set_threshold(0)
            yield
        finally:
            if not gc.get_threshold()[0]:  # Unless the program has just set its own.
                gc.set_threshold(threshold)


def _describe(frame: FrameType, line: int) -> _Call:
    code = frame.f_code
    return _Call(frame.f_globals.get("__name__"), code.co_filename, line, code.co_name)


def _format(calls: list[_Call]) -> str:
    return "\n".join(
        f'  File "{call.file}", line {call.line}, in {call.function}'
        for call in reversed(calls[:_FRAMES_SHOWN])
    )
