"""Chooses between the CUDA kernels and their CPU twin."""

from collections.abc import Sequence

import numpy as np

from dpar.kernels import cpu, cuda
from dpar.kernels.table import SegmentTable


def make_kernels(
    counts: Sequence[int], dtypes: Sequence[np.dtype], flat_dtype: np.dtype, *, on_gpu: bool
) -> cpu.CpuKernels | cuda.CudaKernels:
    """Kernels that move tensors of these sizes and dtypes to and from a flat buffer."""
    if on_gpu:
        table = SegmentTable(
            counts, dtypes, chunk_elements=cuda.CHUNK_ELEMENTS, alignment=cuda.ALIGNMENT
        )
        return cuda.CudaKernels(table, flat_dtype)
    table = SegmentTable(counts, dtypes, chunk_elements=cpu.WINDOW_BYTES // flat_dtype.itemsize)
    return cpu.CpuKernels(table, flat_dtype)
