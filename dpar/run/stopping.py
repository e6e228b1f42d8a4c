"""Gives the ranks time to save after Ctrl-C or SIGTERM, and keeps each from exiting too early."""

import math
import signal
import time
from collections.abc import Callable, Set

from dpar.util.text import say

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STACK_SIGNALS = (signal.SIGQUIT, signal.SIGUSR2)  # MPICH passes on the first, Open MPI the second.
_HANG_UP_S = 1
_EXIT_S = 5  # For the ranks to exit once they are released.


class Stop:
    """The stop that the signal `number` begins. `ranks` has the keys of those that live.

    Each rank answers with its script's exit code, or at once with "unhandled" if it has no handler
    for the signal, or with "gone" if its script had ended before.
    """

    def __init__(
        self,
        number: int,
        ranks: Set[str],
        grace_s: float,
        order: Callable[..., None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.number, self._ranks, self._grace_s = number, ranks, grace_s
        self._order, self._clock = order, clock
        self._answers: dict[str, int | str] = {}
        self.code: int | None = None  # The scripts' highest, once all have ended.
        self._hangs_up_at = math.inf
        self._ends_at = clock() + grace_s
        self._is_released = self._has_hung_up = False
        hint = " Press Ctrl-C again to end it now." * (number == signal.SIGINT)
        say(f"stopping the job. Its ranks have {grace_s:g} s to save.{hint}")
        order("signal", number)

    def hear(self, key: str, answer: int | str) -> None:
        self._answers[key] = answer
        if isinstance(answer, int):
            self._hangs_up_at = min(self._hangs_up_at, self._clock() + _HANG_UP_S)

    def give_up(self) -> None:
        # Even a script that has ended may have been saving, in `atexit`.
        self.code, self._ends_at, self._is_released = None, -math.inf, True

    def is_over(self) -> bool:
        """Whether the job must now be ended. Call it often."""
        now, answers = self._clock(), self._answers.values()
        if not self._is_released and self._ranks <= self._answers.keys():
            self._release()
        if now > self._hangs_up_at:
            self._hang_up()
        if now > self._ends_at > -math.inf and not (self._is_released and "unhandled" in answers):
            say(f"ending the job after {self._grace_s:g} s. If it needs longer, raise --grace.")
            self.give_up()
        return now > self._ends_at

    def _release(self) -> None:
        answers, self._is_released = self._answers.values(), True
        self.code = max((each for each in answers if isinstance(each, int)), default=None)
        if self.code is None and "gone" not in answers:
            say(f"ending the job now, as no rank handles {signal.Signals(self.number).name}.")
            self.give_up()
            return
        self._hang_up()  # A rank may have started a collective that the others never did.
        self._order("release")
        if "unhandled" in answers:
            self._ends_at = self._clock() + _EXIT_S

    def _hang_up(self) -> None:
        """A rank that waits in C++ for one whose script has ended cannot run its signal handler."""
        if not self._has_hung_up and "gone" not in self._answers.values():  # It is collective.
            self._has_hung_up = True
            self._order("hang up")
