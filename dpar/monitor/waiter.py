"""How a rank waits for the others, in a way that its monitor can see."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from dpar.monitor.status import PendingWait

Wait = Callable[[Callable[[], object]], None]

# Ranks in step arrive within a few milliseconds of each other, and sleeping would delay them.
_SPIN_S = 0.01
_LONGEST_NAP_S = 0.005


def wait_until(ready: Callable[[], object]) -> None:
    """Poll, then nap for a small share of the time waited, so that long waits free the core."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited < _SPIN_S:
            os.sched_yield()
        else:
            time.sleep(min(waited / 128, _LONGEST_NAP_S))


@dataclass(eq=False)
class MessageWait:
    """A wait for one message, which any of the communicator's ranks `peers` can end."""

    label: str
    peers: Sequence[int]
    timeout_s: float
    since: float = field(default_factory=time.monotonic)


class Waiter:
    """Where one rank stands in one communicator: its latest collective, and whether it waits.

    The communicator's user writes these fields, and the monitor's thread reads them.
    """

    def __init__(
        self, key: str, members: Sequence[int], timeout_s: float, *, is_world: bool = False
    ) -> None:
        self.key = key  # The same on all the communicator's ranks.
        self._members, self._is_world = members, is_world  # Their ranks in the whole job.
        self.timeout_s = timeout_s
        self.sequence = 0
        self.collective = "start-up"
        self.waiting_since: float | None = None
        self._message_waits: set[MessageWait] = set()  # Several threads may have one each.
        self.communication_s = 0.0
        # For work queued on a GPU: since when it is unfinished. Raises if it has failed.
        self.device_pending_since: Callable[[], float | None] = lambda: None
        self.unchecked: dict[int, str] = {}  # By number: those that no check has compared yet.
        self.end_checks: list[Callable[[], None]] = []  # For when all its ranks have exited.

    def wait(self, ready: Callable[[], object]) -> None:
        """Return once `ready()` is true, or let the monitor end the job."""
        if ready():
            return
        start = self.waiting_since = time.monotonic()
        try:
            wait_until(ready)
        finally:
            self.waiting_since = None
            self.communication_s += time.monotonic() - start

    def wait_for_message(self, ready: Callable[[], object], wait: MessageWait) -> None:
        """As `wait`, for a transfer that is no collective."""
        self._message_waits.add(wait)
        try:
            wait_until(ready)
        finally:
            self._message_waits.discard(wait)
            self.communication_s += time.monotonic() - wait.since

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """Put a call that cannot be polled under the timeout."""
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None

    def calls(self, *, with_unchecked: bool) -> list[tuple[int, str]]:
        """The latest collective comes last."""
        unchecked = self.unchecked.copy() if with_unchecked else {}
        return [*unchecked.items(), (self.sequence, self.collective)]

    def pending(self) -> Iterator[PendingWait]:
        """What the rank is waiting for. RuntimeError if its GPU or NCCL has failed."""
        sequence, label, now = self.sequence, self.collective, time.monotonic()
        since = self.device_pending_since() or self.waiting_since
        if since is not None and sequence == self.sequence:
            ranks = None if self._is_world else self._members
            limits = now - since, self.timeout_s
            yield PendingWait(self.key, sequence, label, ranks, *limits, bool(self.unchecked))
        for each in list(self._message_waits):
            ranks = [self._members[peer] for peer in each.peers]
            yield PendingWait(self.key, None, each.label, ranks, now - each.since, each.timeout_s)

    def device_is_idle(self) -> bool:
        with suppress(RuntimeError):  # The next poll reports it.
            return not self.device_pending_since()
        return False
