"""Launches the kernels of memcpy.cu, which CuPy compiles on first use and caches on disk."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from dpar.kernels.table import CHUNK, DTYPES, SegmentTable

# A block's share: enough to hide its table look-up, and little enough to spread over every SM.
CHUNK_ELEMENTS = 8192
# Every chunk of an aligned tensor then starts on a 128-byte cache line, on both sides of the copy.
ALIGNMENT = 64
# Mirrors THREADS in memcpy.cu.
THREADS = 256

SOURCE = files(__package__).joinpath("memcpy.cu").read_text(encoding="utf-8")
C_TYPES = dict(zip(DTYPES, ("__half", "__nv_bfloat16", "float", "double"), strict=True))
# Gather and scatter may each have their own list, and an allocator may flip each between two.
_ADDRESS_LISTS_KEPT = 4


def kernel_names(flat_dtype: np.dtype) -> tuple[str, str]:
    """The C++ names of gather and scatter for one dtype of the flat buffer."""
    c_type = C_TYPES[np.dtype(flat_dtype)]
    return f"memcpy_gather<{c_type}>", f"memcpy_scatter<{c_type}>"


def is_capturing(stream: Any) -> bool:
    """The default stream never is, and asking it can be an error while another stream captures."""
    return bool(stream.ptr and stream.is_capturing())


class CudaKernels:
    """Runs one table on device memory, on CuPy's current device and stream.

    A call only queues work. The caller keeps the tensors and the flat buffer alive until the stream
    has done it, and orders streams that share them. Padding in the flat buffer is never written.
    """

    def __init__(self, table: SegmentTable, flat_dtype: np.dtype) -> None:
        import cupy

        self.table = table
        self.flat_dtype = flat_dtype
        names = kernel_names(flat_dtype)
        module = cupy.RawModule(code=SOURCE, name_expressions=names)
        self._gather, self._scatter = map(module.get_function, names)
        # The keys hold the streams, so no handle can be destroyed and then given to a new stream.
        self._uploads: dict[tuple[int, Any], _Uploads] = {}

    def memcpy_gather(
        self, addresses: Sequence[int], flat: int, scale: float = 1.0, window: int | None = None
    ) -> None:
        """Pack the tensors into the flat buffer at address `flat`, or into one `window` there."""
        self._launch(self._gather, addresses, flat, scale, window)

    def memcpy_scatter(
        self, addresses: Sequence[int], flat: int, scale: float = 1.0, window: int | None = None
    ) -> None:
        """Unpack the flat buffer at address `flat`, or one `window` there, into the tensors."""
        self._launch(self._scatter, addresses, flat, scale, window)

    def _launch(
        self, kernel: Any, addresses: Sequence[int], flat: int, scale: float, window: int | None
    ) -> None:
        import cupy

        table = self.table
        if len(addresses) != len(table.counts):
            raise ValueError(f"got {len(addresses)} addresses for {len(table.counts)} tensors")
        blocks = range(len(table.chunks)) if window is None else table.chunks_in(window)
        if not blocks:  # CuPy would round an empty grid up to one block.
            return
        place = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
        uploads = self._uploads.get(place)
        if uploads is None:
            uploads = self._uploads[place] = _Uploads(table)
        chunks = uploads.chunks
        if window:
            # The kernel adds each chunk's offset in the whole buffer, which undoes this.
            flat -= table.window(window).start * self.flat_dtype.itemsize
            chunks = np.uint64(chunks.data.ptr + blocks.start * CHUNK.itemsize)
        # CuPy checks no signature: an int scale would reach the kernel as the bits of an int64.
        args = chunks, uploads.addresses(addresses), np.uint64(flat), np.float64(scale)
        kernel((len(blocks),), (THREADS,), args)


class _Uploads:
    """One stream's copy of the chunks and of the latest address lists.

    With a copy each, streams never wait for one another here, and an array may be dropped while a
    kernel still reads it, because CuPy's pool reuses memory only on the stream that allocated it.
    `cupy.asarray` stages through pinned memory, which it holds until the stream has copied it.
    """

    def __init__(self, table: SegmentTable) -> None:
        self.chunks = _upload(table.chunks.view(np.uint8))
        self._lists: dict[tuple[int, ...], Any] = {}  # Least recently used first.

    def addresses(self, addresses: Sequence[int]) -> Any:
        key = tuple(addresses)
        uploaded = self._lists.pop(key, None)
        if uploaded is None:
            if len(self._lists) == _ADDRESS_LISTS_KEPT:
                del self._lists[next(iter(self._lists))]
            uploaded = _upload(np.array(key, np.uint64))
        self._lists[key] = uploaded
        return uploaded


def _upload(values: np.ndarray) -> Any:
    import cupy

    if is_capturing(cupy.cuda.get_current_stream()):
        raise RuntimeError(
            "dpar cannot pack gradients while a CUDA graph is being captured, because it must "
            "upload their addresses. Keep backward(), step() and mean_gradients() out of the graph."
        )
    return cupy.asarray(values)
