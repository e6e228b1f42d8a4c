"""Launches the kernels of memcpy.cu, which CuPy compiles on first use and caches on disk."""

import struct
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from dpar.kernels.table import CHUNK, DTYPES, SegmentTable

# A block's share: enough to hide its table look-up, and little enough to spread over every SM.
CHUNK_ELEMENTS = 8192
# Every chunk of an aligned tensor then starts on a 128-byte cache line, on both sides of the copy.
ALIGNMENT = 64
# These two mirror memcpy.cu.
THREADS = 256
TENSORS_A_LAUNCH = 480

SOURCE = files(__package__).joinpath("memcpy.cu").read_text(encoding="utf-8")
C_TYPES = dict(zip(DTYPES, ("__half", "__nv_bfloat16", "float", "double"), strict=True))
# CuPy passes an array of one element by value. For a dtype with fields, it would have NumPy
# describe them in Python at every launch.
_TENSORS = np.dtype((np.void, 8 * TENSORS_A_LAUNCH))


def kernel_names(flat_dtype: np.dtype) -> tuple[str, str]:
    """The C++ names of gather and scatter for one dtype of the flat buffer."""
    c_type = C_TYPES[np.dtype(flat_dtype)]
    return f"memcpy_gather<{c_type}>", f"memcpy_scatter<{c_type}>"


def is_capturing(stream: Any) -> bool:
    """The default stream never is, and asking it can be an error while another stream captures."""
    return bool(stream.ptr and stream.is_capturing())


class Launch(NamedTuple):
    """One launch's share of a table."""

    grid: tuple[int]  # A block for each chunk.
    first_chunk: int
    tensors: slice
    pack: Callable[..., bytes]  # Makes the kernel's `Tensors` of those tensors' addresses.


class LaunchPlan:
    """Divides a table among launches, each for a group of `TENSORS_A_LAUNCH` adjacent tensors.

    `chunks` is what the kernels read. It is sorted by group, and keeps the table's order within
    each, so a group's chunks in one window are adjacent. Tensors are numbered within their group.
    """

    def __init__(self, table: SegmentTable) -> None:
        self._table = table
        groups = table.chunks["tensor"].astype(np.int64) // TENSORS_A_LAUNCH
        order = np.argsort(groups, kind="stable")
        self.chunks = table.chunks[order]
        self.chunks["tensor"] %= TENSORS_A_LAUNCH
        self._sort_keys = groups[order] * len(order) + order

    def launches(self, window: int | None) -> list[Launch]:
        """Those that move one window, or else everything."""
        chunks, tensors = len(self.chunks), len(self._table.counts)
        wanted = range(chunks) if window is None else self._table.chunks_in(window)
        launches = []
        for group, first in enumerate(range(0, tensors, TENSORS_A_LAUNCH)):
            keys = group * chunks + wanted.start, group * chunks + wanted.stop
            start, stop = np.searchsorted(self._sort_keys, keys).tolist()
            if start < stop:  # CuPy would round an empty grid up to one block.
                count = min(TENSORS_A_LAUNCH, tensors - first)
                pack = struct.Struct(f"{count}Q{_TENSORS.itemsize - 8 * count}x").pack
                launches.append(Launch((stop - start,), start, slice(first, first + count), pack))
        return launches


class CudaKernels:
    """Runs one table on the current device, on a CuPy `stream` or else on CuPy's current one.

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
        self._cupy, self._plan, self._tensors = cupy, LaunchPlan(table), len(table.counts)
        # For each window: its offset in the whole flat buffer, in bytes, and its launches.
        self._windows: dict[int | None, tuple[int, list[Launch]]] = {}
        # For each device and stream handle. With a copy each, streams never wait for one another.
        self._uploads: dict[tuple[int, int], _Upload] = {}

    def memcpy_gather(
        self,
        addresses: Sequence[int],
        flat: int,
        scale: float = 1.0,
        window: int | None = None,
        stream: Any = None,
    ) -> None:
        """Pack the tensors into the flat buffer at address `flat`, or into one `window` there."""
        self._launch(self._gather, addresses, flat, scale, window, stream)

    def memcpy_scatter(
        self,
        addresses: Sequence[int],
        flat: int,
        scale: float = 1.0,
        window: int | None = None,
        stream: Any = None,
    ) -> None:
        """Unpack the flat buffer at address `flat`, or one `window` there, into the tensors."""
        self._launch(self._scatter, addresses, flat, scale, window, stream)

    def _launch(
        self,
        kernel: Any,
        addresses: Sequence[int],
        flat: int,
        scale: float,
        window: int | None,
        stream: Any,
    ) -> None:
        if len(addresses) != self._tensors:
            raise ValueError(f"got {len(addresses)} addresses for {self._tensors} tensors")
        if window not in self._windows:
            start = 0 if window is None else self.table.window(window).start
            self._windows[window] = start * self.flat_dtype.itemsize, self._plan.launches(window)
        offset, launches = self._windows[window]
        if not launches:
            return
        if stream is None:
            stream = self._cupy.cuda.get_current_stream()
        place = self._cupy.cuda.runtime.getDevice(), stream.ptr
        if place not in self._uploads:
            self._uploads[place] = self._upload(stream)
        chunks = self._uploads[place].address
        for grid, first_chunk, tensors, pack in launches:
            arguments = (
                chunks + first_chunk * CHUNK.itemsize,
                np.frombuffer(pack(*addresses[tensors]), _TENSORS),
                flat - offset,  # The kernel adds each chunk's offset in the whole buffer.
                float(scale),  # CuPy checks no signature, and would pass an int as an int64.
            )
            kernel(grid, (THREADS,), arguments, stream=stream)

    def _upload(self, stream: Any) -> "_Upload":
        if is_capturing(stream):
            raise RuntimeError(
                "dpar cannot pack these gradients while a CUDA graph is being captured, because it "
                "has not packed them on this stream before and must upload their layout. Run the "
                "step on the capturing stream first, or keep it out of the graph."
            )
        # `asarray` stages through pinned memory, which it holds until the stream has copied it.
        with stream:
            chunks = self._cupy.asarray(self._plan.chunks.view(np.uint8))
        return _Upload(chunks.data.ptr, chunks, stream)


class _Upload(NamedTuple):
    """One stream's copy of the chunks."""

    address: int
    # It may be dropped under a kernel, as CuPy's pool reuses it only on the same stream.
    owner: Any
    # Kept so that its handle cannot be destroyed and then given to a new stream.
    stream: Any
