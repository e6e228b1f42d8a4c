"""When an automatic save is due.

Saving every T seconds at a cost of C takes C / T of the time. A failure every M seconds loses half
an interval, which is T / 2M of it. Their sum is least at T = sqrt(2 C M), which is Young's rule.
"""

import math

from dpar.checkpoint.history import History

ASSUMED_COST_S = 0.1
ASSUMED_BETWEEN_FAILURES_S = 3 * 3600.0
LARGEST_SHARE = 0.03  # Of the time, that saves may take.


def interval_s(cost_s: float, between_failures_s: float) -> float:
    """From the start of one save to the start of the next."""
    return max(math.sqrt(2 * cost_s * between_failures_s), cost_s / LARGEST_SHARE)


class SaveTimer:
    """Applies the rule to a run's `history`, in the running time of all its attempts."""

    def __init__(self, history: History) -> None:
        self._history = history

    def reset(self) -> None:
        """Call it when a save begins."""
        self._history.saved_at_s = self._history.running_s

    def is_due(self) -> bool:
        history, between_failures_s = self._history, ASSUMED_BETWEEN_FAILURES_S
        if history.failures:
            between_failures_s = history.running_s / history.failures
        every_s = interval_s(history.save_cost_s or ASSUMED_COST_S, between_failures_s)
        # Just after a restore there is little to save. But if attempts are shorter than the
        # interval, waiting for all of it would never save.
        has_progress = history.attempt_s >= min(every_s, history.previous_attempt_s / 2)
        return has_progress and history.running_s - history.saved_at_s >= every_s
