"""Tells a process that computes or reads from one that is blocked."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dpar.monitor.status import Activity
from dpar.util.processes import stat_of

# Progress bars, idle loader workers and dpar's own thread together stay well below these.
_BUSY_SHARE_OF_A_CORE = 0.1
_BUSY_BYTES_A_SECOND = 128 << 10


class ActivityMeter:
    """Compares the CPU clocks and the traffic of the process `pid` with their previous reading."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._counts: object = None
        self._processes: dict[int, tuple[float, int]] = {}
        self._read_at = 0.0

    def read(self, *, can_run_python: bool) -> Activity:
        """A blocked thread never wakes, so a main thread that does is at work, however little.

        That is not so while it only wakes to ask for the GIL. Other threads and child processes
        may just be polling, so they count if they compute, read or write.
        """
        if (stat := stat_of(self.pid)) is None or stat.state in "Tt":
            return Activity.SUSPENDED
        wake_ups = _read(self.pid, "status").partition(b"ctxt_switches")[2] if can_run_python else 0
        before, self._counts = self._counts, (wake_ups, stat.major_faults)
        return Activity.WORKING if self._counts != before or self._is_busy() else Activity.BLOCKED

    def _is_busy(self) -> bool:
        before, since = self._processes, self._read_at
        self._processes = {pid: (_cpu_s(pid), _bytes_moved(pid)) for pid in _family(self.pid)}
        self._read_at = time.monotonic()
        elapsed_s, used_s, moved = self._read_at - since, 0.0, 0
        for pid, (cpu_s, nbytes) in self._processes.items():
            earlier_s, earlier_bytes = before.get(pid, (0, 0))
            used_s += max(0, cpu_s - earlier_s)
            moved += max(0, nbytes - earlier_bytes)
        computes = used_s > _BUSY_SHARE_OF_A_CORE * elapsed_s
        return computes or moved > _BUSY_BYTES_A_SECOND * elapsed_s


def _bytes_moved(pid: int) -> int:
    return sum(map(int, _read(pid, "io").split()[1:4:2]))  # rchar and wchar


def _cpu_s(pid: int) -> float:
    with suppress(OSError):
        return time.clock_gettime(~pid << 3 | 2)  # This is how Linux numbers CPU clocks.
    return 0


def _family(pid: int) -> Iterator[int]:
    """`pid` and its descendants."""
    yield pid
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in _read(pid, f"task/{thread}/children").split():
                yield from _family(int(child))


def _read(pid: int, name: str) -> bytes:
    """Empty if the process has ended, or the kernel does not show that."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""
