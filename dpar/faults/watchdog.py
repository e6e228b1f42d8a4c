"""The thread that times every wait, and the protocol by which one rank speaks for the job."""

import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from mpi4py import MPI

from dpar.faults import report
from dpar.faults.journal import Journal
from dpar.faults.mailbox import Mailbox
from dpar.faults.waiter import MessageWait, Waiter
from dpar.util import supervision
from dpar.util.stacks import is_in_a_debugger, python_stacks
from dpar.util.text import say

_TICK_S = 0.1
_ANSWER_S = 1.5
_LATEST_WARNING_S = 60
_UNCHECKED_S = 4
# A nap this long means that the job was suspended, which is no rank's fault.
_SUSPENDED_S = 3
# Telling a few successors that a rank has left is enough: one of them will wait for it.
_SUCCESSORS_TOLD = 8
# What a rank sent before it left has arrived by then.
_IN_FLIGHT_S = 3
_TICKS_BETWEEN_LOOKS_FOR_A_DEBUGGER = 5


class Watchdog:
    """Watches the communicators made from the ranks of `comm`."""

    def __init__(self, comm: MPI.Intracomm, journal: Journal) -> None:
        self.comm = comm
        self.names: list[str] = comm.allgather(journal.name)
        self.is_timing_a_wait = False
        self._journal = journal
        self._mailbox = Mailbox(comm)
        self._waiters: dict[int, Waiter] = {}
        self._lock = threading.RLock()
        self._claimed: set[Hashable] = set()
        self._grants: dict[Hashable, bool] = {}
        self._statuses: dict[int, report.Status] = {}
        # For each rank that has left: its latest collectives, where it was, and when that was told.
        self._departed: dict[int, tuple[dict[int, int], str, float]] = {}
        self._farewell: tuple[object, ...] = ()  # What this rank said when it left.
        self._followers: set[int] = set()  # Ranks that have waited for a message of this one's.
        self._followed: set[int] = set()
        self._warned: set[tuple[int, ...]] = set()
        self._resumed_at = 0.0
        self._all_have_left = False
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread = threading.Thread(target=self._run, name="dpar-watchdog", daemon=True)
            self._thread.start()

    def watch(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters[waiter.key] = waiter
        if self._thread is None:
            waiter.while_idle = self._tick

    def unwatch(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters.pop(waiter.key, None)

    def devices_are_idle(self) -> bool:
        with self._lock, suppress(RuntimeError):  # `_check` reports errors.
            return not any(waiter.device_pending_since() for waiter in self._waiters.values())
        return False

    def announce_departure(self) -> MPI.Request:
        """Tell the others that this rank is done. The request completes when all of them are."""
        with self._lock:
            waiters = list(self._waiters.values())
            sequences = {waiter.key: waiter.sequence for waiter in waiters}
            successors: set[int] = set()
            for waiter in waiters:
                after = waiter.members.index(self.comm.rank) + 1
                ring = [*waiter.members[after:], *waiter.members[: after - 1]]
                successors.update(ring[:_SUCCESSORS_TOLD])
            self._farewell = ("departed", sequences, self._journal.where())
            for rank in successors | self._followers:
                self._mailbox.send(rank, *self._farewell)
            return self.comm.Ibarrier()

    def run_end_checks(self) -> None:
        """Once all the ranks have left, let each open communicator run some last collectives."""
        with self._lock:
            waiters, self._all_have_left = list(self._waiters.values()), True
        everyone = self.comm.allgather({waiter.key: waiter.sequence for waiter in waiters})
        for waiter in waiters:
            # Ranks that were interrupted at different calls cannot run another together.
            if all(everyone[rank].get(waiter.key) == waiter.sequence for rank in waiter.members):
                for check in waiter.end_checks:
                    check()

    def stop(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join()
        self.serve()

    def say_once(self, subject: Hashable, text: str) -> None:
        """Print `text`, unless another rank has spoken on `subject`."""
        if self._claim(subject):
            say(text)

    def abort(
        self, explain: Callable[[], str], exit_code: int = 1, cause: str = "a stall"
    ) -> NoReturn:
        """End the job. However many ranks call this, one of them prints its explanation.

        `cause` is the same for a failure that repeats, which dpar.run then does not retry.
        """
        if supervision.current is None:
            signal.alarm(30)  # MPI_Abort itself can block on a dead link.
        supervision.park_if_failed()
        if not self._claim("abort"):
            self._serve_until(lambda: False, 5 * _ANSWER_S)
        text = explain()
        supervision.park_if_failed()
        self._journal.settle()
        # Not sys.stderr, which another library's exception hook may have replaced by a buffer.
        with suppress(OSError), open(os.dup(2), "w", errors="backslashreplace") as stderr:
            stderr.write(f"dpar: {text.rstrip()}\n")
        self._tell_everyone("ending")
        # Let the other hosts hear of it, and the launcher forward what was printed.
        self._serve_until(lambda: False, 3 * _TICK_S)
        if supervision.current is not None:  # dpar.run ends the job, once a survivor has saved.
            supervision.current.report_failure(exit_code, cause)
            supervision.current.park()
        signal.alarm(5)
        MPI.COMM_WORLD.Abort(exit_code)
        time.sleep(3)  # MPICH's returns, and leaves it to the launcher to kill this process.
        os._exit(exit_code)

    def serve(self) -> None:
        """Answer the other ranks' watchdogs."""
        with self._lock:
            for sender, message in self._mailbox.receive():
                match message:
                    case ("claim", subject):
                        self._mailbox.send(sender, "grant", subject, subject not in self._claimed)
                        self._claimed.add(subject)
                    case ("grant", subject, granted):
                        self._grants[subject] = granted
                    case ("ask", key):
                        self._mailbox.send(sender, "status", self._status(key))
                    case ("status", status):
                        self._statuses[sender] = status
                    case ("departed", sequences, where):
                        self._departed[sender] = (sequences, where, time.monotonic())
                    case ("follow",) if self._farewell:
                        self._mailbox.send(sender, *self._farewell)
                    case ("follow",):
                        self._followers.add(sender)
                    case ("debugging",):
                        self._resumed_at = time.monotonic()
                    case ("ending",):
                        self._journal.settle()

    def _tell_everyone(self, news: str) -> None:
        with self._lock:
            for rank in range(self.comm.size):
                self._mailbox.send(rank, news)

    def _run(self) -> None:
        for tick in itertools.count():
            asleep_at = time.monotonic()
            if self._stop.wait(_TICK_S):
                return
            if time.monotonic() - asleep_at > _SUSPENDED_S:
                self._resumed_at = time.monotonic()
            if tick % _TICKS_BETWEEN_LOOKS_FOR_A_DEBUGGER == 0 and is_in_a_debugger():
                self._tell_everyone("debugging")
            self._tick()

    def _tick(self) -> None:
        if supervision.has_failed():  # MPI may crash if it is made to reach a dead rank.
            return
        self.serve()
        with self._lock:
            waiters = list(self._waiters.values())
        waits = [self._check(waiter) for waiter in waiters]
        messages = [(waiter, wait) for waiter in waiters for wait in list(waiter.message_waits)]
        for waiter, wait in messages:
            self._check_message(waiter, wait)
        self.is_timing_a_wait = any(waits) or bool(messages)

    def _check(self, waiter: Waiter) -> bool:
        """Whether this rank is waiting in `waiter`. Warns or ends the job if it should not be."""
        sequence = waiter.sequence
        place = f"collective {sequence}, {waiter.collective}"
        if self._journal.step:
            place += f", in step {self._journal.step}"
        try:
            since = waiter.device_pending_since() or waiter.waiting_since
        except RuntimeError as error:
            failure = f"{self._journal.name} had a GPU or NCCL error in or before {place}: {error}"
            self.abort(lambda: failure)
        if since is None or sequence != waiter.sequence:
            return False

        for rank, (sequences, where, _) in list(self._departed.items()):
            # A rank lists only its open communicators. One that it closed, it saw to the end.
            if sequences.get(waiter.key, sequence) < sequence and not self._all_have_left:
                self.abort(partial(self._explain_departure, rank, where, place))

        waited_s = time.monotonic() - max(since, self._resumed_at)
        if waiter.unchecked and waited_s > _UNCHECKED_S:
            self._look_for_a_mismatch(waiter, waited_s)
        if waited_s > waiter.timeout_s:
            self.abort(lambda: self._explain_timeout(waiter, place))
        subject = (waiter.key, sequence)
        if waited_s > min(waiter.timeout_s / 2, _LATEST_WARNING_S) and subject not in self._warned:
            self._warned.add(subject)
            if self._claim(subject):
                cause = report.stall_cause(sequence, self._ask(waiter))
                if waiter.sequence == sequence:
                    say(
                        f"warning: waited {waited_s:.0f} s in {place}. {cause} "
                        f"The job ends after {waiter.timeout_s:g} s."
                    )
        return True

    def _look_for_a_mismatch(self, waiter: Waiter, waited_s: float) -> None:
        """A host that waits for its GPU, behind a call that another rank never makes, is stuck."""
        subject = (waiter.key, waiter.sequence, int(waited_s).bit_length())  # Ever more rarely.
        if subject not in self._warned:
            self._warned.add(subject)
            if self._claim(subject) and (text := report.disagreement(self._ask(waiter))):
                self.abort(lambda: text, cause="a mismatch")

    def _check_message(self, waiter: Waiter, wait: MessageWait) -> None:
        """As `_check`, for a send or a receive."""
        now, peers = time.monotonic(), [waiter.members[rank] for rank in wait.peers]
        if now - wait.since < _TICK_S:
            return
        with self._lock:
            for rank in set(peers) - self._followed:
                self._mailbox.send(rank, "follow")
            self._followed.update(peers)
        if all(rank in self._departed for rank in peers):
            last = max(peers, key=lambda rank: self._departed[rank][2])
            _, where, heard_at = self._departed[last]
            # A rank may leave without waiting for its sends, so give those the time to start.
            if now - max(heard_at, wait.since) > _IN_FLIGHT_S:
                self.abort(partial(self._explain_departure, last, where, wait.label))

        waited_s = now - max(wait.since, self._resumed_at)
        if waited_s > wait.timeout_s:
            self.abort(lambda: self._explain_message_timeout(wait, self._ask(waiter, peers)))
        if waited_s > min(wait.timeout_s / 2, _LATEST_WARNING_S) and not wait.has_warned:
            wait.has_warned = True
            if self._claim((wait.label, *peers)):
                cause = report.message_stall_cause(self._ask(waiter, peers))
                say(
                    f"warning: {self._journal.name} waited {waited_s:.0f} s in {wait.label}. "
                    f"{cause} The job ends after {wait.timeout_s:g} s."
                )

    def _explain_departure(self, rank: int, where: str, place: str) -> str:
        return (
            f"{self.names[rank]} exited {where}, while {self._journal.name} waits for it "
            f"in {place}.\nIt called sys.exit or left its loop early; "
            "every rank must run the same collectives."
        )

    def _explain_message_timeout(
        self, wait: MessageWait, statuses: dict[str, report.Status | None]
    ) -> str:
        return (
            f"{self._journal.name} timed out after {wait.timeout_s:g} s in {wait.label}. "
            f"{report.message_stall_cause(statuses)}\n"
            f"{report.stall_details(math.inf, statuses)}\n"
            "If the wait was expected, raise the timeout."
        )

    def _explain_timeout(self, waiter: Waiter, place: str) -> str:
        statuses = self._ask(waiter)
        return (
            f"timed out after {waiter.timeout_s:g} s in {place}. "
            f"{report.stall_cause(waiter.sequence, statuses)}\n"
            f"{report.stall_details(waiter.sequence, statuses)}\n"
            "If the wait was expected, raise the timeout."
        )

    def _claim(self, subject: Hashable) -> bool:
        """Whether this rank is the first to raise `subject`, by the first arbiter to answer."""
        for arbiter in sorted({0, min(1, self.comm.size - 1), self.comm.size - 1}):
            with self._lock:
                self._mailbox.send(arbiter, "claim", subject)
            if self._serve_until(lambda: subject in self._grants, _ANSWER_S):
                return self._grants.pop(subject)
        return True

    def _ask(self, waiter: Waiter, only: Sequence[int] = ()) -> dict[str, report.Status | None]:
        ranks = only or waiter.members
        with self._lock:
            self._statuses.clear()
            for rank in ranks:
                self._mailbox.send(rank, "ask", waiter.key)
        self._serve_until(lambda: len(self._statuses) >= len(ranks), _ANSWER_S)
        return {self.names[rank]: self._statuses.get(rank) for rank in ranks}

    def _status(self, key: int) -> report.Status:
        waiter = self._waiters.get(key)
        sequence = waiter.sequence if waiter else 0
        everyone = self._waiters.values()
        waits = [each.collective for each in everyone if each.waiting_since is not None]
        waits += [wait.label for each in everyone for wait in list(each.message_waits)]
        calls = {**waiter.unchecked, sequence: waiter.collective} if waiter else {}
        recent = tuple(self._journal.recent)
        return report.Status(sequence, recent, python_stacks(), tuple(waits), calls)

    def _serve_until(self, done: Callable[[], bool], limit_s: float) -> bool:
        deadline = time.monotonic() + limit_s
        while True:
            self.serve()
            if done() or time.monotonic() > deadline:
                return done()
            time.sleep(0.005)
