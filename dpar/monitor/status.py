"""What the coordinator is told about a rank."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple


class Activity(StrEnum):
    """What a rank's monitor has seen it do since the last poll."""

    ADVANCING = "advancing"  # It has begun a collective or a step.
    WORKING = "working"
    BLOCKED = "blocked"
    SUSPENDED = "suspended"


class PendingWait(NamedTuple):
    """A collective, or a message, that a rank is waiting for."""

    communicator: str
    sequence: int | None  # The collective's number. None for a message.
    label: str
    ranks: Sequence[int] | None  # That can hold it up. None for all.
    waited_s: float
    timeout_s: float
    follows_unchecked_calls: bool = False


class Status(NamedTuple):
    """A rank's own answer to a poll. Ranks are numbered as in the whole job."""

    name: str
    rank: int = 0
    size: int = 0  # Until MPI is up.
    step: int = 0
    where: str = ""
    recent: Sequence[tuple[int, str]] = ()
    stack: str = ""
    is_in_a_debugger: bool = False
    # By communicator: the calls that no check has compared yet, and last the latest.
    calls: Mapping[str, Sequence[tuple[int, str]]] = {}
    waits: Sequence[PendingWait] = ()
    start_timeout_s: float = math.inf  # Finite while it is joining the others.
    timeout_s: float = math.inf  # That of its newest open communicator.
    progress_timeout_s: float = math.inf
    exit_code: int | None = None  # Once it has left, and only waits for the others to do so.

    def sequence_in(self, communicator: str, default: int) -> int:
        """The number of its latest collective there, unless it has no such communicator open."""
        return self.calls[communicator][-1][0] if communicator in self.calls else default


class Exit(NamedTuple):
    """What a monitor finds once a rank's process has ended."""

    host: str
    is_orderly: bool
    code: int | None  # Negative for a signal. None if only the launcher knows it.
    step: int
    collective: str
    free_shm_mib: int | None = None
    neighbours: int = 1  # The host's ranks, which share /dev/shm.


class Verdict(NamedTuple):
    """Why a job ends."""

    code: int
    text: str = ""
    cause: str = ""  # The same for a failure that repeats. Empty if it is no fault of the job's.
    step: int = 0
    reporting_rank: str | None = None  # The key of a rank that prints its own traceback or stacks.
