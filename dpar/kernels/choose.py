"""Chooses between the CUDA kernels and their CPU twin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpar.kernels import cpu, cuda
from dpar.kernels.table import SegmentTable

Kernels = cpu.CpuKernels | cuda.CudaKernels


def make_kernels(
    counts: Sequence[int], dtypes: Sequence[np.dtype], flat_dtype: np.dtype, *, on_gpu: bool
) -> Kernels:
    """Kernels that move tensors of these sizes and dtypes to and from a flat buffer."""
    table = SegmentTable(counts, dtypes, **chunking(flat_dtype, on_gpu=on_gpu))
    return kernels_for(table, flat_dtype, on_gpu=on_gpu)


def kernels_for(table: SegmentTable, flat_dtype: np.dtype, *, on_gpu: bool) -> Kernels:
    """Kernels for a table that was cut as `chunking` says."""
    return (cuda.CudaKernels if on_gpu else cpu.CpuKernels)(table, flat_dtype)


def chunking(flat_dtype: np.dtype, *, on_gpu: bool) -> dict[str, Any]:
    """The options of `SegmentTable` that suit a device."""
    if on_gpu:
        return {"chunk_elements": cuda.CHUNK_ELEMENTS, "alignment": cuda.ALIGNMENT}
    return {"chunk_elements": cpu.WINDOW_BYTES // flat_dtype.itemsize}
