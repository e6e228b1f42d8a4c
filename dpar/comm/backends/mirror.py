"""The host side of a communicator while a CUDA graph is being captured."""

import zlib

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Header
from dpar.errors import JobError

_NOT_ON_GPU = "a graph cannot hold a collective on host memory"


class MirrorBackend:
    """Answers as if each of `size` ranks had said what this one says.

    So no rank waits for another, and a capture may fail anywhere on any rank. The answers were
    right if the ranks end with the same `checksum`.
    """

    def __init__(self, size: int) -> None:
        self._size, self.checksum = size, 0
        self.buckets: set[object] = set()  # Those whose memory the graph points at.

    def combine(self, header: Header) -> Header:
        self.checksum = zlib.crc32(repr(header).encode(), self.checksum)
        return header

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        self.checksum = zlib.crc32(mine.host().tobytes(), self.checksum)
        everyones.host().reshape(self._size, -1)[:] = mine.host()

    def allreduce(self, buffer: Buffer, op: str) -> None:
        if op not in ("max", "min"):
            raise JobError(_NOT_ON_GPU)
        self.checksum = zlib.crc32(buffer.host().tobytes(), self.checksum)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        raise JobError(_NOT_ON_GPU)

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None:
        raise JobError(_NOT_ON_GPU)
