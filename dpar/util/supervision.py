"""What a rank's own code knows of dpar.run. `current` is None unless that started the rank."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Supervision:
    """This rank's share of one attempt at a job."""

    run: str  # The same for all attempts.
    attempt: int
    report_pause: Callable[[], None]
    wants_pause: bool = False  # The launcher has more hosts, and waits for a checkpoint.

    def ask_for_pause(self) -> None:
        self.wants_pause = True


current: Supervision | None = None
