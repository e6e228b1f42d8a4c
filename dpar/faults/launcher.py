"""Finds out which launcher started this process, and whether the process is one of its ranks."""

import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dpar.util.processes import ancestors


class Launch(NamedTuple):
    """What the launcher's variables say. `size` is None if they do not give it."""

    launcher: str
    size: int | None
    local_rank: int


# Launcher, size variable, local rank variable. mpiexec inside a Slurm job sets Slurm's too.
_LAUNCHERS = (
    ("Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("an MPICH-style mpiexec or srun", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_LAUNCHERS_WITHOUT_SIZE = ("PMI_ID", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
_PARENTS_OF_RANKS = ("hydra", "mpiexec", "mpirun", "prte", "orte", "slurmstepd", "pals", "apinit")
# Together, these tell one job's rank from another's.
_IDENTITY = (
    *(size for _, size, _ in _LAUNCHERS),
    *_LAUNCHERS_WITHOUT_SIZE,
    *("PMI_FD", "PMIX_NAMESPACE", "SLURM_STEP_ID", "PALS_APID"),
)
_MARK = "DPAR_TAKEN_RANK"


def detect_launch() -> Launch | None:
    """How this rank was started, or None if it is no launcher's rank. This does not start MPI."""
    if was_started_by_a_rank():
        return None
    for launcher, size, local_rank in _LAUNCHERS:
        if size in os.environ:
            return Launch(launcher, int(os.environ[size]), int(os.environ.get(local_rank, 0)))
    if any(name in os.environ for name in _LAUNCHERS_WITHOUT_SIZE):
        return Launch("an MPI launcher", None, 0)
    return None


def mark_as_rank() -> None:
    """Tell the programs that this rank will run, which inherit its variables, that it is taken."""
    os.environ[_MARK] = f"{os.getpid()}:{_identity()}"


def was_started_by_a_rank() -> bool:
    """Whether this process descends from a rank, with no other launcher between the two."""
    rank, _, identity = os.environ.get(_MARK, "").partition(":")
    if identity != _identity() or rank == str(os.getpid()):
        return False
    for pid, name in ancestors():
        if str(pid) == rank:
            return True
        if name.startswith(_PARENTS_OF_RANKS):
            return False
    return True  # Its parent has ended, and left it to init.


def _identity() -> str:
    return ",".join(os.environ.get(name, "") for name in _IDENTITY)


def mpi_is_running() -> bool:
    """Whether MPI has been started, by dpar or by the program. This does not start it."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized()


def hydra_socket() -> int | None:
    """This rank's connection to Hydra, MPICH's mpiexec, or None under any other launcher."""
    with suppress(KeyError, OSError, ValueError):
        descriptor = int(os.environ["PMI_FD"])
        # The number may mean something else in a process that only inherited the variable.
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            pid, _ = peer_of(connection)
        if Path(f"/proc/{pid}/comm").read_text().startswith("hydra"):
            return descriptor
    return None


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    return pid, user
