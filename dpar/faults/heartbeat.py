"""Ends a rank that is blocked while it holds the GIL, when none of its threads can.

That is what a memory-mapped file on a dead server does. A sentinel listens for this rank's beats,
and acts when they stop.
"""

import faulthandler
import fcntl
import os
import signal
import struct
import threading
from contextlib import suppress

from dpar.faults.journal import Journal
from dpar.faults.start_up import start_sentinel

_STACKS_SIGNAL = signal.SIGRTMAX - 2
# From fcntl(2). Python has no names for them.
_F_SETOWN_EX, _F_OWNER_TID = 15, 0


class Heartbeat:
    """The rank's end of the pipe to its sentinel. `thread` is the one that will call `beat`."""

    def __init__(self, journal: Journal, thread: threading.Thread) -> None:
        # This handler needs no GIL, but the thread that runs it must not be the blocked one.
        faulthandler.register(_STACKS_SIGNAL, file=2)
        triggers = [_trigger(number, thread) for number in (_STACKS_SIGNAL, signal.SIGKILL)]
        shared = [journal.descriptor, *triggers]
        self._sentinel = start_sentinel(
            "watch_heartbeat", os.getpid(), journal.name, *shared, keep=shared
        )
        assert self._sentinel.stdin is not None
        self._pipe = self._sentinel.stdin.fileno()
        os.set_blocking(self._pipe, False)

    def beat(self, limit_s: float) -> None:
        """Have this rank ended if it is blocked for `limit_s` before the next beat."""
        with suppress(OSError):
            os.write(self._pipe, f"{limit_s}\n".encode())


def _trigger(number: int, thread: threading.Thread) -> int:
    """A descriptor that raises the signal `number` in `thread` when it is written to.

    Unlike a process id, it can never come to mean another process. Both ends of the pipe stay open
    here, because closing one would raise the signal too.
    """
    reading, writing = os.pipe()
    fcntl.fcntl(reading, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, thread.native_id))
    fcntl.fcntl(reading, fcntl.F_SETSIG, number)
    fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
    return writing
