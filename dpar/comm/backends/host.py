"""Chooses and connects the back end for arrays in host memory."""

from collections.abc import Callable

from mpi4py import MPI

from dpar.comm.backends.base import HostBackend
from dpar.comm.backends.mpi import MpiBackend
from dpar.comm.backends.segment import open_segment
from dpar.comm.backends.shm import ShmBackend
from dpar.comm.backends.two_level import TwoLevelBackend
from dpar.monitor.waiter import Wait
from dpar.util.text import say


def split_by_host(comm: MPI.Intracomm) -> MPI.Intracomm:
    """A new communicator of the ranks of `comm` that are on this host. Collective."""
    return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank))


def connect_host_backend(
    comm: MPI.Intracomm,
    wait: Wait,
    on_close: Callable[[Callable[[], None]], object],
    *,
    shared_memory: bool,
) -> HostBackend:
    """Collective. The back end has `comm` to itself from here on, and polls through `wait`.

    `on_close` is given whatever must be called to free the back end.
    """
    everyone = MpiBackend(comm, wait)
    if not shared_memory:
        return everyone

    host = split_by_host(comm)
    local_rank, local_size = host.rank, host.size
    local, problem = None, None
    if local_size > 1:
        try:
            local = ShmBackend(open_segment(host, wait))
        except OSError as error:
            problem = f"on {MPI.Get_processor_name()}, {error}"
    host.Free()
    if problems := [text for text in comm.allgather(problem) if text]:
        if comm.rank == 0:
            say(
                f"warning: {problems[0]}. Falling back to plain MPI, which is slower. Enlarge "
                "shared memory: --shm-size in Docker, a memory-backed emptyDir in Kubernetes."
            )
        return everyone
    if local is not None and local_size == comm.size:
        return local
    leaders = comm.Split(0 if local_rank == 0 else MPI.UNDEFINED, comm.rank)
    if local_rank != 0:
        return TwoLevelBackend(everyone, local, None)
    on_close(leaders.Free)
    return TwoLevelBackend(everyone, local, MpiBackend(MPI.Intracomm(leaders), wait))
