"""Plain MPI: the reference back end, and the link between hosts for `shm`."""

from collections.abc import Iterator

import numpy as np
from mpi4py import MPI

from dpar.comm.arrays import BYTE, Buffer
from dpar.comm.backends.base import HEADER, Header, reduce_rows
from dpar.monitor.waiter import Wait

# MPI 3 counts in 32 bits, and libraries allocate scratch space as large as a message.
PIECE_BYTES = 16 << 20


class MpiBackend:
    """Every call is non-blocking and polled, so that a waiting rank can sleep and time out."""

    def __init__(self, comm: MPI.Intracomm, wait: Wait) -> None:
        self._comm = comm
        self._size = comm.size
        self._wait = wait
        self._scratch = np.empty(0, BYTE)
        self._header = memoryview(bytearray(HEADER.size)).cast("q")

    def combine(self, header: Header) -> Header:
        HEADER.pack_into(self._header, 0, *header)
        self._wait(self._comm.Iallreduce(MPI.IN_PLACE, self._header, MPI.MAX).Test)
        return HEADER.unpack(self._header)

    def allreduce(self, buffer: Buffer, op: str) -> None:
        # MPI has no portable 16-bit floats, and its max and min treat NaN differently on each rank.
        native = op == "sum" and buffer.dtype.kind in "iufc" and buffer.dtype.itemsize >= 4
        array = buffer.host()
        for part in _pieces(len(array), array.itemsize):
            if native:
                self._wait(self._comm.Iallreduce(MPI.IN_PLACE, array[part], MPI.SUM).Test)
            else:
                self._allreduce_in_numpy(array[part], op)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        array = buffer.host().view(BYTE)
        for part in _pieces(len(array), 1):
            self._wait(self._comm.Ibcast(array[part], root).Test)

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        source = mine.host().view(BYTE)
        target = everyones.host().view(BYTE).reshape(self._size, len(source))
        if target.nbytes <= PIECE_BYTES:
            in_place = mine.address == everyones.address + self._comm.rank * mine.nbytes
            self._wait(self._comm.Iallgather(MPI.IN_PLACE if in_place else source, target).Test)
            return
        for part in _pieces(len(source), self._size):
            (rows,) = self._rows(1, len(source[part]), BYTE)
            self._wait(self._comm.Iallgather(source[part], rows).Test)
            target[:, part] = rows

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None:
        target = mine.host()
        source = whole.host().reshape(self._size, len(target))
        for part in _pieces(len(target), self._size * target.itemsize):
            outgoing, incoming = self._rows(2, len(target[part]), target.dtype)
            outgoing[:] = source[:, part]
            self._wait(self._comm.Ialltoall(outgoing.view(BYTE), incoming.view(BYTE)).Test)
            reduce_rows(incoming, op, target[part])

    def _allreduce_in_numpy(self, array: np.ndarray, op: str) -> None:
        outgoing, incoming = self._rows(2, -(-len(array) // self._size), array.dtype)
        padded = outgoing.reshape(-1)
        padded[: len(array)] = array
        self._wait(self._comm.Ialltoall(outgoing.view(BYTE), incoming.view(BYTE)).Test)
        reduce_rows(incoming, op, outgoing[self._comm.rank])
        self._wait(self._comm.Iallgather(MPI.IN_PLACE, outgoing.view(BYTE)).Test)
        array[:] = padded[: len(array)]

    def _rows(self, tables: int, columns: int, dtype: np.dtype) -> np.ndarray:
        nbytes = tables * self._size * columns * dtype.itemsize
        if len(self._scratch) < nbytes:
            self._scratch = np.zeros(nbytes, BYTE)
        return self._scratch[:nbytes].view(dtype).reshape(tables, self._size, columns)


def _pieces(length: int, bytes_each: int) -> Iterator[slice]:
    step = max(1, PIECE_BYTES // bytes_each)
    return (slice(start, start + step) for start in range(0, length, step))
