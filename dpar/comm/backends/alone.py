"""The host side of a communicator with one rank, which needs no MPI."""

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Header


class AloneBackend:
    """Every collective is a copy, or nothing."""

    def combine(self, header: Header) -> Header:
        return header

    def allreduce(self, buffer: Buffer, op: str) -> None:
        """One rank's values are already the result."""

    def broadcast(self, buffer: Buffer, root: int) -> None:
        """The only rank is the root."""

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        everyones.host()[:] = mine.host()

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None:
        mine.host()[:] = whole.host()
