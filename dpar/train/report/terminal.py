"""Whether rank 0's output ends up on a terminal."""

import os
import sys

from dpar.host import detect_launch
from dpar.util.processes import ancestors

_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun", "srun")


def terminal_columns() -> int | None:
    """Its width, or None if there is none.

    A rank's own stream says nothing: MPICH gives every rank a pipe and Open MPI a pseudo-terminal,
    wherever the launcher's output goes. So this looks at the launcher's, if it is on this host.
    """
    try:
        if detect_launch() is None:
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
        process = next((pid for pid, name in ancestors() if name.startswith(_LAUNCHERS)), None)
        if process is None:
            return None
        target = os.readlink(f"/proc/{process}/fd/1")
        if not target.startswith(("/dev/pts/", "/dev/tty")):
            return None
        descriptor = os.open(target, os.O_WRONLY | os.O_NOCTTY)
        try:
            return os.get_terminal_size(descriptor).columns or 80
        finally:
            os.close(descriptor)
    except OSError:
        return None
