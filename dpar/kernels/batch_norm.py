"""Launches the kernels of batch_norm.cu, on the current device and a CuPy `stream`.

That file says what each one reads and writes. `dtype` is the kernel's template argument, and plain
integers that stand for arrays are device addresses. A call only queues work, so the caller keeps
the arrays alive until the stream has done it.

CuPy checks no signature. It passes an int as 64 bits, which serves for an address too, and a float
as a double.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from dpar.kernels import table
from dpar.kernels.cuda import C_TYPES

THREADS = 128
_BLOCK = (THREADS,)
WARP = 32
# About as many warps as a large GPU runs at once.
_WARPS = 8192
# One thread adds up a channel's parts afterwards, so there must not be too many.
_MOST_PARTS = 256
_LEAST_VALUES_A_THREAD = 8

SOURCE = files(__package__).joinpath("batch_norm.cu").read_text(encoding="utf-8")
DTYPES = (*table.DTYPES, np.dtype(np.int64))
_CODES = {dtype: np.int32(code) for code, dtype in enumerate(DTYPES)}
KERNEL_NAMES = {
    (function, dtype): f"{function}<{C_TYPES[dtype]}>"
    for function in ("pack_moments", "unpack_moments", "sum_gradients", "pack_gradient_sums")
    for dtype in (table.DTYPES[:2] if function == "sum_gradients" else table.DTYPES[2:])
}


class Typed(NamedTuple):
    """A contiguous vector of any of `DTYPES`."""

    address: int
    dtype: np.dtype


class Strided(NamedTuple):
    """Activations, with their strides between samples, channels and positions."""

    address: int
    strides: Sequence[int]


ABSENT = Typed(0, DTYPES[0])


def pack_moments(
    dtype: np.dtype,
    channels: int,
    count: int,
    mean: int,
    variance: int,
    sums: int,
    batches: Typed,
    stream: Any = None,
) -> None:
    """Write this rank's term of the sum over ranks, and add 1 to `batches`."""
    arguments = channels, float(count), mean, variance, sums, batches.address, _CODES[batches.dtype]
    _kernels()["pack_moments", dtype]((-(-channels // THREADS),), _BLOCK, arguments, stream=stream)


def unpack_moments(
    dtype: np.dtype,
    channels: int,
    sums: int,
    statistics: int,
    eps: float,
    momentum: float | Typed,
    running: Sequence[Typed],
    affine: Sequence[Typed],
    stream: Any = None,
) -> None:
    """Write the statistics, and move the running ones. `momentum` may be a count of batches."""
    factor, batches = (0.0, momentum) if isinstance(momentum, Typed) else (momentum, ABSENT)
    arguments: tuple[object, ...] = channels, sums, statistics, float(eps), float(factor)
    for address, its_dtype in (batches, *running, *affine):
        arguments += address, _CODES[its_dtype]
    _kernels()["unpack_moments", dtype](
        (-(-channels // THREADS),), _BLOCK, arguments, stream=stream
    )


def parts_for(channels: int, values: int) -> int:
    """How many warps `sum_gradients` should give a channel of that many values."""
    return max(1, min(_WARPS // channels, _MOST_PARTS, values // (WARP * _LEAST_VALUES_A_THREAD)))


def sum_gradients(
    dtype: np.dtype,
    shape: Sequence[int],
    parts: int,
    gradient: Strided,
    input: Strided,
    mean: int,
    totals: int,
    products: int,
    stream: Any = None,
) -> None:
    """Write backward's two sums in `parts` parts. `shape` is samples, channels and positions."""
    arguments = (*shape, parts, gradient.address, *gradient.strides, input.address, *input.strides)
    grid = (-(-shape[1] * parts * WARP // THREADS),)
    _kernels()["sum_gradients", dtype](
        grid, _BLOCK, (*arguments, mean, totals, products), stream=stream
    )


def pack_gradient_sums(
    dtype: np.dtype,
    channels: int,
    parts: int,
    totals: int,
    products: int,
    inverse_std: int,
    count: int,
    means: int,
    one: int,
    gradients: Sequence[Typed],
    stream: Any = None,
) -> None:
    """Write this rank's term of backward's sum over ranks, and the parameters' `gradients`."""
    arguments: tuple[object, ...] = (
        channels,
        parts,
        totals,
        products,
        inverse_std,
        count,
        means,
        one,
    )
    for address, its_dtype in gradients:
        arguments += address, _CODES[its_dtype]
    _kernels()["pack_gradient_sums", dtype](
        (-(-channels // THREADS),), _BLOCK, arguments, stream=stream
    )


@cache
def _kernels() -> dict[tuple[str, np.dtype], Any]:
    import cupy

    module = cupy.RawModule(code=SOURCE, name_expressions=tuple(KERNEL_NAMES.values()))
    return {key: module.get_function(name) for key, name in KERNEL_NAMES.items()}
