"""Keeps two threads from using one communicator at once, which would mix their data.

Any thread may use a communicator, as autograd's do. Two checks find a clash. On one rank, a thread
cannot enter while another is inside. Between ranks, one's logging thread must not meet another's
training loop, so the ranks compare the names of their calling threads.
"""

import re
import threading
import zlib
from collections.abc import Sequence

from dpar.errors import JobError

FIX = "Make all its calls from one thread, or give each thread a communicator from comm.split(0)."
ANY_THREAD = 0


class ThreadGuard:
    """A context manager that lets one thread at a time into a communicator, while that is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callers: set[str] = set()
        self._this_thread = threading.local()
        self.is_open = True

    def __enter__(self) -> None:
        if not self.is_open:
            raise JobError("this communicator is closed. Create another, or close it later.")
        if not self._lock.acquire(blocking=False):
            self.identify_caller()
            raise JobError(f"two threads are using one communicator at once. {FIX}")

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def identify_caller(self) -> int:
        """A number for the calling thread, which its twin on another rank gets too."""
        try:
            return self._this_thread.number
        except AttributeError:
            role, self._this_thread.number = _role(threading.current_thread().name)
            self._callers.add(role)
            return self._this_thread.number

    def describe(self) -> tuple[str, set[str]]:
        """The calling thread's role, and those of all threads that run or have called."""
        running = {_role(thread.name)[0] for thread in threading.enumerate()}
        return _role(threading.current_thread().name)[0], running | self._callers


def have_crossed(descriptions: Sequence[tuple[str, set[str]]]) -> bool:
    """Whether the ranks' callers differ though every rank has them all.

    A thread that only one rank has, such as a server's, may rightly meet the others' main thread.
    """
    callers = {caller for caller, _ in descriptions if caller}
    return len(callers) > 1 and all(callers <= known for _, known in descriptions)


def _role(name: str) -> tuple[str, int]:
    if name.startswith("Dummy-"):  # One of autograd's, working for whoever called backward().
        return "", ANY_THREAD
    role = re.sub(r"_\d+$", "", name)  # A pool gives a task to any of its workers.
    return role, zlib.crc32(role.encode(errors="replace"))
