"""Decides, from what it is told about the ranks, when to warn and when to end the job."""

import math
import os
import signal
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from dpar.monitor import report
from dpar.monitor.channel import Message
from dpar.monitor.status import Activity, Exit, PendingWait, Status, Verdict
from dpar.util.text import say_without_blocking

# The poll slows down in a large job, so that the coordinator's work does not grow.
_SHORTEST_POLL_S, _LONGEST_POLL_S, _POLL_S_A_RANK = 0.25, 5, 0.004
_ANSWER_S = 1.25
_LATEST_WARNING_S = 60
_UNCHECKED_S = 4
_IN_FLIGHT_S = 3  # What a rank sent before it left has arrived by then.
_FAILED_EXIT_S = 5  # For the others to exit with an error too.
_SUSPENDED_S = 3  # A rank that answers after such a silence was suspended, which is no fault.
# Computing for long is seldom a fault, but an endless loop or a wait for a hung GPU looks the same.
_WORK_COUNTS = 0.1


@dataclass
class _KnownRank:
    status: Status
    heard_at: float
    resumed_at: float
    starting_since: float = math.inf
    left_at: float = math.inf
    activity: Activity = Activity.WORKING


class Coordinator:
    """Call `hear` with each report and `tick` often. `order` sends a message to every monitor.

    A rank's death can bring down MPI on another host, and that news may come first. So a failure is
    held for `hold_s`, in favour of a death by signal. Give 0 if the launcher kills the survivors.
    """

    def __init__(
        self,
        order: Callable[..., None],
        say: Callable[[str], None] = say_without_blocking,
        clock: Callable[[], float] = time.monotonic,
        hold_s: float = 0,
    ) -> None:
        self._order, self._say, self._clock = order, say, clock
        self.ranks: dict[str, _KnownRank] = {}  # The living ones, by key.
        self.exits: list[Exit] = []  # Of those that have ended in good order.
        self.verdict: Verdict | None = None
        self._failures: list[Verdict] = []
        self._hold_s, self._held_until = hold_s, math.inf
        self._warned: set[Hashable] = set()
        self._polled_at = self._advanced_at = self._debugged_at = clock()
        self._still_s = 0.0  # What counts towards the progress timeout.

    def hear(self, message: Message) -> None:
        match message:
            case ["status", key, fields]:
                status = Status(*fields)
                self._note(key, status._replace(waits=[PendingWait(*w) for w in status.waits]))
            case ["activity", activities]:
                for key in activities.keys() & self.ranks.keys():
                    self.ranks[key].activity = activities[key]
                if Activity.ADVANCING in activities.values():
                    self._advance()
            case ["failed", key, code, cause, step]:
                self._hold(Verdict(code, "", cause, step, reporting_rank=key))
            case ["exit", key, fields]:
                rank, ending = self.ranks.pop(key, None), Exit(*fields)
                if ending.is_orderly:
                    self.exits.append(ending)
                else:
                    self._hold(report.death(rank.status if rank else None, ending))
            case ["lost", host]:
                self.end(Verdict(1, f"{host} does not answer, so its ranks are lost."))
            case ["closed", host]:
                self.end(Verdict(1, f"a signal has ended dpar's processes on {host}."))

    def tick(self) -> None:
        if self._clock() >= self._held_until:
            self.end(max(self._failures, key=lambda each: each.code > 128))
        elapsed_s = self._clock() - self._polled_at
        if self.verdict or self._failures or elapsed_s < self._poll_s:
            return
        self._polled_at += elapsed_s
        self._count_stillness(min(elapsed_s, 2 * self._poll_s))  # Any more was a suspension.
        if verdict := next(self._faults(), None):
            self.end(verdict)
        else:
            self._order("poll")

    def end(self, verdict: Verdict) -> None:
        """Only the first verdict counts, since the others follow from it."""
        if self.verdict is None:
            self.verdict = verdict
            if verdict.text:
                self._say(verdict.text)
            self._order("end", verdict.code, verdict.reporting_rank)

    @property
    def all_have_finished(self) -> bool:
        return bool(self.exits) and not (self.ranks or self._failures)

    def _hold(self, failure: Verdict) -> None:
        self._failures.append(failure)
        self._held_until = min(self._held_until, self._clock() + self._hold_s)
        # A failing MPI exits or crashes, but sends no SIGKILL, so that is a first cause.
        if not self._hold_s or failure.code == 128 + signal.SIGKILL:
            self.end(failure)

    @property
    def _poll_s(self) -> float:
        return min(max(_SHORTEST_POLL_S, _POLL_S_A_RANK * len(self.ranks)), _LONGEST_POLL_S)

    def _note(self, key: str, status: Status) -> None:
        now = self._clock()
        rank = self.ranks.setdefault(key, _KnownRank(status, now, -math.inf))
        if now - rank.heard_at > self._poll_s + _SUSPENDED_S:
            rank.resumed_at = now
        is_starting = status.start_timeout_s < math.inf
        rank.starting_since = min(rank.starting_since, now) if is_starting else math.inf
        if status.exit_code is not None:
            rank.left_at = min(rank.left_at, now)
        if status.is_in_a_debugger:
            self._debugged_at = now
        if status.waits or status.is_in_a_debugger:  # A wait has a timeout of its own.
            self._advance()
        rank.status, rank.heard_at = status, now

    def _advance(self) -> None:
        self._still_s, self._advanced_at = 0.0, self._clock()
        self._warned.discard("no progress")

    def _count_stillness(self, elapsed_s: float) -> None:
        running = [each for each in self.ranks.values() if each.left_at == math.inf]
        activities = {each.activity for each in running}
        limits = (min(each.status.timeout_s, each.status.progress_timeout_s) for each in running)
        if max(limits, default=math.inf) == math.inf:
            self._advance()
        elif Activity.WORKING in activities and running[0].status.size == 1:
            # One rank trains without collectives, so its work is all the progress that shows.
            self._still_s -= elapsed_s
            if self._still_s <= 0:
                self._advance()
        elif Activity.WORKING in activities:
            self._still_s += _WORK_COUNTS * elapsed_s
        elif activities != {Activity.SUSPENDED}:
            self._still_s += elapsed_s

    def _faults(self) -> Iterator[Verdict]:
        """This warns of what is not a fault yet."""
        now = self._clock()
        left = {each.status.rank: each for each in self.ranks.values() if each.left_at < math.inf}
        judged = set()  # Many ranks wait for the same collective, and it is looked into once.
        waits = [(each, wait) for each in self.ranks.values() for wait in each.status.waits]
        for rank, wait in sorted(waits, key=lambda pair: -pair[1].waited_s):
            subject = wait.communicator, wait.sequence or (wait.label, rank.status.rank)
            if subject not in judged and self._answers(rank):
                judged.add(subject)
                yield from self._faults_in(rank, wait, subject, left)
        for rank in self.ranks.values():
            if now - max(rank.starting_since, self._debugged_at) > rank.status.start_timeout_s:
                yield report.start_up_timeout(rank.status)
        for rank in left.values() if len(left) < len(self.ranks) else ():
            status, gone_s = rank.status, now - rank.left_at
            if status.exit_code not in (0, os.EX_TEMPFAIL) and gone_s > _FAILED_EXIT_S:
                yield report.failed_exit(status)
            if gone_s > status.timeout_s:  # A rank may well go on alone, to evaluate or export.
                self._warn_once("left", lambda: report.left_warning(status))  # noqa: B023
        if self._still_s:
            yield from self._no_progress(has_warned=bool(left))

    def _faults_in(
        self, rank: _KnownRank, wait: PendingWait, subject: Hashable, left: dict[int, _KnownRank]
    ) -> Iterator[Verdict]:
        status = rank.status
        waited_s = min(wait.waited_s, rank.heard_at - max(rank.resumed_at, self._debugged_at))
        if wait.sequence is None:
            peers = [left[each] for each in wait.ranks or () if each in left]
            last = max(peers, key=lambda each: each.left_at, default=rank)
            # A rank may leave without waiting for its sends, so give those the time to arrive.
            is_late = min(waited_s, rank.heard_at - last.left_at) > _IN_FLIGHT_S
            if is_late and len(peers) == len(wait.ranks or ()):
                yield report.departure(last.status, status, wait)
        elif status.exit_code is None:  # A rank that has left runs collectives once all have.
            for each in left.values():
                # A rank lists only its open communicators. One that it closed, it saw to the end.
                if each.status.sequence_in(wait.communicator, wait.sequence) < wait.sequence:
                    yield report.departure(each.status, status, wait)
        # A host that waits for its GPU, behind a call that another rank never makes, is stuck.
        if wait.follows_unchecked_calls and waited_s > _UNCHECKED_S:
            yield from report.disagreements(status, wait, self._statuses(status, wait))
        if waited_s > wait.timeout_s:
            yield report.timeout(status, wait, self._statuses(status, wait))
        if waited_s > min(wait.timeout_s / 2, _LATEST_WARNING_S):
            self._warn_once(
                subject, lambda: report.wait_warning(status, wait, self._statuses(status, wait))
            )

    def _no_progress(self, *, has_warned: bool) -> Iterator[Verdict]:
        running = [each.status for each in self.ranks.values() if each.left_at == math.inf]
        limit_s = max(each.progress_timeout_s for each in running)
        warning_s = min(max(each.timeout_s for each in running), limit_s / 2)
        still_s = self._clock() - self._advanced_at

        def explain() -> str:
            return report.no_progress(still_s, self._statuses(running[0]))

        if self._still_s >= limit_s:
            silent = (key for key, each in self.ranks.items() if not self._answers(each))
            text = f"{explain()}\n{report.timeout_notice(limit_s, has_ended=True)}"
            yield Verdict(1, text, "a stall", running[0].step, reporting_rank=next(silent, None))
        if self._still_s >= warning_s and not has_warned:
            self._warn_once("no progress", lambda: f"{explain()}\n{report.timeout_notice(limit_s)}")

    def _answers(self, rank: _KnownRank) -> bool:
        return self._clock() - rank.heard_at < self._poll_s + _ANSWER_S

    def _statuses(self, asking: Status, wait: PendingWait | None = None) -> report.Statuses:
        """Of the ranks that can hold up `wait`, by name. None for one that does not answer."""
        known = {each.status.rank: each for each in self.ranks.values()}
        statuses: dict[str, Status | None] = {}
        for number in (wait and wait.ranks) or range(asking.size):
            if (rank := known.get(number)) is None:
                statuses[f"rank {number}"] = None
            else:
                statuses[rank.status.name] = rank.status if self._answers(rank) else None
        return statuses

    def _warn_once(self, subject: Hashable, text: Callable[[], str]) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._say(f"warning: {text()}")
