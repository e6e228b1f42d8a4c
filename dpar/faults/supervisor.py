"""Puts this process under watch from its first communicator to its exit."""

import atexit
import math
import os
import secrets
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import TracebackType
from typing import NoReturn

from mpi4py import MPI

from dpar.errors import InputError, JobError, MismatchError
from dpar.faults.journal import Journal
from dpar.faults.lifeline import Lifeline
from dpar.faults.peers import Peers
from dpar.faults.standstill import standstill_watch
from dpar.faults.waiter import Waiter, wait_until
from dpar.faults.watchdog import Watchdog
from dpar.util import supervision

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
        self._exit_code, self._collectives_at_exit = 0, 0
        self._timeout_s = 0.0  # The latest communicator's.
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_exception
        atexit.register(self._leave)
        # MPI deletes COMM_SELF's attributes first, should the program call MPI.Finalize() itself.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(key, True)

    def watch(self, comm: MPI.Intracomm, timeout_s: float) -> Waiter:
        """Start timing the waits on `comm`. Collective."""
        for watchdog in self._watchdogs:
            members = _ranks_in(watchdog.comm, comm)
            if MPI.UNDEFINED not in members:
                break
        else:
            watchdog, members = Watchdog(comm.Dup(), self.journal), list(range(comm.size))
            self._watchdogs.append(watchdog)
            if comm.allreduce(MPI.Query_thread(), MPI.MIN) == MPI.THREAD_MULTIPLE:
                standstill_watch().add_peers(Peers(watchdog))
            # Under dpar.run, a rank's keeper reports its death.
            if not comm.allreduce(supervision.current is not None, MPI.LAND):
                host = split_by_host(comm)
                self._lifelines.append(Lifeline(host, self.journal))
                host.Free()
        waiter = Waiter(comm.bcast(secrets.randbits(63)), members, timeout_s)
        watchdog.watch(waiter)
        self._timeout_s = timeout_s
        return waiter

    def unwatch(self, waiter: Waiter) -> None:
        for watchdog in self._watchdogs:
            watchdog.unwatch(waiter)

    def expect_exit(self, exit: SystemExit) -> None:
        """Note the code that the process is exiting with. It is void if a collective follows."""
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        self._exit_code, self._collectives_at_exit = code, self.journal.collectives

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if self._is_in_a_job():
            self._fail(error)
        self._previous_hook(kind, error, trace)

    def _is_in_a_job(self) -> bool:
        """False in a fork of the rank, and once the rank has left."""
        return os.getpid() == self._pid and bool(self._watchdogs) and not self._left

    def _fail(self, error: BaseException) -> NoReturn:
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        heading = f"{self.journal.name} failed {self.journal.where()}"
        if isinstance(error, InputError | JobError) and not isinstance(error, MismatchError):
            text = str(error) if error.on_every_rank else f"{heading}:\n{error}"
        else:  # For a mismatch, the traceback shows which call it was.
            text = f"{heading}:\n{''.join(traceback.format_exception(error))}"
            if self.journal.hint and not isinstance(error, MismatchError):
                text += self.journal.hint
        if supervision.current is not None and getattr(error, "on_every_rank", False):
            supervision.current.rescuer = None  # After drift, say, the state itself is in doubt.
        is_final = isinstance(error, InputError) and not isinstance(error, JobError)
        origin = [
            (each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)
        ]
        cause = f"{type(error).__name__} at {origin[-1:]}"
        self._watchdogs[0].abort(lambda: text, 2 if is_final else 1, cause)

    def _leave(self) -> None:
        if not self._is_in_a_job():
            return
        if error := _uncaught_error():  # A hook that replaced ours did not pass it on.
            self._fail(error)
        wait_until(lambda: all(each.devices_are_idle() for each in self._watchdogs), self._serve)
        standstill_watch().leave()
        requests = [watchdog.announce_departure() for watchdog in self._watchdogs]

        def all_leave_within(limit_s: float) -> bool:
            deadline = time.monotonic() + limit_s
            wait_until(
                lambda: MPI.Request.Testall(requests) or time.monotonic() > deadline, self._serve
            )
            return MPI.Request.Testall(requests)

        name, where = self.journal.name, self.journal.where()
        code = self._exit_code if self._collectives_at_exit == self.journal.collectives else 0
        if code not in (0, os.EX_TEMPFAIL) and not all_leave_within(_FAILED_EXIT_GRACE_S):
            text = f"{name} exited with code {code} {where}."
            self._watchdogs[0].abort(lambda: text, code, f"exit code {code}")
        # Only a warning: a rank may well go on alone, to evaluate or export. One that needs this
        # rank again hears that it has left, and ends the job.
        if not all_leave_within(self._timeout_s):
            self._watchdogs[0].say_once(
                "left",
                f"warning: {name} exited {self._timeout_s:g} s ago, {where}, but other ranks are "
                "still running. If they are waiting for it, stop the job.",
            )
            all_leave_within(math.inf)
        try:
            for watchdog in self._watchdogs:
                watchdog.run_end_checks()
        except Exception as failure:
            self._fail(failure)
        self._left = True
        standstill_watch().stop()
        self.journal.settle()
        for close in list(self.before_finalize):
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
    """The process's supervisor. The first call installs its hooks."""
    return Supervisor()


def split_by_host(comm: MPI.Intracomm) -> MPI.Intracomm:
    """A new communicator of the ranks of `comm` that are on this host. Collective."""
    return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank))


def _ranks_in(whole: MPI.Intracomm, part: MPI.Intracomm) -> list[int]:
    whole_group, part_group = whole.Get_group(), part.Get_group()
    ranks = part_group.Translate_ranks(None, whole_group)
    whole_group.Free()
    part_group.Free()
    return ranks


def _uncaught_error() -> BaseException | None:
    """The exception that ended the program, if one did.

    Prompts and test runners store those that they catch in the same place. But a prompt sets
    `sys.ps1`, and a test runner's traceback does not begin in the outermost frame.
    """
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value
