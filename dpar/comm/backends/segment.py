"""One host's shared memory: a slot for each rank, and the barrier that hands slots over."""

import mmap
import os
import secrets
import threading
from contextlib import suppress

import numpy as np
from mpi4py import MPI

from dpar.comm.backends.base import HEADER, Header
from dpar.kernels.cpu import WINDOW_BYTES
from dpar.monitor.waiter import Wait

DIRECTORY = "/dev/shm"
SLOT_BYTES = WINDOW_BYTES
# Each rank's counter and two headers, on cache lines of their own.
_CONTROL_WORDS = 16


class Segment:
    """Ranks fill `outgoing()`, call `barrier()`, and read `incoming()` until their next barrier.

    The slots come in two sets that alternate, so a fast rank never overwrites what a slow one is
    still reading, and one barrier per hand-over is enough.
    """

    def __init__(self, memory: mmap.mmap, rank: int, size: int, wait: Wait) -> None:
        self.rank, self.size = rank, size
        self._wait = wait
        self._passed = 0
        control_bytes = 8 * _CONTROL_WORDS * size
        self._memory = memory
        self._counters = memoryview(memory)[:control_bytes].cast("q")[::_CONTROL_WORDS]
        self._header_starts = [
            range(first, control_bytes, 8 * _CONTROL_WORDS) for first in (8, 8 + HEADER.size)
        ]
        self._slots = np.frombuffer(memory, np.uint8, offset=control_bytes).reshape(2, size, -1)
        self._typed: dict[np.dtype, list[np.ndarray]] = {}
        self._fence = threading.Lock()
        self._fence.acquire()

    def outgoing(self, dtype: np.dtype) -> np.ndarray:
        return self._as(dtype)[(self._passed + 1) % 2]

    def incoming(self, dtype: np.dtype) -> np.ndarray:
        return self._as(dtype)[self._passed % 2]

    def barrier(self) -> None:
        # Python has no memory fence, but releasing and retaking a lock acts as one. x86 would keep
        # the order anyway; Arm would not.
        self._fence.release()
        self._fence.acquire()
        self._passed += 1
        self._counters[self.rank] = self._passed
        self._wait(self._all_arrived)
        self._fence.release()
        self._fence.acquire()

    def combine(self, header: Header) -> Header:
        starts = self._header_starts[self._passed % 2]
        HEADER.pack_into(self._memory, starts[self.rank], *header)
        self.barrier()
        headers = [HEADER.unpack_from(self._memory, start) for start in starts]
        return header if headers.count(header) == self.size else tuple(map(max, *headers))

    def _all_arrived(self) -> bool:
        return min(self._counters) >= self._passed

    def _as(self, dtype: np.dtype) -> list[np.ndarray]:
        if (sets := self._typed.get(dtype)) is None:
            sets = self._typed[dtype] = list(self._slots.view(dtype))
        return sets


def open_segment(host: MPI.Intracomm, wait: Wait) -> Segment:
    """Map a new segment on all the ranks of one host, or raise OSError on all of them."""
    nbytes = host.size * (8 * _CONTROL_WORDS + 2 * SLOT_BYTES)
    path = host.bcast(f"{DIRECTORY}/dpar-{secrets.token_hex(8)}")
    memory, problem = None, None
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            # Reserve the pages now: touching one that tmpfs cannot supply would be a SIGBUS.
            os.posix_fallocate(descriptor, 0, nbytes)
            memory = mmap.mmap(descriptor, nbytes)
        finally:
            os.close(descriptor)
        # Ranks in separate containers may each have a /dev/shm of their own.
        memory[8 * (host.rank * _CONTROL_WORDS + 15)] = 1
    except OSError as error:
        problem = f"{DIRECTORY} cannot hold {nbytes / 2**20:.0f} MiB ({error.strerror})"
    problems = [text for text in host.allgather(problem) if text]
    with suppress(OSError):
        os.unlink(path)
    if problems or memory is None:
        raise OSError(problems[0])
    if not all(memory[8 * (rank * _CONTROL_WORDS + 15)] for rank in range(host.size)):
        raise OSError(f"the ranks do not share one {DIRECTORY}")
    return Segment(memory, host.rank, host.size, wait)
