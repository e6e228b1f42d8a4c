"""The `shm` back end on several hosts: each host's sum crosses the network once."""

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Header
from dpar.comm.backends.mpi import MpiBackend
from dpar.comm.backends.shm import ShmBackend


class TwoLevelBackend:
    """Checks and sums within each host, then between their first ranks. The rest is plain MPI."""

    def __init__(
        self, everyone: MpiBackend, host: ShmBackend | None, leaders: MpiBackend | None
    ) -> None:
        """`host` is None on a host with one rank, and `leaders` on all but a host's first rank."""
        self._host, self._leaders = host, leaders
        self.broadcast = everyone.broadcast
        self.allgather = everyone.allgather
        self.reduce_scatter = everyone.reduce_scatter

    def combine(self, header: Header) -> Header:
        if self._host is not None:
            header = self._host.combine(header)
        if self._leaders is not None:
            header = self._leaders.combine(header)
        # The first rank now has the maximum, so taking it again hands that to the others.
        return header if self._host is None else self._host.combine(header)

    def allreduce(self, buffer: Buffer, op: str) -> None:
        if self._host is not None:
            self._host.allreduce(buffer, op)
        if self._leaders is not None:
            self._leaders.allreduce(buffer, op)
        if self._host is not None:
            self._host.broadcast(buffer, 0)
