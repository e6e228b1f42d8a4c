"""Buckets: tensors that are packed into one flat buffer, so that they travel as one message."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dpar.comm.arrays import BYTE, Buffer, buffer_of
from dpar.comm.backends.base import Backend
from dpar.comm.group import Group
from dpar.kernels.choose import Kernels, chunking, kernels_for
from dpar.kernels.cpu import CpuKernels
from dpar.kernels.table import DTYPES, SegmentTable, Span

if TYPE_CHECKING:
    from dpar.comm.backends.shm import ShmBackend

Stream = Any  # CuPy's, or None for host memory.


class Flat:
    """The memory that buckets are packed into. Past its `capacity` in bytes, they take turns."""

    def __init__(self, group: Group, gpu: int | None, capacity: int | None = None) -> None:
        self._gpu, self.capacity = None if gpu is None else group.gpu_at(gpu), capacity
        self._nbytes = self._next = self.address = 0
        self.is_shared = False  # Whether buckets, or the windows of one, do take turns.
        self._owner: object = None  # Keeps the memory allocated.

    def place(self, nbytes: int) -> range:
        """The bytes of the next bucket: after the last one's, or else at the start again."""
        start = self._next
        if self.capacity is not None and start + nbytes > self.capacity:
            start, self.is_shared = 0, True
        self._next = -(-(start + nbytes) // 256) * 256
        self._nbytes = max(self._nbytes, start + nbytes)
        return range(start, start + nbytes)

    def allocate(self) -> None:
        """Once, when a bucket is first packed, which in shared memory is never."""
        if self._owner is None and self._gpu is None:
            self._owner = np.zeros(self._nbytes, BYTE)
            self.address = buffer_of(self._owner).address
        elif self._owner is None and self._gpu is not None:
            buffer, self._owner = self._gpu.zeros(self._nbytes, BYTE)
            self.address = buffer.address


class Bucket:
    """The layout of some tensors of one device in a flat buffer, and the collective that they take.

    This one leaves the mean on every rank. shards.py has the two for sharded optimizers.

    It knows the tensors' sizes and dtypes, but not their addresses, which change from step to step.
    So `pack` and `unpack` take an address for each, with 0 for a missing one.
    """

    def __init__(
        self,
        group: Group,
        tensors: Mapping[int, Buffer],
        dtype: np.dtype,
        flat: Flat | None = None,
        parts: Sequence[Sequence[Span]] | None = None,
    ) -> None:
        """`tensors` are keyed by the caller's own indices, and travel as `dtype`."""
        self._group, self._dtype, self.indices = group, dtype, list(tensors)
        self.gpu = tensors[self.indices[0]].gpu
        self.flat = flat or Flat(group, self.gpu)
        # Dividing before the sum, rather than after it, keeps the sum in range.
        self._scale = 1 / group.size
        self.table = table = self._make_table(list(tensors.values()), parts)
        # One that is larger than the flat buffer passes through it a window at a time.
        self.is_windowed = self.gpu is not None and table.windows > 1
        self.flat.is_shared |= self.is_windowed
        elements = len(table.window(0)) if self.is_windowed else table.flat_elements
        self.memory = self.flat.place(elements * dtype.itemsize)
        self.done: Any = None  # On a GPU, the event that follows its transfer in the background.

    def shares_memory_with(self, other: "Bucket") -> bool:
        mine, theirs = self.memory, other.memory
        return self.flat is other.flat and mine.start < theirs.stop and theirs.start < mine.stop

    def pack(self, sources: Sequence[int], stream: Stream, window: int | None = None) -> Buffer:
        """Fill the flat buffer with what this rank sends, or one window of it, and return that."""
        flat = self._buffer(window)
        self._kernels.memcpy_gather(sources, flat.address, self._scale, window, stream)
        return flat

    def transfer(self, flat: Buffer, backend: Backend) -> None:
        """Run the collective on what `pack` returned, in place."""
        backend.allreduce(flat, "sum")

    def unpack(self, targets: Sequence[int], stream: Stream, window: int | None = None) -> None:
        """Copy what arrived into the tensors at `targets`."""
        self._kernels.memcpy_scatter(targets, self._buffer(window).address, 1.0, window, stream)

    def through(self, shm: "ShmBackend", sources: Sequence[int], targets: Sequence[int]) -> None:
        """All three at once, with the shared slots as the flat buffer."""
        shm.allreduce_packed(cast(CpuKernels, self._kernels), sources, targets, self._scale)

    @cached_property
    def _kernels(self) -> Kernels:
        return kernels_for(self.table, self._dtype, on_gpu=self.gpu is not None)

    def _make_table(
        self, tensors: list[Buffer], parts: Sequence[Sequence[Span]] | None
    ) -> SegmentTable:
        counts, dtypes = [each.elements for each in tensors], [each.dtype for each in tensors]
        options = chunking(self._dtype, on_gpu=self.gpu is not None)
        if self.gpu is None and parts is not None and self._group.shm is not None:
            options["chunk_elements"] //= self._parts_in_a_slot()
        elif self.gpu is not None or parts is not None:
            # With one chunk of each part in a window, this table counts the rows of chunks.
            table = SegmentTable(counts, dtypes, parts=parts, **options)
            rows = most = max(1, table.windows)
            if (capacity := self.flat.capacity) and table.flat_elements:
                most = max(1, capacity // (len(table.window(0)) * self._dtype.itemsize))
            # Windows of equal size, since a short last one would be all latency.
            options["chunks_a_window"] = -(-rows // -(-rows // most))
        return SegmentTable(counts, dtypes, parts=parts, **options)

    def _parts_in_a_slot(self) -> int:
        """How many parts' windows a rank puts into shared memory at once."""
        return 1

    def _buffer(self, window: int | None) -> Buffer:
        elements = self.table.flat_elements if window is None else len(self.table.window(window))
        return Buffer(self.flat.address + self.memory.start, elements, self._dtype, self.gpu)


def wire_dtype_for(tensors: Mapping[int, Buffer], chosen: np.dtype | None = None) -> np.dtype:
    """Gradients travel as `chosen`, or else as float32, or as float64 if any of them is."""
    dtypes = {each.dtype for each in tensors.values()}
    if unsupported := dtypes.difference(DTYPES):
        raise TypeError(f"gradients must be fp16, bf16, fp32 or fp64, not {unsupported.pop()}")
    if chosen is not None:
        return chosen
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
