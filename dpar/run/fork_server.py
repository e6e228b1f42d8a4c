"""A process that has loaded the slow modules, and forks a rank whenever a stub asks for one.

Importing torch would take most of a restart. The server does it once, and outlives every attempt.
Between it and each rank stands a wrapper, which notes how the rank has ended.
"""

import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
from argparse import Namespace
from contextlib import suppress
from typing import NoReturn

from dpar.monitor.channel import Channel, Invitation, is_this_users, try_to_listen
from dpar.monitor.connection import MonitorConnection
from dpar.run.arguments import parse
from dpar.util.launch_detection import JOB_SIGNALS

DISMISSAL = signal.SIGURG  # It ends a server, and other processes ignore it.
_PR_SET_PDEATHSIG = 1


def start(name: str, options: Namespace, *, in_a_child: bool = True) -> None:
    """Be the server called `name`, or have a child be it for as long as this process lives.

    A rank is a fork from inside this call, so the caller must not catch the script's exceptions.
    """
    listener = socket.socket(socket.AF_UNIX)
    try_to_listen(listener, name)
    if not in_a_child:
        _serve(listener, options, is_resident=True)
    if not os.fork():
        _leave_the_group()
        _serve(listener, options, is_resident=True)
    listener.close()


def _serve(listener: socket.socket, options: Namespace, *, is_resident: bool) -> NoReturn:
    """Until the launcher has gone.

    No stub could start a server again that `is_resident`, so that one outlasts a lost connection.
    """
    for number in JOB_SIGNALS:  # Slurm sends them to every task.
        signal.signal(number, lambda *_: None)
    signal.signal(DISMISSAL, lambda *_: os._exit(0))
    inherited = dict(os.environ)
    for name in ["dpar.run.rank", *options.preload]:
        with suppress(Exception, SystemExit):  # The script will meet the same, and can report it.
            importlib.import_module(name)
    set_by_modules = dict(os.environ.items() - inherited.items())
    gc.freeze()  # Or each rank's first full collection would copy every page of these modules.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the wrappers.

    launcher: list[socket.socket] = []  # Known from the first stub on.
    while ready := select.select(
        [listener, *launcher], [], [], None if launcher else options.start_timeout
    )[0]:
        if ready != [listener]:
            with launcher.pop() as connection:
                if is_resident and connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    continue
            break
        stub = Channel(listener.accept()[0])
        match stub.next() if is_this_users(stub.socket) else None:
            case [fields, variables, follows_stub]:
                invitation = Invitation(*fields)
                with suppress(OSError):
                    launcher = launcher or [invitation.connect("fork server").socket]
                if launcher and not os.fork():
                    for each in (listener, *launcher):
                        each.close()
                    os.environ.update(variables | set_by_modules)
                    _take_files(stub.descriptors, has_pmi="PMI_FD" in variables)
                    _wrap(options, invitation, stub, follows_stub)
        stub.socket.close()
        for descriptor in stub.descriptors:
            os.close(descriptor)
    os._exit(0)


def _take_files(files: list[int], *, has_pmi: bool) -> None:
    """The stub's connection to mpiexec or Slurm comes last, after any standard streams."""
    if has_pmi:
        os.environ["PMI_FD"] = str(files.pop())
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)


def _wrap(
    options: Namespace, invitation: Invitation, stub: Channel, follows_stub: bool
) -> NoReturn:
    from dpar.run.rank import run_script

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection = MonitorConnection(invitation)
    stub.send("started")
    if not (pid := os.fork()):
        stub.socket.close()
        _start_afresh()
        run_script(options, connection)

    def follow_stub() -> None:
        with suppress(ProcessLookupError):
            while (message := stub.next())[0] == "signal":
                os.kill(pid, message[1])
            os.kill(pid, signal.SIGKILL)

    if follows_stub:
        threading.Thread(target=follow_stub, daemon=True).start()
    # It is never reaped here, so its id cannot come to mean another process.
    ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ending is not None
    status = ending.si_status << 8 if ending.si_code == os.CLD_EXITED else ending.si_status
    connection.record.note_wait_status(status)
    if status or not connection.record.is_finished:  # Its loader's workers, say, go with it.
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    connection.channel.socket.shutdown(socket.SHUT_WR)
    # The stub exits with this process, and mpiexec may then kill ranks that are still saving.
    while connection.channel.next()[0] not in ("closed", "lost"):
        pass
    os._exit(0)


def _leave_the_group() -> None:
    """Get no signal from a terminal, but do not outlive the parent."""
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _start_afresh() -> None:
    """Be as a new process would be."""
    _leave_the_group()
    for number in (*JOB_SIGNALS, DISMISSAL):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "numpy.random" in sys.modules:  # Python's own generator is seeded anew by a fork.
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


if __name__ == "__main__":  # On a host other than the launcher's, where the first stub starts it.
    parsed = parse(sys.argv[2:])
    if os.fork():  # So that it is no descendant of mpiexec, and is not ended with it.
        os._exit(0)
    with open(os.devnull, "r+") as nowhere:
        for descriptor in range(3):  # mpiexec and ssh wait for as long as their pipes are open.
            os.dup2(nowhere.fileno(), descriptor)
    _serve(socket.socket(fileno=int(sys.argv[1])), parsed, is_resident=False)
