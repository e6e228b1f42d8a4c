"""The sums on a GPU that every step repeats, which a host may queue without waiting for the others.

The ranks' schedules are the same, because they learn only from calls that all have checked. A rank
queues a call unchecked only if it is the next in the schedule. So whatever the program does, the
ranks' NCCL calls match: one rank can merely be further along than another. A rank that wants any
other call waits for the rest, and that check also compares how far each has come.
"""

from collections.abc import Hashable, Iterator

import numpy as np

# A program whose steps never repeat would otherwise fill the memory.
_MOST_CALLS = 50_000


class Call:
    """One sum in one sequence of them. The ranks start `buckets` gradient buckets before it."""

    __slots__ = ("buckets", "dtype", "elements", "expected", "followers", "label")

    def __init__(self, label: str, elements: int, dtype: np.dtype, buckets: int) -> None:
        self.label, self.elements, self.dtype, self.buckets = label, elements, dtype, buckets
        self.followers: dict[tuple[str, int], Call] = {}  # All that have ever come next.
        self.expected: Call | None = None  # The one that did last time.


class Schedule:
    """A tree of the sequences of sums that have followed a gradient exchange."""

    def __init__(self) -> None:
        self.unchecked: dict[int, str] = {}  # The calls since the last check, by number.
        self.latest = self._checked = self._nowhere = _start()
        self.is_learning = False  # The latest call was checked, so the next ones may be too.
        self._starts: dict[Hashable, Call] = {}
        self._size = 0

    def restart(self, key: Hashable) -> None:
        """A step begins, like the earlier ones that had this `key`. Only call it after a check."""
        self.latest.expected, self.is_learning = None, False
        if self._size > _MOST_CALLS:
            self.forget()
        if key not in self._starts:
            self._starts[key], self._size = _start(), self._size + 1
        self.latest = self._checked = self._starts[key]

    def learn(self, label: str, elements: int, dtype: np.dtype, buckets: int) -> None:
        """All the ranks have just checked this call."""
        before, key, self.is_learning = self.latest, (label, buckets), True
        if before is self._nowhere or self._size > _MOST_CALLS:
            self.latest = self._checked = self._nowhere
            return
        if key not in before.followers:
            before.followers[key] = Call(label, elements, dtype, buckets)
            self._size += 1
        self.latest = self._checked = before.expected = before.followers[key]

    def confirm(self) -> None:
        """A check has found all the ranks at the same call."""
        self._checked = self.latest
        self.unchecked.clear()

    def forget(self) -> None:
        """Check every call until a step has been seen again."""
        self.latest = self._checked = self._nowhere
        self._starts, self._size = {}, 0

    def since_the_check(self, count: int) -> Iterator[Call]:
        """The first `count` calls that a rank may queue after the last check."""
        call: Call | None = self._checked
        for _ in range(count):
            if call is not None and (call := call.expected) is not None:
                yield call


def _start() -> Call:
    return Call("", 0, np.dtype(np.uint8), 0)
