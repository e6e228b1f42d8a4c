"""The CPU twin of memcpy.cu: the packing path of CPU training, and the kernels' oracle.

Both compute `destination = source * scale` in float64 if either side is float64, else in float32,
and reach a 16-bit destination by way of float32.
"""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from dpar.kernels.casts import as_float32, cast
from dpar.kernels.table import DTYPES, SegmentTable

# One view of the whole address space makes any address a slice, which is several times cheaper
# than building an array for each tensor. Only the addresses that callers give are ever touched.
_BASE = 4096
_MEMORY = np.asarray(
    SimpleNamespace(
        __array_interface__={
            "data": (_BASE, False),
            "shape": (1 << 60,),
            "typestr": "|u1",
            "version": 3,
        }
    )
)
_BYTES = _MEMORY.data

# Small enough that a window is still in the cache when the next stage reads it.
WINDOW_BYTES = 512 << 10
# With chunks shorter than this on average, a NumPy call for each costs more than a second pass.
_SHORT_CHUNK_ELEMENTS = 8192


def host_array(address: int, count: int, dtype: np.dtype) -> np.ndarray:
    """View host memory that the caller keeps alive."""
    start = address - _BASE
    return _MEMORY[start : start + count * dtype.itemsize].view(dtype)


class CpuKernels:
    """Runs one table on host memory.

    Moving one of the table's windows at a time lets a caller stream any number of tensors through
    a buffer that stays in the cache.
    """

    def __init__(self, table: SegmentTable, flat_dtype: np.dtype) -> None:
        self.table = table
        self.flat_dtype = flat_dtype
        self.windows = [table.window(index) for index in range(table.windows)]
        chunks = table.chunks.tolist()
        self._chunks: list[list[tuple[int, int, int, int, np.dtype]]] = [
            [
                (tensor, start * DTYPES[code].itemsize, at - window.start, count, DTYPES[code])
                for at, start, tensor, count, code, _ in map(chunks.__getitem__, table.chunks_in(i))
            ]
            for i, window in enumerate(self.windows)
        ]
        self._raw = [self._as_byte_copies(index) for index in range(len(self.windows))]

    def memcpy_gather(
        self,
        addresses: Sequence[int],
        flat: int,
        scale: float = 1.0,
        window: int | None = None,
        stream: None = None,
    ) -> None:
        """Pack the tensors into the flat buffer at address `flat`, or into one `window` there."""
        with np.errstate(all="ignore"):
            for index, values in self._windows_at(flat, window):
                self.gather_window(addresses, index, values, scale)

    def memcpy_scatter(
        self,
        addresses: Sequence[int],
        flat: int,
        scale: float = 1.0,
        window: int | None = None,
        stream: None = None,
    ) -> None:
        """Unpack the flat buffer at address `flat`, or one `window` there, into the tensors."""
        with np.errstate(all="ignore"):
            for index, values in self._windows_at(flat, window):
                self.scatter_window(addresses, index, values, scale)

    def gather_window(
        self, addresses: Sequence[int], index: int, window: np.ndarray, scale: float = 1.0
    ) -> None:
        # Scaling afterwards must leave a missing tensor's zeros as they are.
        if 0 < scale <= 1 and (raw := self._raw[index]):
            target = window.view(np.uint8).data
            for tensor, begin, end, start, stop in raw:
                address = addresses[tensor]
                target[start:stop] = (
                    _BYTES[address + begin : address + end] if address else bytes(stop - start)
                )
            if scale != 1.0:
                _convert(window, window, scale)
            return
        for tensor, byte_offset, start, count, dtype in self._chunks[index]:
            if address := addresses[tensor]:
                source = host_array(address + byte_offset, count, dtype)
                _convert(source, window[start : start + count], scale)
            else:
                window[start : start + count] = 0

    def scatter_window(
        self, addresses: Sequence[int], index: int, window: np.ndarray, scale: float = 1.0
    ) -> None:
        if scale == 1.0 and (raw := self._raw[index]):
            source = window.view(np.uint8).data
            for tensor, begin, end, start, stop in raw:
                if address := addresses[tensor]:
                    _BYTES[address + begin : address + end] = source[start:stop]
            return
        for tensor, byte_offset, start, count, dtype in self._chunks[index]:
            if address := addresses[tensor]:
                target = host_array(address + byte_offset, count, dtype)
                _convert(window[start : start + count], target, scale)

    def views(self, addresses: Sequence[int], index: int) -> list[tuple[np.ndarray, slice]]:
        """Each chunk of a window where it lies, with its place in the window.

        The list is empty unless all are there, and are worth a NumPy call each without a cast.
        """
        chunks, flat = self._chunks[index], self.flat_dtype
        if self._raw[index] or flat.itemsize == 2:
            return []
        if not all(addresses[tensor] and dtype == flat for tensor, *_, dtype in chunks):
            return []
        return [
            (host_array(addresses[tensor] + byte_offset, count, flat), slice(start, start + count))
            for tensor, byte_offset, start, count, _ in chunks
        ]

    def _windows_at(self, flat: int, only: int | None) -> Iterator[tuple[int, np.ndarray]]:
        for index in range(len(self.windows)) if only is None else [only]:
            length = len(self.windows[index])
            yield index, host_array(flat, length, self.flat_dtype)
            flat += length * self.flat_dtype.itemsize

    def _as_byte_copies(self, index: int) -> list[tuple[int, int, int, int, int]]:
        """Byte ranges for a window of many short chunks with no cast and no alignment, else []."""
        chunks = self._chunks[index]
        if (
            len(self.windows[index]) > len(chunks) * _SHORT_CHUNK_ELEMENTS
            or any(dtype != self.flat_dtype for *_, dtype in chunks)
            or self.table.alignment > 1
        ):
            return []
        size = self.flat_dtype.itemsize
        return [
            (tensor, at - _BASE, at - _BASE + count * size, start * size, (start + count) * size)
            for tensor, at, start, count, _ in chunks
        ]


def _convert(source: np.ndarray, target: np.ndarray, scale: float) -> None:
    wide = source.itemsize == 8 or target.itemsize == 8
    compute = np.float64 if wide else np.float32
    if scale == 1.0 and not (wide and target.itemsize == 2):
        cast(source, target)
        return
    if source.itemsize == 2:
        source = as_float32(source)
    if target.itemsize == 2:
        cast(
            np.multiply(source, compute(scale), dtype=compute).astype(np.float32, copy=False),
            target,
        )
    else:
        np.multiply(source, compute(scale), out=target, dtype=compute)
