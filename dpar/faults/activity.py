"""Tells a process that computes or reads from one that is blocked, by the CPU time it uses."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

# Watchdogs, progress bars and idle loader workers together stay well below this part of a core.
_BUSY_SHARE = 0.1


class Activity:
    """Compares this process's CPU clocks with their previous reading."""

    def __init__(self) -> None:
        self._threads: dict[int, float] = {}
        self._processes: dict[int, float] = {}
        self._processes_read_at = 0.0

    def is_working(self) -> bool:
        """Whether the program has run since the last call.

        A blocked thread uses no CPU time at all, so any at all counts for the program's own
        threads, and a slow read of many files is work. They may also be waiting for a library's
        threads or for child processes, which count if they are busy.
        """
        own = [each.native_id for each in threading.enumerate() if not each.daemon]
        before = self._threads
        self._threads = {each: _cpu_s(each, thread=True) for each in own if each is not None}
        return self._threads != before or self._helpers_are_busy()

    def _helpers_are_busy(self) -> bool:
        before, since = self._processes, self._processes_read_at
        self._processes = {pid: _cpu_s(pid, thread=False) for pid in _family(os.getpid())}
        self._processes_read_at = time.monotonic()
        used_s = sum(max(0, now - before.get(pid, 0)) for pid, now in self._processes.items())
        return used_s > _BUSY_SHARE * (self._processes_read_at - since)


def _cpu_s(task: int, *, thread: bool) -> float:
    """The CPU time of the thread or process with the kernel's id `task`, or 0 if it has ended."""
    # This is how Linux numbers CPU clocks. pthread_getcpuclockid may crash on an ended thread.
    clock = ~task << 3 | (6 if thread else 2)
    try:
        return time.clock_gettime(clock)
    except OSError:
        return 0


def _family(pid: int) -> Iterator[int]:
    """`pid` and its descendants."""
    yield pid
    children = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                children += file.read().split()
    for child in children:
        yield from _family(int(child))
