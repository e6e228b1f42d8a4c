"""Device memory, its caching allocator, and the race detector.

Device addresses lie in pages that the host may not touch, so a host read is a segmentation fault.
The bytes live in a second mapping, at a fixed distance.
"""

import bisect
import ctypes
import mmap
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tests.simulated_gpu import counts, violations

CAPACITY = 8 << 30
_GRANULE = 512
_MAP_NORESERVE = 0x4000


def _reserve(protection):
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return call(None, ctypes.c_size_t(CAPACITY), protection, flags, -1, ctypes.c_long(0))


_BASE = _reserve(0)
TO_BACKING = _reserve(mmap.PROT_READ | mmap.PROT_WRITE) - _BASE


def is_on_device(address):
    return _BASE <= address < _BASE + CAPACITY


def contents(address, count, dtype=np.uint8):
    """The values at a host or device address, as the GPU sees them."""
    address += TO_BACKING * is_on_device(address)
    return np.frombuffer(
        (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype
    )


class Access(NamedTuple):
    start: int
    end: int
    writes: bool
    stream: object
    position: int
    launch: object
    tenant: int

    def __str__(self):
        return f"{'write' if self.writes else 'read'} on {self.stream} by {self.launch}"


class _Home(NamedTuple):
    """Which allocations may take a freed block."""

    stream: object
    library: str
    pool: object  # A graph's, which keeps its memory even after the tensors have gone.
    size: int


class Block:
    """An allocation. It keeps its history when it is reused, which shows a reuse that is early."""

    def __init__(self, start, size, home=None):
        self.start, self.size, self.home = start, size, home
        self.used = size
        self.tenant = 0
        self.history = []
        self.recorded_streams = set()
        self.uploaded = None

    def is_busy_elsewhere(self):
        return not all(self.home.stream.comes_after(a.stream, a.position) for a in self.history)

    def touch(self, start, end, writes, stream, launch):
        new = Access(start, end, writes, stream, stream.queued + 1, launch, self.tenant)
        kept = [new]
        for old in self.history:
            if old.stream.known_to_host >= old.position:
                continue
            if old.stream is stream or stream.comes_after(old.stream, old.position):
                if start <= old.start and old.end <= end and writes >= old.writes:
                    continue  # Whatever races with the old access races with the new one too.
            elif (writes or old.writes) and old.start < end and start < old.end:
                reuse = "\nThe memory was freed and reused in between." * (old.tenant != new.tenant)
                violations.report(f"a race: nothing orders\n  the {old}\n  the {new}{reuse}")
            kept.append(old)
        self.history = kept


_blocks, _starts = [], []
_host_memory = Block(0, 1 << 63)
_free = defaultdict(list)
_held_back = []
_freed_while_busy = []
_replays = []


def allocate(nbytes, stream, library):
    """As in torch and CuPy, a block is reused at once, but only on the stream that it came from."""
    for entry in [entry for entry in _held_back if all(p.is_known_to_host for p in entry[1])]:
        _held_back.remove(entry)
        _free[entry[0].home].append(entry[0])
    size = _rounded(nbytes)
    pool = stream.capture.pool if stream.capture and library == "torch" else None
    home = _Home(stream, library, pool, size)
    block = _take_busy_block(home) or (_free[home].pop() if _free[home] else _new_block(size, home))
    block.used, block.uploaded = nbytes, None
    block.tenant += 1
    counts.add_memory(size)
    return block


def _rounded(nbytes):
    return -(-nbytes // _GRANULE) * _GRANULE


def _take_busy_block(home):
    """Real allocators split blocks, so the worst choice is any large one that is still in use."""
    for block in list(_freed_while_busy):
        if not block.is_busy_elsewhere():
            _freed_while_busy.remove(block)
            _free[block.home].append(block)
        elif block.size >= home.size and block.home == home._replace(size=block.size):
            _freed_while_busy.remove(block)
            return block
    return None


def _new_block(size, home):
    start = _blocks[-1].start + _blocks[-1].size if _blocks else _BASE
    if not is_on_device(start + size):
        raise MemoryError("the simulated GPU is out of memory")
    contents(start, size)[:] = 0xFF  # NaN in every format, so that reading unset memory shows.
    _blocks.append(Block(start, size, home))
    _starts.append(start)
    return _blocks[-1]


def free(address):
    block = block_at(address)
    counts.add_memory(-_rounded(block.used))
    block.used = 0
    if others := block.recorded_streams - {block.home.stream}:
        _held_back.append((block, [stream.point() for stream in others]))
    elif block.is_busy_elsewhere():
        _freed_while_busy.append(block)
    else:
        _free[block.home].append(block)
    block.recorded_streams = set()


def block_at(address):
    return _blocks[bisect.bisect_right(_starts, address) - 1]


@contextmanager
def in_a_replay():
    _replays.append(None)
    try:
        yield
    finally:
        _replays.pop()


def touch(start, end, writes, stream, launch):
    """Note that the next work on `stream` uses these bytes."""
    if start == end:
        return
    if not is_on_device(start):
        if not launch.is_copy:
            violations.report(f"{start:#x} is a host address, but was given to {launch}")
        return _host_memory.touch(start, end, writes, stream, launch)
    block = block_at(start)
    if end > block.start + (block.size if _replays and block.home.pool else block.used):
        place = "past the end of an allocation" if block.used else "memory that was freed"
        violations.report(f"an illegal access, to {place}, by {launch}")
    if block.home.stream.device != stream.device and not launch.is_copy:
        violations.report(
            f"memory of GPU {block.home.stream.device} is used on GPU {stream.device} by {launch}"
        )
    block.touch(start, end, writes, stream, launch)
