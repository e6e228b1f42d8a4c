"""Keeps two threads from using one communicator at once, which would mix their data.

Any thread may use a communicator, as autograd's do. Two checks find a clash. On one rank, a thread
cannot enter while another is inside. Between ranks, one's logging thread must not meet another's
training loop, so the ranks compare the names of their calling threads.
"""

import re
import threading
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from dpar.errors import JobError

FIX = "Make all its calls from one thread, or give each thread a communicator from comm.split(0)."
AUTOGRAD_THREAD = 0  # It works for whoever called backward(), so it may meet any other.


class Caller(NamedTuple):
    """The thread that is calling on one rank."""

    name: str  # Empty for one of autograd's.
    known_roles: set[str]  # Of the rank's threads that are running or have called.
    has_seen_a_clash: bool


class ThreadGuard:
    """A context manager that lets one thread at a time into a communicator, while that is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._roles: set[str] = set()
        self._has_seen_a_clash = False
        self._this_thread = threading.local()
        self.is_open = True

    def require_open(self) -> None:
        if not self.is_open:
            raise JobError("this communicator is closed. Create another, or close it later.")

    def __enter__(self) -> None:
        if not self.is_open:
            self.require_open()
        if not self._lock.acquire(False):
            self._has_seen_a_clash = True
            raise JobError(f"two threads are using one communicator at once. {FIX}")

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def caller_checksum(self) -> int:
        """A number for the calling thread's name. Only if the ranks' differ is `caller` needed."""
        try:
            return self._this_thread.checksum
        except AttributeError:
            name = _name_of_this_thread()
            self._roles.add(_role(name))
            self._this_thread.checksum = (
                zlib.crc32(ascii(name).encode()) if name else AUTOGRAD_THREAD
            )
            return self._this_thread.checksum

    def caller(self) -> Caller:
        running = {_role(thread.name) for thread in threading.enumerate()}
        return Caller(_name_of_this_thread(), running | self._roles, self._has_seen_a_clash)


def have_crossed(callers: Sequence[Caller]) -> bool:
    """Whether threads of different names, one from each rank, have met by mistake.

    They may rightly meet if they are workers of one pool, or if one, such as a server's, exists on
    only some ranks. That is no longer believed once a rank has seen two threads clash.
    """
    if any(caller.has_seen_a_clash for caller in callers):
        return True
    roles = {_role(caller.name) for caller in callers if caller.name}
    return len(roles) > 1 and all(roles <= caller.known_roles for caller in callers)


def _name_of_this_thread() -> str:
    name = threading.current_thread().name
    return "" if name.startswith("Dummy-") else name  # Python's word for a thread from C++.


def _role(name: str) -> str:
    """The name without the counters that Python adds, as in "Thread-3 (log)" and "asyncio_0"."""
    return re.sub(r"(?<=^Thread)-\d+|(?<=Executor)-\d+|_\d+$", "", name)
