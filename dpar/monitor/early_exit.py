"""Hydra overlooks a rank that fails before MPI_Init, in which the others then wait for ever."""

import atexit
import ctypes
import os
import select
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from dpar.errors import JobError
from dpar.util import launch_detection
from dpar.util.processes import ancestors, stat_of
from dpar.util.text import say

_USAGE_ERROR = 2


def report_failure_before_mpi() -> None:
    """Have Hydra told of it, when this process ends."""
    if "PMI_FD" in os.environ:
        atexit.register(_pass_on_exit_code, os.getpid())


def main(hydra: str, rank: str, message: str) -> None:
    """Read an exit code. If it is a failure and the process `rank` ends with it, end the job."""
    code = int.from_bytes(os.read(sys.stdin.fileno(), 1))
    # A shell script may outlive its failed program, and run another. If Hydra has anything to say,
    # that one has started MPI.
    while code and not select.select([int(hydra)], [], [], 0.05)[0]:
        if (stat := stat_of(int(rank))) is None or stat.state == "Z":
            if message and code != _USAGE_ERROR:
                say(message)
            time.sleep(launch_detection.FORWARD_S)
            launch_detection.abort_hydra(int(hydra), code)
            return


def _pass_on_exit_code(importer: int) -> None:
    if os.getpid() != importer or launch_detection.mpi_is_running():
        return
    hydra, rank = launch_detection.hydra_socket(), _process_that_hydra_started()
    if hydra is None or rank is None:
        return
    from dpar.monitor.connection import start_helper

    explained = isinstance(getattr(sys, "last_value", None), JobError)
    name = f"rank {os.environ.get('PMI_RANK')} on {socket.gethostname()}"
    message = "" if explained else f"{name} failed before start-up."
    with suppress(AttributeError, OSError):
        helper = start_helper("early_exit", rank, message, keep=hydra)
        assert helper.stdin is not None
        # Python does not tell its exit handlers the code. The C library does: `on_exit(f, x)` calls
        # `f(code, x)` at the very end, and `fputc(byte, file)` is a function of just that shape.
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p
        libc.on_exit(libc.fputc, ctypes.c_void_p(libc.fdopen(os.dup(helper.stdin.fileno()), b"w")))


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
