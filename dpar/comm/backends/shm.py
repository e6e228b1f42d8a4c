"""Collectives inside one host, streamed through shared memory in cache-sized pieces."""

from collections.abc import Iterator, Sequence

import numpy as np

from dpar.comm.arrays import BYTE, Buffer
from dpar.comm.backends.base import reduce_rows
from dpar.comm.backends.segment import SLOT_BYTES, Segment
from dpar.kernels.cpu import CpuKernels

# Up to this size, every rank adding up all the slots is quicker than a second barrier.
_SMALL_BYTES = 16 << 10


class ShmBackend:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._rank, self._size = segment.rank, segment.size
        self._scratch = np.empty(SLOT_BYTES, BYTE)
        self.exchange = segment.exchange

    def allreduce(self, buffer: Buffer, op: str) -> None:
        for piece in _pieces(buffer.host()):
            self._segment.outgoing(piece.dtype)[self._rank, : len(piece)] = piece
            result = self._reduce_slots(op, piece)
            if result is not piece:
                piece[:] = result

    def broadcast(self, buffer: Buffer, root: int) -> None:
        segment = self._segment
        for piece in _pieces(buffer.host().view(BYTE)):
            if self._rank == root:
                segment.outgoing(BYTE)[root, : len(piece)] = piece
            segment.barrier()
            if self._rank != root:
                piece[:] = segment.incoming(BYTE)[root, : len(piece)]

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        segment, start = self._segment, 0
        target = everyones.host().view(BYTE).reshape(self._size, mine.nbytes)
        for piece in _pieces(mine.host().view(BYTE)):
            segment.outgoing(BYTE)[self._rank, : len(piece)] = piece
            segment.barrier()
            target[:, start : start + len(piece)] = segment.incoming(BYTE)[:, : len(piece)]
            start += len(piece)

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None:
        segment, dtype, target = self._segment, mine.dtype, mine.host()
        source = whole.host().reshape(self._size, len(target))
        step = SLOT_BYTES // dtype.itemsize // self._size
        for start in range(0, len(target), step):
            block = source[:, start : start + step]
            width = block.shape[1]
            segment.outgoing(dtype)[self._rank, : block.size].reshape(block.shape)[:] = block
            segment.barrier()
            rows = segment.incoming(dtype)[:, self._rank * width : (self._rank + 1) * width]
            reduce_rows(rows, op, target[start : start + width])

    def allreduce_packed(
        self, kernels: CpuKernels, sources: Sequence[int], targets: Sequence[int], scale: float
    ) -> None:
        """Gather, sum and scatter with the slots as the flat buffer, a window at a time."""
        dtype = kernels.flat_dtype
        scratch = self._scratch.view(dtype)
        with np.errstate(all="ignore"):
            for index, window in enumerate(kernels.windows):
                slot = self._segment.outgoing(dtype)[self._rank, : len(window)]
                kernels.gather_window(sources, index, slot, scale)
                total = self._reduce_slots("sum", scratch[: len(window)])
                kernels.scatter_window(targets, index, total)

    def allgather_packed(
        self, kernels: Sequence[CpuKernels], addresses: Sequence[Sequence[int]]
    ) -> None:
        """Copy each rank's tensors over the other ranks' copies, a window at a time."""
        segment, dtype = self._segment, kernels[0].flat_dtype
        mine = kernels[self._rank]
        for index in range(max(len(each.windows) for each in kernels)):
            if index < len(mine.windows):
                slot = segment.outgoing(dtype)[self._rank, : len(mine.windows[index])]
                mine.gather_window(addresses[self._rank], index, slot)
            segment.barrier()
            for rank, theirs in enumerate(kernels):
                if rank != self._rank and index < len(theirs.windows):
                    slot = segment.incoming(dtype)[rank, : len(theirs.windows[index])]
                    theirs.scatter_window(addresses[rank], index, slot)

    def _reduce_slots(self, op: str, spare: np.ndarray) -> np.ndarray:
        """Combine what the ranks have put in their slots. The result may be `spare`."""
        segment, dtype, length = self._segment, spare.dtype, len(spare)
        segment.barrier()
        if self._size <= 2 or spare.nbytes <= _SMALL_BYTES:
            reduce_rows(segment.incoming(dtype)[:, :length], op, spare)
            return spare
        mine = slice(length * self._rank // self._size, length * (self._rank + 1) // self._size)
        reduce_rows(segment.incoming(dtype)[:, mine], op, segment.outgoing(dtype)[0, mine])
        segment.barrier()
        return segment.incoming(dtype)[0, :length]


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    step = SLOT_BYTES // array.itemsize
    return (array[start : start + step] for start in range(0, len(array), step))
