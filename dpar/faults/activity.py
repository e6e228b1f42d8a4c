"""Tells a process that computes or reads from one that is blocked."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

# Watchdogs, progress bars and idle loader workers together stay well below this part of a core.
_BUSY_SHARE = 0.1
# Reading the figures below counts as reading too, but stays well below this.
_BUSY_BYTES_A_SECOND = 128 << 10


class Activity:
    """Compares this process's CPU clocks and traffic with their previous reading."""

    def __init__(self) -> None:
        self._main_thread_s = 0.0
        self._processes: dict[int, tuple[float, int]] = {}
        self._processes_read_at = 0.0

    def is_working(self) -> bool:
        """Whether the program has run since the last call.

        A blocked thread uses no CPU time at all, so any at all counts for the main thread, and a
        slow read of many files is work. It may also be waiting for other threads or for child
        processes. Some of those only poll, so they count if they compute, read or write.
        """
        main_thread, before = threading.main_thread().native_id or 0, self._main_thread_s
        self._main_thread_s = _cpu_s(main_thread, thread=True)
        return self._main_thread_s != before or self._helpers_are_busy()

    def _helpers_are_busy(self) -> bool:
        before, since = self._processes, self._processes_read_at
        self._processes = {
            pid: (_cpu_s(pid, thread=False), _bytes_moved(pid)) for pid in _family(os.getpid())
        }
        self._processes_read_at = time.monotonic()
        elapsed_s, used_s, moved = self._processes_read_at - since, 0.0, 0
        for pid, (cpu_s, nbytes) in self._processes.items():
            earlier_s, earlier_bytes = before.get(pid, (0, 0))
            used_s += max(0, cpu_s - earlier_s)
            moved += max(0, nbytes - earlier_bytes)
        return used_s > _BUSY_SHARE * elapsed_s or moved > _BUSY_BYTES_A_SECOND * elapsed_s


def _bytes_moved(pid: int) -> int:
    """What the process has read and written, or 0 if that cannot be seen."""
    with suppress(OSError), open(f"/proc/{pid}/io", "rb") as file:
        words = file.read().split()
        return sum(map(int, words[1:4:2]))  # rchar and wchar
    return 0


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
