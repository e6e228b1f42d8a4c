"""A rank's place in the job, from its first communicator to its exit."""

import atexit
import os
import secrets
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from dpar.errors import InputError, JobError, MismatchError
from dpar.monitor import channel
from dpar.monitor.client import monitor_client
from dpar.monitor.waiter import Waiter, wait_until
from dpar.util.launch_detection import detect_launch
from dpar.util.text import say

if TYPE_CHECKING:
    from mpi4py import MPI

_LOST_HOST_S = 10  # After the timeout, whose report names the ranks and their last collectives.

_membership: "Membership | None" = None


class Membership:
    """Exception and exit hooks belong to the process, so there is one of these: `membership()`."""

    def __init__(self) -> None:
        self.client, self.pid = monitor_client(), os.getpid()
        self.status_record = self.client.status_record
        self.before_finalize: list[Callable[[], None]] = []
        # Communicators on which to meet at the end, each with its ranks. No other has more ranks.
        self._exit_barriers: list[tuple[MPI.Intracomm, set[int]]] = []
        self._start_error: BaseException | None = None
        self._exit_code, self._collectives_at_exit = 0, 0
        self._timeout_s = 0.0  # The latest communicator's.
        self._previous_hook: Callable[..., None] | None = None
        self._has_left = False

    @contextmanager
    def joining(self, timeout_s: float) -> Iterator[None]:
        """A block that starts MPI if need be, and makes a communicator."""
        try:
            with self.client.starting(timeout_s):
                yield
                if not self._exit_barriers:
                    self.status_record.name = f"rank 0 on {socket.gethostname()}"
                    self.client.update(size=1)
                    self.client.connection.record.is_finished = True
        except JobError as error:
            self._start_error = error
            self._catch_exceptions()
            if not (
                self._exit_barriers or self.client.connection.invitation
            ):  # The program may catch it.
                self.client.connection.record.is_finished = True
            raise

    def watch(self, comm: "MPI.Intracomm", timeout_s: float) -> Waiter:
        """Start timing the waits on `comm`. Collective."""
        from mpi4py import MPI

        world, mine = MPI.COMM_WORLD.Get_group(), comm.Get_group()
        members = mine.Translate_ranks(None, world)
        world.Free()
        mine.Free()
        if not self._exit_barriers:
            self.status_record.name = f"rank {MPI.COMM_WORLD.rank} on {socket.gethostname()}"
            self.client.update(rank=MPI.COMM_WORLD.rank, size=MPI.COMM_WORLD.size)
            self.client.connection.record.is_finished = False
            self._catch_exceptions()
            atexit.register(self._leave)
            # MPI deletes COMM_SELF's attributes first, should the program call MPI.Finalize().
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)
        if not any(ranks.issuperset(members) for _, ranks in self._exit_barriers):
            self._exit_barriers.append((MPI.Intracomm(comm.Dup()), set(members)))
            self._link_monitors(comm, members[0], timeout_s)
        is_world = len(members) == MPI.COMM_WORLD.size
        waiter = Waiter(comm.bcast(secrets.token_hex(8)), members, timeout_s, is_world=is_world)
        self.client.waiters[waiter.key], self._timeout_s = waiter, timeout_s
        return waiter

    def expect_exit(self, exit: SystemExit) -> None:
        """Note the code that the process is exiting with. It is void if a collective follows."""
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        self._exit_code, self._collectives_at_exit = code, self.status_record.collectives

    def _link_monitors(self, comm: "MPI.Intracomm", leader: int, timeout_s: float) -> None:
        """Have the monitors of all the ranks report to that of the first."""
        own = self.client.connection.coordinator_id
        coordinators, hosts = zip(*comm.allgather((own, socket.gethostname())), strict=True)
        if len(set(coordinators)) == 1:
            return
        invitation = None
        if comm.rank == 0:
            is_one_host = len(set(hosts)) == 1
            listener, invitation = channel.listen(timeout_s + _LOST_HOST_S, is_one_host=is_one_host)
            with listener:
                self.client.tell("lead", leader, invitation, descriptors=[listener.fileno()])
        invitation = comm.bcast(invitation)
        if own != coordinators[0]:
            self.client.tell("follow", leader, invitation)

    def _catch_exceptions(self) -> None:
        if self._previous_hook is None:
            self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if error is self._start_error and not detect_launch():
            say(str(error))
        elif error is self._start_error:
            self.client.fail(str(error), 1, "start-up")
        elif self._is_in_a_job():
            self._fail(error)
        elif self._previous_hook is not None:
            self._previous_hook(kind, error, trace)

    def _is_in_a_job(self) -> bool:
        """False in a fork of the rank, and once the rank has left."""
        return os.getpid() == self.pid and bool(self._exit_barriers) and not self._has_left

    def _fail(self, error: BaseException) -> NoReturn:
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        heading = f"{self.status_record.name} failed {self.status_record.where()}"
        if isinstance(error, InputError | JobError) and not isinstance(error, MismatchError):
            text = str(error) if error.on_every_rank else f"{heading}:\n{error}"
        else:  # For a mismatch, the traceback shows which call it was.
            text = f"{heading}:\n{''.join(traceback.format_exception(error))}"
            if self.status_record.hint and not isinstance(error, MismatchError):
                text += self.status_record.hint
        is_final = isinstance(error, InputError) and not isinstance(error, JobError)
        origin = [(at.f_code.co_filename, n) for at, n in traceback.walk_tb(error.__traceback__)]
        self.client.fail(text, 2 if is_final else 1, f"{type(error).__name__} at {origin[-1:]}")

    def _leave(self) -> None:
        if not self._is_in_a_job():
            return
        if error := _uncaught_error():  # A hook that replaced ours did not pass it on.
            self._fail(error)
        waiters = list(self.client.waiters.values())
        wait_until(lambda: all(each.device_is_idle() for each in waiters))
        code = self._exit_code if self._collectives_at_exit == self.status_record.collectives else 0
        self.client.update(exit_code=code, timeout_s=self._timeout_s)
        requests = [comm.Ibarrier() for comm, _ in self._exit_barriers]
        wait_until(lambda: requests[0].Testall(requests))
        try:
            self._run_end_checks(waiters)
        except Exception as failure:
            self._fail(failure)
        self._has_left = True
        self.client.stop_watching()
        self.client.connection.record.is_finished = True
        for close in list(self.before_finalize):
            close()

    def _run_end_checks(self, waiters: list[Waiter]) -> None:
        """Once all the ranks have left, let each open communicator run some last collectives."""
        mine, others = {each.key: each.sequence for each in waiters}, []
        for comm, _ in self._exit_barriers:
            others += comm.allgather(mine)
        for waiter in waiters:
            # Ranks that were interrupted at different calls cannot run another together.
            if all(each.get(waiter.key, mine[waiter.key]) == mine[waiter.key] for each in others):
                for check in waiter.end_checks:
                    check()


def membership() -> Membership:
    """This process's. The first call connects it to its host's monitor."""
    global _membership
    if _membership is None or _membership.pid != os.getpid():
        _membership = Membership()
    return _membership


def _uncaught_error() -> BaseException | None:
    """The exception that ended the program, if one did.

    Prompts and test runners store those that they catch in the same place. But a prompt sets
    `sys.ps1`, and a test runner's traceback does not begin in the outermost frame.
    """
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value
