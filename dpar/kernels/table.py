"""The table that tells the CUDA kernels and their CPU twin what to move where."""

import copy
from collections.abc import Sequence

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# A dtype's position here is its code in memcpy.cu.
DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32), np.dtype(np.float64))

# Mirrors `struct Chunk` in memcpy.cu. Offsets and counts are in elements.
CHUNK = np.dtype(
    [
        ("flat_offset", np.int64),
        ("tensor_offset", np.int64),
        ("tensor", np.int32),
        ("count", np.int32),
        ("dtype", np.int32),
        ("unused", np.int32),
    ]
)


# A run of one tensor's elements: the tensor's index, the first element, and their number.
Span = tuple[int, int, int]


class SegmentTable:
    """Lays tensors end to end in a flat buffer, and cuts them into chunks.

    Each tensor starts at a multiple of `alignment` elements. Chunks are sorted by flat offset, and
    none crosses a tensor's end or a multiple of `chunk_elements` in its part of the flat buffer.

    The table holds no addresses, because they change from step to step while the layout does not.
    The kernels take them as a list beside it, in which 0 stands for a missing tensor: gather
    writes zeros for it and scatter skips it.

    For a reduce-scatter or an allgather, `parts` lists the spans that each rank owns. All parts are
    padded to one length. The flat buffer is a series of `windows`, which can be moved one at a
    time. Each holds the next `width` elements of every part, in rank order.
    """

    def __init__(
        self,
        counts: Sequence[int],
        dtypes: Sequence[np.dtype],
        *,
        chunk_elements: int,
        alignment: int = 1,
        parts: Sequence[Sequence[Span]] | None = None,
        chunks_a_window: int = 1,
    ) -> None:
        self.counts = np.array(counts, np.int64)
        self.dtypes = tuple(dtypes)
        self.chunk_elements, self.alignment = chunk_elements, alignment
        self.width = chunk_elements * chunks_a_window
        if parts is None:
            parts = [[(tensor, 0, count) for tensor, count in enumerate(counts)]]
        codes = np.array([DTYPES.index(dtype) for dtype in self.dtypes], int)
        spans = [np.array(part, np.int64).reshape(-1, 3) for part in parts]
        padded = [-(-part[:, 2] // alignment) * alignment for part in spans]
        self._part_elements = max(int(each.sum()) for each in padded)
        self._parts = [
            self._cut(part, np.cumsum(each) - each, codes)
            for part, each in zip(spans, padded, strict=True)
        ]
        self.offsets = np.cumsum(padded[0]) - padded[0]
        self._interleave()

    def part(self, rank: int) -> "SegmentTable":
        """The table of one part alone. It has as many windows as this one."""
        table = copy.copy(self)
        table._parts = [self._parts[rank]]  # noqa: SLF001
        table._interleave()  # noqa: SLF001
        return table

    def window(self, index: int) -> range:
        """The flat offsets in one window."""
        length = self.width * len(self._parts)
        return range(index * length, min((index + 1) * length, self.flat_elements))

    def chunks_in(self, index: int) -> range:
        """The positions in `chunks` of one window's."""
        return range(self._first_chunks[index], self._first_chunks[index + 1])

    def _cut(self, spans: np.ndarray, offsets: np.ndarray, codes: np.ndarray) -> np.ndarray:
        tensors, starts, counts = spans.T
        size, ends = self.chunk_elements, offsets + counts
        first_cell = offsets // size
        cells = np.where(counts > 0, (ends - 1) // size - first_cell + 1, 0)
        span = np.repeat(np.arange(len(cells)), cells)
        cell = first_cell[span] + np.arange(len(span)) - (np.cumsum(cells) - cells)[span]
        start = np.maximum(cell * size, offsets[span])

        chunks = np.zeros(len(span), CHUNK)
        chunks["flat_offset"] = start
        chunks["tensor_offset"] = starts[span] + start - offsets[span]
        chunks["tensor"] = tensors[span]
        chunks["count"] = np.minimum((cell + 1) * size, ends[span]) - start
        chunks["dtype"] = codes[tensors[span]]
        return chunks

    def _interleave(self) -> None:
        ranks, length, width = len(self._parts), self._part_elements, self.width
        chunks = np.concatenate(self._parts)
        rank = np.repeat(np.arange(ranks), [len(part) for part in self._parts])
        window, within = np.divmod(chunks["flat_offset"], width)
        this_width = np.minimum(width, length - window * width)
        chunks["flat_offset"] = window * width * ranks + rank * this_width + within
        self.chunks = chunks[np.argsort(chunks["flat_offset"], kind="stable")]
        self.flat_elements, self.windows = length * ranks, -(-length // width)
        self._first_chunks = np.searchsorted(np.sort(window), np.arange(self.windows + 1)).tolist()
