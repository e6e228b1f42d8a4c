"""The CPU twin of memcpy.cu: the packing path of CPU training, and the kernels' oracle.

Both compute `destination = source * scale` in float64 if either side is float64, else in float32,
and reach a 16-bit destination by way of float32.
"""

from collections.abc import Sequence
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

    The flat buffer is cut into windows of `table.chunk_elements`. Moving one window at a time lets
    a caller stream any number of tensors through a buffer that stays in the cache.
    """

    def __init__(self, table: SegmentTable, flat_dtype: np.dtype) -> None:
        self.table = table
        self.flat_dtype = flat_dtype
        size = table.chunk_elements
        self.windows = [
            range(start, min(start + size, table.flat_elements))
            for start in range(0, table.flat_elements, size)
        ]
        self._chunks: list[list[tuple[int, int, int, int, np.dtype]]] = [[] for _ in self.windows]
        for flat_offset, tensor_offset, tensor, count, code, _ in table.chunks.tolist():
            window, start = divmod(flat_offset, size)
            dtype = DTYPES[code]
            self._chunks[window].append(
                (tensor, tensor_offset * dtype.itemsize, start, count, dtype)
            )
        self._raw = [self._as_byte_copies(index) for index in range(len(self.windows))]

    def memcpy_gather(self, addresses: Sequence[int], flat: int, scale: float = 1.0) -> None:
        """Pack the tensors into the flat buffer at address `flat`."""
        with np.errstate(all="ignore"):
            for index in range(len(self.windows)):
                self.gather_window(addresses, index, self._window(flat, index), scale)

    def memcpy_scatter(self, addresses: Sequence[int], flat: int, scale: float = 1.0) -> None:
        """Unpack the flat buffer at address `flat` into the tensors."""
        with np.errstate(all="ignore"):
            for index in range(len(self.windows)):
                self.scatter_window(addresses, index, self._window(flat, index), scale)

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

    def _window(self, flat: int, index: int) -> np.ndarray:
        window = self.windows[index]
        address = flat + window.start * self.flat_dtype.itemsize
        return host_array(address, len(window), self.flat_dtype)

    def _as_byte_copies(self, index: int) -> list[tuple[int, int, int, int, int]]:
        """Byte ranges for a window of many short chunks with no cast and no padding, else []."""
        chunks, elements = self._chunks[index], len(self.windows[index])
        if (
            elements > len(chunks) * _SHORT_CHUNK_ELEMENTS
            or any(dtype != self.flat_dtype for *_, dtype in chunks)
            or sum(count for *_, count, _ in chunks) != elements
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
