"""Runs the packing kernels against answers that NumPy works out alone."""

import importlib
from contextlib import nullcontext
from typing import Any

import numpy as np

from dpar.errors import JobError
from dpar.kernels.choose import make_kernels
from dpar.kernels.table import DTYPES
from dpar.util.current_gpu import on_gpu

# The last is longer than a chunk and a window, and a multiple of neither.
_COUNTS = (1, 1000, 300_001)


def check_kernels(device: str) -> None:
    """Pack and unpack every dtype through every dtype, and raise JobError on a wrong value.

    `device` is "cpu" or "cuda:N", as in `comm.device`. This is not collective.
    """
    cupy = None if device == "cpu" else importlib.import_module("cupy")

    def upload(array: np.ndarray) -> Any:
        return (cupy or np).asarray(array.view(np.uint8).copy())

    def address(array: Any) -> int:
        return array.data.ptr if cupy else array.ctypes.data

    def require(kernel: str, actual: Any, expected: np.ndarray) -> None:
        wrong = (actual.get() if cupy else actual).view(expected.dtype) != expected
        if wrong.any():
            raise JobError(f"{kernel} is wrong in {wrong.sum()} of {len(wrong)} values.")

    # Small whole numbers, whose halves every dtype holds exactly.
    random = np.random.RandomState(0)
    arrays = [random.randint(1, 100, n).astype(dtype) for dtype in DTYPES for n in _COUNTS]
    counts, dtypes = [len(array) for array in arrays], [array.dtype for array in arrays]
    with on_gpu(int(device.removeprefix("cuda:"))) if cupy else nullcontext():
        sources = [upload(array) for array in arrays]
        for flat_dtype in DTYPES:
            kernels = make_kernels(counts, dtypes, flat_dtype, on_gpu=cupy is not None)
            expected = np.zeros(kernels.table.flat_elements, flat_dtype)
            flat = upload(expected)
            for offset, array in zip(kernels.table.offsets, arrays, strict=True):
                expected[offset : offset + len(array)] = array.astype(np.float32) / 2
            kernels.memcpy_gather(list(map(address, sources)), address(flat), 0.5)
            require(f"memcpy_gather to {flat_dtype}", flat, expected)

            targets = [upload(np.zeros_like(array)) for array in arrays]
            kernels.memcpy_scatter(list(map(address, targets)), address(flat), 2.0)
            for target, array in zip(targets, arrays, strict=True):
                require(f"memcpy_scatter from {flat_dtype}", target, array)
