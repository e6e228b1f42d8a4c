"""What a back end supplies, and the arithmetic that the host back ends share."""

import struct
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dpar.comm.arrays import Buffer
from dpar.kernels.casts import as_float32, cast
from dpar.kernels.table import DTYPES

OPERATIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
HALF_DTYPES = frozenset(DTYPES[:2])

# What `Group.begin` reduces.
Header = tuple[int, ...]
HEADER = struct.Struct("7q")


class Backend(Protocol):
    """The communicator has checked that all ranks make the same call before any of these runs."""

    def allreduce(self, buffer: Buffer, op: str) -> None: ...

    def broadcast(self, buffer: Buffer, root: int) -> None: ...

    def allgather(self, mine: Buffer, everyones: Buffer) -> None: ...

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None: ...


class HostBackend(Backend, Protocol):
    """A back end for host memory. It also carries the check that opens every collective."""

    def combine(self, header: Header) -> Header:
        """Each field's maximum over the ranks. The size is fixed, so it works in a mismatch too."""


def reduce_rows(rows: np.ndarray | Sequence[np.ndarray], op: str, out: np.ndarray) -> None:
    """Combine rows in order, accumulating 16-bit floats in float32."""
    operation = OPERATIONS[op]
    with np.errstate(all="ignore"):
        if out.dtype in HALF_DTYPES:
            total = as_float32(rows[0])
            for row in rows[1:]:
                operation(total, as_float32(row), out=total)
            cast(total, out)
        elif len(rows) == 1:
            out[:] = rows[0]
        else:
            operation(rows[0], rows[1], out=out)
            for index in range(2, len(rows)):
                operation(out, rows[index], out=out)
