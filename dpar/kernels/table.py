"""The table that tells the CUDA kernels and their CPU twin what to move where."""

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


class SegmentTable:
    """Lays tensors end to end in a flat buffer, and cuts them into chunks.

    Each tensor starts at a multiple of `alignment` elements. Chunks are sorted by flat offset, and
    none crosses a tensor's end or a multiple of `chunk_elements` in the flat buffer.

    The table holds no addresses, because they change from step to step while the layout does not.
    The kernels take them as a list beside it, in which 0 stands for a missing tensor: gather
    writes zeros for it and scatter skips it.
    """

    def __init__(
        self,
        counts: Sequence[int],
        dtypes: Sequence[np.dtype],
        *,
        chunk_elements: int,
        alignment: int = 1,
    ) -> None:
        self.counts = np.array(counts, np.int64)
        self.dtypes = tuple(dtypes)
        self.chunk_elements = chunk_elements
        padded = -(-self.counts // alignment) * alignment
        self.offsets = np.cumsum(padded) - padded
        self.flat_elements = int(padded.sum())
        self.chunks = self._cut()

    def _cut(self) -> np.ndarray:
        size, ends = self.chunk_elements, self.offsets + self.counts
        first_cell = self.offsets // size
        cells = np.where(self.counts > 0, (ends - 1) // size - first_cell + 1, 0)
        tensor = np.repeat(np.arange(len(cells)), cells)
        cell = first_cell[tensor] + np.arange(len(tensor)) - (np.cumsum(cells) - cells)[tensor]
        start = np.maximum(cell * size, self.offsets[tensor])

        chunks = np.zeros(len(tensor), CHUNK)
        chunks["flat_offset"] = start
        chunks["tensor_offset"] = start - self.offsets[tensor]
        chunks["tensor"] = tensor
        chunks["count"] = np.minimum((cell + 1) * size, ends[tensor]) - start
        chunks["dtype"] = np.array([DTYPES.index(dtype) for dtype in self.dtypes], int)[tensor]
        return chunks
