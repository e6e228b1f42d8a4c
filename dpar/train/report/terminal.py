"""Whether rank 0's output ends up on a terminal."""

import os
import sys
from pathlib import Path

from dpar.comm import launcher

_LAUNCHERS = ("mpiexec", "mpirun", "prterun", "orterun", "srun")


def terminal_columns() -> int | None:
    """Its width, or None if there is none.

    A rank's own stream says nothing: MPICH gives every rank a pipe and Open MPI a pseudo-terminal,
    wherever the launcher's output goes. So this looks at the launcher's, if it is on this host.
    """
    try:
        if launcher.detect() is None:
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
        process = os.getppid()
        while not Path(f"/proc/{process}/comm").read_text().startswith(_LAUNCHERS):
            process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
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
