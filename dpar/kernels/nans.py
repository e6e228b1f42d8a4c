"""Launches the kernels of nans.cu, on CuPy's current device and stream.

`values` and `marks` are device addresses of `count` floats and `count` bytes. A call only queues
work, so the caller keeps both alive until the stream has done it.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from dpar.kernels.table import DTYPES

THREADS = 256
# About as many threads as a large GPU runs at once. Beyond that, each takes several elements.
MAX_BLOCKS = 1024

SOURCE = files(__package__).joinpath("nans.cu").read_text(encoding="utf-8")
_C_TYPES = {2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
_INFINITY_BITS = {
    dtype: np.uint64(np.array(np.inf, dtype).view(f"u{dtype.itemsize}")) for dtype in DTYPES
}


def kernel_names(itemsize: int) -> tuple[str, str]:
    """The C++ names of mark and restore for floats of that many bytes."""
    c_type = _C_TYPES[itemsize]
    return f"mark_nans<{c_type}>", f"restore_nans<{c_type}>"


def mark_nans(values: int, marks: int, count: int, dtype: np.dtype) -> None:
    """Set each mark to 1 if its value is NaN, and to 0 if not."""
    if count:
        mark, _ = _kernels(dtype.itemsize)
        _launch(mark, values, marks, count, _INFINITY_BITS[dtype])


def restore_nans(values: int, marks: int, count: int, dtype: np.dtype) -> None:
    """Set each value whose mark is not 0 to NaN."""
    if count:
        _, restore = _kernels(dtype.itemsize)
        _launch(restore, values, marks, count)


@cache
def _kernels(itemsize: int) -> tuple[Any, ...]:
    import cupy

    names = kernel_names(itemsize)
    module = cupy.RawModule(code=SOURCE, name_expressions=names)
    return tuple(map(module.get_function, names))


def _launch(kernel: Any, values: int, marks: int, count: int, *rest: np.uint64) -> None:
    blocks = min(-(-count // THREADS), MAX_BLOCKS)
    # CuPy checks no signature, so each argument has the very type of its parameter.
    kernel((blocks,), (THREADS,), (np.uint64(values), np.uint64(marks), np.int64(count), *rest))
