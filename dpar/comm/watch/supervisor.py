"""Puts this process under watch from its first communicator to its exit."""

import atexit
import os
import secrets
import socket
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache
from types import TracebackType

from mpi4py import MPI

from dpar.comm.watch.exit_code import exit_code
from dpar.comm.watch.group import Group, wait_until
from dpar.comm.watch.journal import Journal
from dpar.comm.watch.lifeline import Lifeline
from dpar.comm.watch.watchdog import Watchdog
from dpar.errors import InputError, JobError

# How long a rank that exits with an error waits for the others to do the same.
_FAILED_EXIT_GRACE_S = 5


class Supervisor:
    """Exception and exit hooks belong to the process, so there is one of these: `supervisor()`."""

    def __init__(self) -> None:
        self.journal = Journal(f"rank {MPI.COMM_WORLD.rank} on {socket.gethostname()}")
        self.before_finalize: list[Callable[[], None]] = []
        self._watchdogs: list[Watchdog] = []
        self._lifelines: list[Lifeline] = []
        self._pid = os.getpid()
        self._left = False
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_exception
        atexit.register(self._leave)
        # MPI deletes COMM_SELF's attributes first, should the program call MPI.Finalize() itself.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(key, True)

    def watch(self, comm: MPI.Intracomm, timeout_s: float) -> tuple[Group, list[str]]:
        """Start timing the waits on `comm`, and name its ranks. Collective."""
        for watchdog in self._watchdogs:
            members = comm.group.Translate_ranks(None, watchdog.comm.group)
            if MPI.UNDEFINED not in members:
                break
        else:
            watchdog, members = Watchdog(comm.Dup(), self.journal), list(range(comm.size))
            self._watchdogs.append(watchdog)
            host = split_by_host(comm)
            self._lifelines.append(Lifeline(host, self.journal))
            host.Free()
        group = Group(comm.bcast(secrets.randbits(63)), members, timeout_s)
        watchdog.watch(group)
        return group, [watchdog.names[member] for member in members]

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid or self._left or not self._watchdogs:
            self._previous_hook(kind, error, trace)
            return
        sys.stdout.flush()
        heading = f"{self.journal.name} failed {self.journal.where()}"
        if kind in (InputError, JobError):
            text = str(error) if getattr(error, "on_every_rank", False) else f"{heading}:\n{error}"
        else:
            text = f"{heading}:\n{''.join(traceback.format_exception(error))}"
        self._watchdogs[0].abort(lambda: text, 2 if kind is InputError else 1)

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._left:
            return
        wait_until(lambda: all(each.devices_are_idle() for each in self._watchdogs), self._serve)
        requests = [watchdog.announce_departure() for watchdog in self._watchdogs]
        code, deadline = exit_code(), time.monotonic() + _FAILED_EXIT_GRACE_S
        if code not in (0, os.EX_TEMPFAIL):
            wait_until(
                lambda: MPI.Request.Testall(requests) or time.monotonic() > deadline, self._serve
            )
            if not MPI.Request.Testall(requests):
                text = f"{self.journal.name} exited with code {code} {self.journal.where()}."
                self._watchdogs[0].abort(lambda: text, code)
        # No timeout: a rank may well go on alone, to evaluate or export. One that needs this rank
        # again hears that it has left, and ends the job.
        wait_until(lambda: MPI.Request.Testall(requests), self._serve)
        self._left = True
        self.journal.settle()
        for close in self.before_finalize:
            close()
        for watchdog in self._watchdogs:
            watchdog.stop()
        for lifeline in self._lifelines:
            lifeline.close()

    def _serve(self) -> None:
        for watchdog in self._watchdogs:
            watchdog.serve()


@cache
def supervisor() -> Supervisor:
    return Supervisor()


def split_by_host(comm: MPI.Intracomm) -> MPI.Intracomm:
    return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank))
