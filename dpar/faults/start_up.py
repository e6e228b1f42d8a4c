"""Guards for the time before MPI is up, when there is no watchdog yet.

MPI_Init waits for ever for a rank that never calls it.
"""

import atexit
import ctypes
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType

from dpar.errors import JobError
from dpar.faults import launcher
from dpar.util.processes import ancestors
from dpar.util.text import say

_LONGEST_S = 1e8


def start_sentinel(*arguments: object, keep: list[int]) -> "subprocess.Popen[bytes]":
    """Run sentinel.py with `arguments` and the descriptors in `keep`, out of a launcher's reach."""
    script = Path(__file__).with_name("sentinel.py")
    return subprocess.Popen(
        [sys.executable, "-I", "-S", script, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=keep,
        start_new_session=True,
    )


@contextmanager
def deadline(timeout_s: float) -> Iterator[None]:
    """End the job if the block takes longer than `timeout_s`."""
    launch = launcher.detect_launch()
    if launch is None:
        yield
        return
    message = (
        f"timed out on {socket.gethostname()} after {timeout_s:g} s in start-up: some rank "
        "exited or stalled before create_communicator(), or its host cannot be reached."
    )
    # Staggered, so that the first to speak ends the job before the others do.
    delay_s = min(timeout_s + launch.local_rank, _LONGEST_S)
    with start_sentinel("watch_deadline", os.getpid(), delay_s, message, keep=[]) as timer:
        try:
            yield
        finally:
            timer.kill()


def report_failure_before_mpi() -> None:
    """Hydra overlooks a rank that fails before MPI_Init. Have it told, when this process ends."""
    if "PMI_FD" in os.environ:
        atexit.register(_pass_on_exit_code, os.getpid())


def _pass_on_exit_code(importer: int) -> None:
    if os.getpid() != importer or launcher.mpi_is_running():
        return
    hydra, rank = launcher.hydra_socket(), _process_that_hydra_started()
    if hydra is None or rank is None:
        return
    explained = isinstance(getattr(sys, "last_value", None), JobError)
    name = f"rank {os.environ.get('PMI_RANK')} on {socket.gethostname()}"
    message = "" if explained else f"{name} failed before start-up."
    with suppress(AttributeError, OSError):
        sentinel = start_sentinel("watch_exit", rank, hydra, message, keep=[hydra])
        assert sentinel.stdin is not None
        _write_exit_code_to(sentinel.stdin.fileno())


def _write_exit_code_to(descriptor: int) -> None:
    """Have the exit code written as one byte, after Python has shut down.

    Python does not tell its exit handlers the code. The C library does: `on_exit(f, x)` calls
    `f(code, x)` at the very end, and `fputc(byte, file)` is a function of just that shape.
    """
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fdopen(os.dup(descriptor), b"w"))
    libc.on_exit(libc.fputc, file)


def _process_that_hydra_started() -> int | None:
    """This process, or a shell script around it. None if another Python program started it."""
    child = os.getpid()
    for pid, name in ancestors():
        if name.startswith("hydra"):
            return child
        if Path(os.path.realpath(f"/proc/{pid}/exe")).name.startswith("python"):
            break
        child = pid
    return None


def report_once_per_host(trap: JobError) -> None:
    """Print `trap`, if it goes uncaught, on one rank a host. Without MPI they cannot pick one."""
    launch, previous = launcher.detect_launch(), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error is not trap:
            previous(kind, error, trace)
        elif launch is None or launch.local_rank == 0:
            say(str(error))
        else:
            time.sleep(3)  # Launchers kill the speaker as soon as any process fails.

    sys.excepthook = hook
