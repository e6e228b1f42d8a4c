"""What Linux shows of processes, and allows them."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Stat(NamedTuple):
    """Some fields of proc_pid_stat(5)."""

    name: str
    state: str
    parent: int
    major_faults: int
    wait_status: int  # From its exit until its parent has taken it.


def stat_of(pid: int) -> Stat | None:
    """None if the process is gone, or hidden."""
    try:
        name, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    except OSError:
        return None
    fields = rest.split()
    return Stat(name.partition("(")[2], fields[0], int(fields[1]), int(fields[9]), int(fields[-1]))


def raise_file_limit() -> None:
    """For a process that has several descriptors for each rank."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def ancestors() -> Iterator[tuple[int, str]]:
    """The id and the name of this process's parent, then its parent's, and so on."""
    pid = os.getppid()
    while stat := stat_of(pid):
        yield pid, stat.name
        pid = stat.parent
