"""Ties a rank to its host's monitor, and starts the monitor if there is none yet."""

import fcntl
import io
import os
import secrets
import socket
import struct
import subprocess
import sys
from pathlib import Path

from dpar.errors import JobError
from dpar.monitor.channel import Invitation, connect_on_this_host
from dpar.monitor.record import SharedRecord
from dpar.util import launch_detection

# From fcntl(2). Python has no names for them.
_F_SETOWN_EX, _F_OWNER_TID, _F_OWNER_PID = 15, 0, 1

_triggers: list[io.FileIO] = []


class MonitorConnection:
    """A socket that closes when the rank dies, and the record that tells where it was.

    Attributes:
        invitation: From dpar.run, whose process is then the coordinator.
        coordinator_id: The same for ranks whose monitors already report to the same one.
    """

    def __init__(self, invitation: Invitation | None = None, *, is_alone: bool = False) -> None:
        """A rank that `is_alone` in its communicator does not share a monitor."""
        self.invitation, self.record = invitation, SharedRecord()
        hydra = (
            launch_detection.hydra_socket()
            if invitation or launch_detection.detect_launch()
            else None
        )
        shared = [self.record.descriptor, *([] if hydra is None else [hydra])]
        name = (
            f"{invitation.run}-{invitation.attempt}"
            if invitation
            else launch_detection.local_job_name()
        )
        name = secrets.token_hex(16) if is_alone or name is None else name
        for _ in range(3):  # It may have reached the monitor of a job that is just ending.
            if channel := connect_on_this_host(name, _start_monitor):
                channel.send("join", invitation, descriptors=shared)
                match channel.next():
                    case ["welcome", coordinator_id]:
                        self.channel, self.coordinator_id = channel, coordinator_id
                        return
        raise JobError(
            f"dpar cannot start its monitor on {socket.gethostname()}, which needs "
            f"{sys.executable} to be a working Python."
        )


def _start_monitor(listener: socket.socket) -> None:
    start_helper("host", keep=listener.fileno()).communicate()


def start_helper(module: str, *arguments: object, keep: int) -> "subprocess.Popen[bytes]":
    """Call `main(keep, *arguments)` of one of these modules, out of a launcher's reach.

    The new process inherits the descriptor `keep`. It skips `site`, so as to start quickly.
    """
    program = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from dpar.monitor.{module} import main; main(*sys.argv[2:])"
    )
    words = map(str, [Path(__file__).parents[2], keep, *arguments])
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", program, *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[keep],
        env={name: value for name, value in os.environ.items() if name != "PMI_FD"},  # No rank.
        start_new_session=True,
    )


def trigger(number: int, thread_id: int | None = None) -> int:
    """A descriptor that raises the signal `number` here, or in one thread, when it is written to.

    Both ends of the pipe stay open in this process, because closing one would raise the signal too.
    """
    reading, writing = os.pipe()
    owner = (_F_OWNER_TID, thread_id) if thread_id else (_F_OWNER_PID, os.getpid())
    fcntl.fcntl(reading, _F_SETOWN_EX, struct.pack("ii", *owner))
    fcntl.fcntl(reading, fcntl.F_SETSIG, number)
    fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
    for descriptor in (reading, writing):
        _triggers.append(open(descriptor, "rb", buffering=0))  # noqa: SIM115
    return writing


def _close_triggers() -> None:
    """After its parent's `exec`, a fork would hold the last copies, and pull them as it ends."""
    for each in _triggers:
        each.close()


os.register_at_fork(after_in_child=_close_triggers)
