"""How a rank waits for the others, in a way that the watchdog can see."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dpar.util.supervision import park_if_failed

Wait = Callable[[Callable[[], object]], None]

# Ranks in step arrive within a few milliseconds of each other, and sleeping would delay them.
_SPIN_S = 0.01
_LONGEST_NAP_S = 0.005


def wait_until(ready: Callable[[], object], while_idle: Callable[[], None] | None = None) -> None:
    """Poll, then nap for a small share of the time waited, so that long waits free the core."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited < _SPIN_S:
            os.sched_yield()
        else:
            park_if_failed()
            if while_idle is not None:
                while_idle()
            time.sleep(min(waited / 128, _LONGEST_NAP_S))


@dataclass(eq=False)
class MessageWait:
    """A wait for one message, which any of the communicator's ranks `peers` can end."""

    label: str
    peers: Sequence[int]
    timeout_s: float
    since: float = field(default_factory=time.monotonic)
    has_warned: bool = False


class Waiter:
    """Where one rank stands in one communicator: its latest collective, and whether it waits.

    The communicator's user writes these fields, and the watchdog reads them.
    """

    def __init__(self, key: int, members: Sequence[int], timeout_s: float) -> None:
        self.key = key  # The same on all the communicator's ranks.
        self.members = members  # Their ranks in the watchdog's communicator.
        self.timeout_s = timeout_s
        self.sequence = 0
        self.collective = "start-up"
        self.waiting_since: float | None = None
        self.message_waits: set[MessageWait] = set()  # Several threads may have one each.
        self.communication_s = 0.0
        # For work queued on a GPU: since when it is unfinished. Raises if it has failed.
        self.device_pending_since: Callable[[], float | None] = lambda: None
        self.unchecked: dict[int, str] = {}  # By number: those that no check has compared yet.
        self.end_checks: list[Callable[[], None]] = []  # For when all its ranks have exited.
        self.while_idle: Callable[[], None] | None = None

    def wait(self, ready: Callable[[], object]) -> None:
        """Return once `ready()` is true, or let the watchdog end the job."""
        if ready():
            return
        start = self.waiting_since = time.monotonic()
        try:
            wait_until(ready, self.while_idle)
        finally:
            self.waiting_since = None
            self.communication_s += time.monotonic() - start

    def wait_for_message(self, ready: Callable[[], object], wait: MessageWait) -> None:
        """As `wait`, for a transfer that is no collective."""
        self.message_waits.add(wait)
        try:
            wait_until(ready, self.while_idle)
        finally:
            self.message_waits.discard(wait)
            self.communication_s += time.monotonic() - wait.since

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """Put a call that cannot be polled under the timeout."""
        self.waiting_since = time.monotonic()
        try:
            yield
        finally:
            self.waiting_since = None
