"""Guards for the time before MPI is up, when there is no watchdog yet.

MPI_Init waits for ever for a rank that never calls it.
"""

import atexit
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from dpar.comm import launcher
from dpar.comm.watch.exit_code import exit_code, record_exits
from dpar.comm.watch.report import say
from dpar.errors import JobError

# A process rather than a thread, because MPI_Init holds the GIL. Every launcher ends the job when
# a rank dies of SIGKILL. A fork of a dead rank can hold the pipe open, and by then the timer's
# parent is a stranger that adopted it.
_TIMER = """
import os, select, sys
rank, delay_s, message = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
if not select.select([0], [], [], delay_s)[0] and os.getppid() == rank:
    print(message, file=sys.stderr, flush=True)
    os.kill(rank, 9)
"""
_LONGEST_S = 1e8
_USAGE_ERROR = 2


@contextmanager
def deadline(timeout_s: float) -> Iterator[None]:
    launch = launcher.detect()
    if launch is None:
        yield
        return
    message = (
        f"dpar: timed out on {socket.gethostname()} after {timeout_s:g} s in start-up: some rank "
        "exited or stalled before create_communicator(), or its host cannot be reached."
    )
    # Staggered, so that the first to speak ends the job before the others do.
    delay_s = min(timeout_s + launch.local_rank, _LONGEST_S)
    command = [sys.executable, "-I", "-S", "-c", _TIMER, str(os.getpid()), str(delay_s), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as timer:
        try:
            yield
        finally:
            timer.kill()


def guard_exits() -> None:
    """Under a launcher, learn the exit code, and report a failure that comes before MPI_Init."""
    if launcher.detect() is not None:
        record_exits()
    if os.environ.get("PMI_FD", "").isdigit():
        atexit.register(_tell_hydra, os.getpid(), int(os.environ["PMI_FD"]))
        _fail_hard_exits()


def _fail_hard_exits() -> None:
    """After `os._exit(0)`, MPICH's mpiexec kills the other ranks, and may still exit with 0."""
    rank, plain_exit = os.getpid(), os._exit

    def _exit(status: int) -> NoReturn:
        in_job = os.getpid() == rank and launcher.mpi_is_running()
        unfinished = in_job and not sys.modules["mpi4py.MPI"].Is_finalized()
        plain_exit(status or int(unfinished))

    os._exit = _exit


def _tell_hydra(pid: int, descriptor: int) -> None:
    """MPICH's mpiexec overlooks a rank that fails before MPI_Init."""
    error = getattr(sys, "last_value", None)
    code = 1 if error else exit_code()
    if os.getpid() != pid or not code or launcher.mpi_is_running():
        return
    with suppress(OSError, ValueError), socket.socket(fileno=os.dup(descriptor)) as pmi:
        # In a process that a rank has started, the number may mean something else.
        credentials = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        peer, _, _ = struct.unpack("iII", credentials)
        if Path(f"/proc/{peer}/comm").read_text().startswith("hydra"):
            if not isinstance(error, JobError) and code != _USAGE_ERROR:
                rank = os.environ.get("PMI_RANK")
                say(f"rank {rank} on {socket.gethostname()} failed before start-up.")
            time.sleep(0.3)  # For the launcher to forward what was printed.
            pmi.sendall(f"cmd=abort exitcode={code}\n".encode())


def report_once_per_host(trap: JobError) -> None:
    """Without MPI the processes cannot pick a speaker, so go by the launcher's numbering."""
    launch, previous = launcher.detect(), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not trap:
            previous(kind, error, trace)
        elif launch is None or launch.local_rank == 0:
            say(str(error))
        else:
            time.sleep(3)  # Launchers kill the speaker as soon as any process fails.

    sys.excepthook = hook
