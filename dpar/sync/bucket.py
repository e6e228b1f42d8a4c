"""Buckets: tensors that are packed into one flat buffer, so that they travel as one message."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from dpar.comm.arrays import BYTE, Buffer, buffer_of
from dpar.comm.backends.base import Backend
from dpar.comm.group import Group
from dpar.kernels.choose import Kernels, chunking, kernels_for
from dpar.kernels.cpu import CpuKernels
from dpar.kernels.table import DTYPES, SegmentTable, Span

if TYPE_CHECKING:
    from dpar.comm.backends.shm import ShmBackend


class Flat:
    """The memory that buckets are packed into. It is allocated when it is first asked for."""

    def __init__(self, group: Group, gpu: int | None, window_bytes: int | None = None) -> None:
        """With `window_bytes`, GPU buckets share it, and pass through a window at a time."""
        self._group, self._gpu, self.window_bytes = group, gpu, window_bytes
        self._nbytes = 0
        self._address: int | None = None
        self._owner: object = None  # Keeps the memory allocated.

    def reserve(self, nbytes: int) -> None:
        assert self._address is None
        self._nbytes = max(self._nbytes, nbytes)

    def address(self) -> int:
        if self._address is None:  # Streaming through shared memory never needs it.
            if self._gpu is None:
                self._owner = np.zeros(self._nbytes, BYTE)
                buffer = buffer_of(self._owner)
            else:
                buffer, self._owner = self._group.gpu_at(self._gpu).zeros(self._nbytes, BYTE)
            self._address = buffer.address
        return self._address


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
        *,
        torch_stream: bool = True,
        flat: Flat | None = None,
        parts: Sequence[Sequence[Span]] | None = None,
    ) -> None:
        """`tensors` are keyed by the caller's own indices, and travel as `dtype`.

        With `torch_stream`, GPU work is queued on torch's current stream instead of CuPy's.
        """
        self._group, self._torch_stream, self._dtype = group, torch_stream, dtype
        self.indices = list(tensors)
        self.gpu = tensors[self.indices[0]].gpu
        self.flat = flat or Flat(group, self.gpu)
        self.is_streamed = self.flat.window_bytes is not None
        # Dividing before the sum, rather than after it, keeps the sum in range.
        self._scale = 1 / group.size
        self.table = self._make_table(list(tensors.values()), parts)
        self.flat.reserve(self._elements(0 if self.is_streamed else None) * dtype.itemsize)

    def scope(self) -> AbstractContextManager[None]:
        """Where to call `pack` and `unpack`."""
        return self._group.scope(self.gpu, torch_stream=self._torch_stream)

    def pack(self, sources: Sequence[int], window: int | None = None) -> Buffer:
        """Fill the flat buffer with what this rank sends, or one window of it, and return that."""
        flat = self._buffer(window)
        self._kernels.memcpy_gather(sources, flat.address, self._scale, window)
        return flat

    def transfer(self, flat: Buffer, backend: Backend) -> None:
        """Run the collective on what `pack` returned, in place."""
        backend.allreduce(flat, "sum")

    def unpack(self, targets: Sequence[int], window: int | None = None) -> None:
        """Copy what arrived into the tensors at `targets`."""
        self._kernels.memcpy_scatter(targets, self.flat.address(), 1.0, window)

    def through(self, shm: "ShmBackend", sources: Sequence[int], targets: Sequence[int]) -> None:
        """All three at once, with the shared slots as the flat buffer."""
        shm.allreduce_packed(cast(CpuKernels, self._kernels), sources, targets, self._scale)

    @cached_property
    def _kernels(self) -> Kernels:
        return self._kernels_for(self.table)

    def _kernels_for(self, table: SegmentTable) -> Kernels:
        return kernels_for(table, self._dtype, on_gpu=self.gpu is not None)

    def _make_table(
        self, tensors: list[Buffer], parts: Sequence[Sequence[Span]] | None
    ) -> SegmentTable:
        counts, dtypes = [each.elements for each in tensors], [each.dtype for each in tensors]
        options = chunking(self._dtype, on_gpu=self.gpu is not None)
        if self.gpu is None and parts is not None and self._group.shm is not None:
            options["chunk_elements"] //= self._parts_in_a_slot()
        elif self.gpu is not None or parts is not None:
            table = SegmentTable(counts, dtypes, parts=parts, **options)
            nbytes = max(1, table.flat_elements * self._dtype.itemsize)
            # Windows of equal size, since a short last one would be all latency.
            windows = -(-nbytes // (self.flat.window_bytes or nbytes))
            options["chunks_a_window"] = max(1, -(-table.windows // windows))
        return SegmentTable(counts, dtypes, parts=parts, **options)

    def _parts_in_a_slot(self) -> int:
        """How many parts' windows a rank puts into shared memory at once."""
        return 1

    def _elements(self, window: int | None) -> int:
        return self.table.flat_elements if window is None else len(self.table.window(window))

    def _buffer(self, window: int | None) -> Buffer:
        return Buffer(self.flat.address(), self._elements(window), self._dtype, self.gpu)


def wire_dtype_for(tensors: Mapping[int, Buffer], chosen: np.dtype | None = None) -> np.dtype:
    """Gradients travel as `chosen`, or else as float32, or as float64 if any of them is."""
    dtypes = {each.dtype for each in tensors.values()}
    if unsupported := dtypes.difference(DTYPES):
        raise TypeError(f"gradients must be fp16, bf16, fp32 or fp64, not {unsupported.pop()}")
    if chosen is not None:
        return chosen
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)
