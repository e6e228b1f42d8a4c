"""Finds out which launcher started this process, and whether the process is one of its ranks."""

import hashlib
import itertools
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dpar.util.processes import ancestors

# What launchers and schedulers pass on to a job.
JOB_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
FORWARD_S = 0.3  # For a launcher to forward what a rank has printed.


class Launch(NamedTuple):
    """What the launcher's variables say. `size` is None if they do not give it."""

    launcher: str
    size: int | None
    local_rank: int


# Launcher, size variable, local rank variable. mpiexec inside a Slurm job sets Slurm's too.
# `srun --mpi=pmi2` sets PMI_SIZE, but gives the local rank only in Slurm's own variable.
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
# Slurm has no such variables, so they mean that an mpiexec is nearer to this process than srun is.
SET_ONLY_BY_MPIEXEC = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID")
_SHELLS = ("bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")
_SHELL_OPTIONS_WITH_A_VALUE = ("--init-file", "--rcfile", "-o", "-O")


def detect_launch() -> Launch | None:
    """How this rank was started, or None if it is no launcher's rank. This does not start MPI."""
    if was_started_by_a_rank() or _only_inherited_a_slurm_task():
        return None
    for launcher, size, local_rank in _LAUNCHERS:
        if size in os.environ:
            position = os.environ.get(local_rank, os.environ.get("SLURM_LOCALID", 0))
            return Launch(launcher, int(os.environ[size]), int(position))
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


def _only_inherited_a_slurm_task() -> bool:
    """Whether srun's variables describe a task other than this process, which then runs alone.

    In `srun -n4 --pty bash`, three shells end at once and the fourth passes its variables on: to
    each command typed there, and through sbatch to other jobs' scripts. The variables cannot tell
    that from `srun -n4 --pty python`, which starts four true ranks, so this looks at the parents.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return False
    if any(name in os.environ for name in SET_ONLY_BY_MPIEXEC):
        return False
    if _differ("PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
        return False  # Some other launcher has set it since.
    with suppress(OSError):  # A parent has ended, or is hidden from this user.
        for pid, name in ancestors():
            if name.startswith(_PARENTS_OF_RANKS):
                return ".batch]" in _command_line(pid)  # As in "slurmstepd: [12.batch]".
            if "SLURM_PTY_PORT" in os.environ and name in _SHELLS and _is_prompting(pid):
                # Only here, because a batch script gets a new SLURM_PROCID.
                return not _differ("PMI_RANK", "SLURM_PROCID")
    return False


def _differ(*variables: str) -> bool:
    return len({os.environ[name] for name in variables if name in os.environ}) > 1


def _is_prompting(shell: int) -> bool:
    """Whether a shell takes its commands from a terminal, and not from a script or `-c`."""
    for previous, argument in itertools.pairwise(_command_line(shell).split("\0")[:-1]):
        if not argument.startswith(("-", "+")) and previous not in _SHELL_OPTIONS_WITH_A_VALUE:
            return False
    try:
        return os.readlink(f"/proc/{shell}/fd/0").startswith("/dev/pts/")
    except PermissionError:  # From inside a container. The step does have a terminal.
        return True


def _command_line(pid: int) -> str:
    return Path(f"/proc/{pid}/cmdline").read_text(errors="replace")


def has_own_user_namespace() -> bool:
    """Whether this rank is in one that its launcher is not, as when each has its own container."""
    try:
        mine = os.readlink("/proc/self/ns/user")
        is_the_hosts = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    except OSError:  # The kernel has no user namespaces.
        return False
    with suppress(OSError):  # Another namespace's processes are hidden.
        for pid, name in [] if is_the_hosts else ancestors():
            if name.startswith(_PARENTS_OF_RANKS):
                return os.readlink(f"/proc/{pid}/ns/user") != mine
    return not is_the_hosts


def local_job_name() -> str | None:
    """The same for one job's ranks on one host, before MPI is up. None if that is not known."""
    for pid, name in ancestors() if detect_launch() else ():
        if name.startswith(_PARENTS_OF_RANKS):
            # One daemon may serve several jobs, and containers may share a network but no ids.
            job = [os.environ.get(each) for each in ("PMIX_NAMESPACE", "PALS_APID")]
            place = pid, os.readlink("/proc/self/ns/pid"), socket.gethostname(), job
            return hashlib.sha256(repr(place).encode()).hexdigest()[:32]
    return None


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
            connection.setblocking(True)  # `socket.setdefaulttimeout` would change MPI's too.
        if Path(f"/proc/{pid}/comm").read_text().startswith("hydra"):
            return descriptor
    return None


def abort_hydra(descriptor: int, code: int) -> None:
    """Have it end the job with `code`. `descriptor` is a rank's `hydra_socket()`."""
    with suppress(OSError):
        os.write(descriptor, f"cmd=abort exitcode={code}\n".encode())


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    return pid, user
