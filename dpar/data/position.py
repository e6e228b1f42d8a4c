"""Where a loader is, and where its next pass begins.

A pass that is left early ends its epoch, as with a DataLoader. The exception is a *look*: a pass
that gave one batch, on which nothing was trained. It leaves the loader where it was.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dpar.data.order import Batch, Order, Place
from dpar.errors import InputError
from dpar.util.text import warn
from dpar.util.torch_private import backward_passes

_LOOKS_BEFORE_A_WARNING = 3


class Position(NamedTuple):
    """An epoch, the batches of it that have been handed over, and the place after them."""

    epoch: int
    batches_done: int
    place: Place
    is_begun: bool = False  # By a pass that has not ended.


@dataclass(eq=False)
class PassState:
    """What the tracker knows of a pass. It must not keep the pass itself alive."""

    made_at: int  # The tracker's count of batches.
    position: Position | None = None
    steps: Iterator[list[Any]] | None = None  # The reading that goes on from `position`.
    is_open: bool = True
    # The tracker's position and latest look before this pass, until it gives its first batch.
    before: "tuple[Position, _Look | None] | None" = None
    overtaken: list["PassState"] = field(default_factory=list)  # Open looks that it reads past.


class _Look(NamedTuple):
    """A pass that has given one batch, and so may still turn out to be a look."""

    owner: PassState
    before: Position
    earlier: "_Look | None"
    given_at: int
    backward_passes: int

    @property
    def is_unused(self) -> bool:
        return self.backward_passes == backward_passes()


class Tracker:
    """Owns a loader's position. Each pass tells it what it hands over."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self.position = Position(0, 0, order.start(0))
        self._batches_given = self._open_passes = self._looks_in_a_row = 0
        self._look: _Look | None = None
        self._looked_at: Place | None = None  # The start of a round that only a look has opened.

    def new_pass(self) -> PassState:
        return PassState(self._batches_given)

    def begin_pass(self, state: PassState) -> Position:
        while self._look and not self._look.owner.is_open:
            self._undo_look()
        state.before = self.position, self._look
        # The passes of zip(loader, loader) are made before either gives a batch.
        while self._look and self._look.given_at <= state.made_at:
            state.overtaken.append(self._look.owner)
            self._undo_look()
        start = self._epoch_after(self.position) if self.position.is_begun else self.position
        self._open_passes += 1
        self.position = start._replace(place=self._order.refreshed(start.place), is_begun=True)
        state.position = self.position
        return self.position

    def move(self, state: PassState, place: Place) -> Position:
        """The pass has come to `place`, which is one batch further."""
        start, self._batches_given = state.position, self._batches_given + 1
        assert start is not None
        if state.before is None:
            self._forget_looks(state)
        else:
            self._look = _Look(state, *state.before, self._batches_given, backward_passes())
            self._looked_at, state.before = None if start.place.batch.number else start.place, None
            self._warn_of_repeated_looks()
        self.position = start._replace(batches_done=start.batches_done + 1, place=place)
        state.position = self.position
        return self.position

    def end_epoch(self, state: PassState) -> None:
        assert state.position is not None
        self._forget_looks(state)
        self.position = self._epoch_after(state.position)

    def close_pass(self, state: PassState) -> None:
        self._open_passes -= state.position is not None
        state.is_open, state.position, state.steps, state.before = False, None, None, None
        if self._look and self._look.owner is state:
            self._looks_in_a_row += 1
            if self._open_passes:
                self._undo_look()  # The backward pass that comes next is the outer loop's.

    def go_to_epoch(self, epoch: int) -> None:
        while self._look:
            self._undo_look()
        if epoch == self.position.epoch and not self.position.is_begun:
            return
        self._looked_at = None
        if (batches := self._order.cutting.batches_per_epoch) is None:
            place = self._order.start(epoch)
        else:
            place = self._order.start(0)
            for _ in range(epoch * batches):
                place = place.following() or place
        self.position = Position(epoch, 0, place)

    def state_dict(self, *, is_training: bool) -> dict[str, Any]:
        position, look = self.position, self._look
        # A program that does not train may have used the batch in some other way.
        if is_training and look and not look.owner.is_open and look.is_unused:
            position = look.before
        state = {"epoch": position.epoch, "batches_done": position.batches_done, **self._settings()}
        if self._order.cutting.batches_per_epoch is not None:
            state["round"], state["batches_in_round"] = position.place.batch[:2]
        if (bookmark := self._order.bookmark(position.place)) is not None:
            state["bookmark"] = bookmark
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        settings = self._settings()
        for key in ("order", "batches_per_epoch", *settings):
            if (saved := state.get(key)) != (value := settings.get(key)):
                raise InputError(
                    f"the loader was saved with {key}={saved} but now has {key}={value}, so "
                    "it cannot go on with the same samples. Change it back, or start a new run."
                )
        epoch, done = state["epoch"], state["batches_done"]
        round, number = state.get("round", epoch), state.get("batches_in_round", done)
        last = Batch(round, number, bookmark=state.get("bookmark"))
        place = self._order.resume(last, self._looked_at)
        self.position = Position(epoch, done, place)
        self._look = self._looked_at = None

    def _settings(self) -> dict[str, Any]:
        settings = {**self._order.settings(), **self._order.cutting._asdict()}
        return {key: value for key, value in settings.items() if value is not None}

    def _epoch_after(self, position: Position) -> Position:
        epoch, place = position.epoch + 1, position.place
        if self._order.cutting.batches_per_epoch is None or place.error is not None:
            round, place = place.batch.round + 1, self._looked_at or place
            if place.batch[:2] != (round, 0):
                place = self._order.start(round)
        return Position(epoch, 0, place)

    def _undo_look(self) -> None:
        look, self._look = self._look, None
        if look and look.is_unused:
            self.position, self._look = look.before, look.earlier
        else:
            self._looks_in_a_row = 0

    def _forget_looks(self, state: PassState) -> None:
        """The pass is no look, and nothing may hold on to the places that it leaves behind."""
        self._look, self._looks_in_a_row = None, 0
        assert state.position is not None
        if self._looked_at and self._looked_at.batch.round <= state.position.place.batch.round:
            self._looked_at = None
        while state.overtaken:
            if (other := state.overtaken.pop()).position is not None:
                place = self._order.detached(other.position.place)
                other.position, other.steps = other.position._replace(place=place), None

    def _warn_of_repeated_looks(self) -> None:
        if self._looks_in_a_row == _LOOKS_BEFORE_A_WARNING and self._order.may_vary:
            warn(
                "next(iter(loader)) gives the same batch each time, because looking at a batch "
                "does not move the loader on. For new batches, keep one iterator: "
                "batches = iter(loader), then next(batches)."
            )
