"""Tells a *look* at one batch, as in `next(iter(loader))`, from a pass that was left early.

A pass that has given one batch is a look if nothing was trained on that batch. dpar cannot follow
the batch, so it goes by whether a backward pass has run since.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.util.text import warn
from dpar.util.torch_private import backward_passes

_KEEP_AN_ITERATOR = "For new batches, keep one iterator: it = iter(loader), then next(it)."


@dataclass(eq=False)
class Look:
    """A pass that has given one batch, and so may still turn out to be a look."""

    before: Any  # The loader's position before the pass.
    earlier: "Look | None"  # An open pass that has also given only one.
    given_at: int  # The loader's count of batches.
    is_open: bool = True
    # Another loader's loop began next, so the backward passes since then are that loop's.
    is_settled: bool = False
    _backward_passes: int = field(default_factory=backward_passes)

    @property
    def is_unused(self) -> bool:
        return self.is_settled or self._backward_passes == backward_passes()


class AllLooks(weakref.WeakSet[Look]):
    """Those of all of a group's loaders. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        super().__init__()


class Repeats:
    """Notices a program that looks again and again, and expects another batch each time."""

    def __init__(self, *, could_differ: bool) -> None:
        self._could_differ = could_differ
        self.forget()

    def forget(self) -> None:
        self._looks = self._used_looks = self._steps_on_repeats = 0

    def note_pass(self) -> None:
        """One has given its first batch."""
        if self._looks == 4 and self._could_differ:
            self.forget()
            raise JobError(
                "next(iter(loader)) gives the same batch each time, because looking at a batch "
                f"does not move the loader on. {_KEEP_AN_ITERATOR}"
            )

    def note_look(self) -> None:
        self._looks += 1

    def note_training(self) -> None:
        """The latest look has been trained on, and so was none."""
        self._steps_on_repeats = self._steps_on_repeats + 1 if self._looks > 1 else 0
        self._used_looks += self._looks > 0
        self._looks = 0
        if self._steps_on_repeats == 2 and self._could_differ:
            raise JobError(
                "the last two steps each called next(iter(loader)) more than once, and got the "
                f"same batch each time. {_KEEP_AN_ITERATOR}"
            )

    def note_loop(self) -> None:
        """A pass has gone beyond its first batch."""
        if self._used_looks == 1:
            warn(
                "an earlier pass over this loader took one batch and was followed by backward(), "
                "so it counted as an epoch. If it was only a look, set loader.epoch back after it."
            )
        self.forget()
