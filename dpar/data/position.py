"""Where a loader is, and where its next pass begins.

A pass that is left early ends its epoch, as with a DataLoader. A look (see looks.py) is undone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dpar.data.looks import AllLooks, Look, Repeats
from dpar.data.order import Batch, Order, Place
from dpar.errors import InputError


class Position(NamedTuple):
    """An epoch, the batches of it that have been handed over, and the place after them."""

    epoch: int
    batches_done: int
    place: Place
    is_begun: bool = False  # By a pass that has not ended.
    failed: Place | None = None  # After the next batch, if that could not be read.


@dataclass(eq=False)
class PassState:
    """A pass that has begun. The tracker holds this, so as not to keep the pass itself alive."""

    position: Position
    steps: Iterator[list[Any]] | None = None  # The reading that goes on from `position`.
    batches_given: int = 0
    # These last until it is known to be a loop.
    look: Look | None = None
    looks_before: list[Look] = field(default_factory=list)  # Unused ones, of any loader.

    def move_to(self, place: Place) -> None:
        """`place` is the same point of the order as before, but read in another way."""
        if place is not self.position.place:
            self.position, self.steps = self.position._replace(place=place), None


class Tracker:
    """Owns a loader's position. Each pass tells it what it hands over."""

    def __init__(self, order: Order, all_looks: AllLooks, repeats: Repeats) -> None:
        self._order, self._all_looks, self._repeats = order, all_looks, repeats
        self.position = Position(0, 0, order.start(0))
        self.batches_given = 0
        self.subject = object()  # Stands for the loader in claims, which may outlive it.
        self._open: list[PassState] = []  # The oldest first.
        self._look: Look | None = None  # The latest pass, if it has given one batch.
        self._looked_at: Place | None = None  # The start of a round that only a look has opened.
        self._before_pass: tuple[Position, Look | None] | None = None
        self._loaded: Position | None = None  # Until a loop begins.
        self._may_be_at_the_end = False  # Of the loaded epoch.
        self._had_more = False  # When it was saved, by its length.

    def epoch(self) -> int:
        """The saved `has_more` counts first: a restored program may not have set its sampler up."""
        self._may_be_at_the_end &= not self._had_more
        self._leave_finished_epoch()
        return self.position.epoch

    def begin_pass(self, made_at: int) -> PassState:
        """`made_at` is what `batches_given` was when the pass was made."""
        self._leave_finished_epoch()
        while self._look and not self._look.is_open:
            self._undo_look()
        self._before_pass = self.position, self._look
        # The passes of zip(loader, loader) are made before either gives a batch, and both count.
        while self._look and self._look.given_at <= made_at:
            self._undo_look()
        start = self.position
        if start.is_begun:
            for other in self._open:
                other.move_to(self._order.set_aside(other.position.place))
            start = self._epoch_after(start)
        self.position = start._replace(place=self._order.refreshed(start.place), is_begun=True)
        state = PassState(self.position, looks_before=[s for s in self._all_looks if s.is_unused])
        self._open.append(state)
        return state

    def give(self, state: PassState, place: Place) -> None:
        """The pass hands over the batch that ends at `place`."""
        self.batches_given += 1
        state.batches_given += 1
        if state.batches_given > 1:
            self._note_loop(state)
        elif self._before_pass:
            self._begin_look(state, *self._before_pass)
        self._advance(state, place)

    def fail(self, state: PassState, place: Place) -> None:
        """The batch that ends at `place` could not be read."""
        self._note_loop(state)
        self.position = state.position = state.position._replace(failed=place)

    def skip_failed_batch(self, state: PassState) -> None:
        assert state.position.failed is not None
        self._advance(state, state.position.failed)

    def end_epoch(self, state: PassState) -> None:
        self._note_loop(state)
        self.position = self._epoch_after(state.position)

    def close_pass(self, state: PassState) -> None:
        self._open.remove(state)
        state.steps = None  # Ends the workers, even if a traceback holds on to the state.
        if state.look is not None:
            state.look.is_open = False
        if self._look is not None and self._look is state.look:
            self._repeats.note_look()
            if self._open:
                self._undo_look()  # The backward pass that comes next is the outer loop's.

    def drop_what_was_read_early(self) -> None:
        for state in self._open:
            state.steps = None

    def go_to_epoch(self, epoch: int) -> None:
        while self._look:
            self._undo_look()
        if self._loaded and epoch == self._loaded.epoch:  # It gets a pass, even an empty one.
            self.position, self._may_be_at_the_end = self._loaded, False
        self._leave_finished_epoch()
        self._repeats.forget()
        following = self._epoch_after(self.position) if self.position.is_begun else self.position
        if epoch != following.epoch:
            self._looked_at, batches = None, self._order.cutting.batches_per_epoch
            place = self._order.start(0 if batches else epoch)
            for _ in range(epoch * (batches or 0)):
                place = place.following() or place
            following = Position(epoch, 0, place)
        self.position = following

    def state_dict(self, *, is_training: bool) -> dict[str, Any]:
        position, look = self.position, self._look
        # A program that does not train may have used the batch in some other way.
        if is_training and look and not look.is_open and look.is_unused:
            position = look.before
        state = {"epoch": position.epoch, "batches_done": position.batches_done, **self._settings()}
        if self._order.cutting.batches_per_epoch is not None:
            batch = position.place.batch
            state.update(round=batch.round, batches_in_round=batch.number)
        elif position.batches_done:
            is_running, order = position.is_begun, self._order
            if order.is_known_to_go_on(position.place) if is_running else self._had_more:
                state["has_more"] = True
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
        self.position = Position(epoch, done, self._order.resume(last, self._looked_at))
        self._look = self._looked_at = self._before_pass = None
        self._repeats.forget()
        self._loaded, self._may_be_at_the_end = self.position, done > 0
        self._had_more = state.get("has_more", False)

    def _leave_finished_epoch(self) -> None:
        """A loader that was saved after an epoch's last batch goes on with the next epoch.

        It may take a batch from the order to tell, so that waits until the answer is needed.
        """
        if not self._may_be_at_the_end:
            return
        self._may_be_at_the_end, position = False, self.position
        limit = self._order.cutting.batches_per_epoch
        try:
            if position.batches_done == limit if limit else self._order.ends_at(position.place):
                self.position = self._epoch_after(position)
        except Exception:  # The program may not have set its sampler or stream up yet.
            place = self._order.resume(position.place.batch, None)
            self.position = self._loaded = position._replace(place=place)

    def _settings(self) -> dict[str, Any]:
        settings = {**self._order.settings(), **self._order.cutting._asdict()}
        return {key: value for key, value in settings.items() if value is not None}

    def _advance(self, state: PassState, place: Place) -> None:
        epoch, done = state.position.epoch, state.position.batches_done
        self.position = state.position = Position(epoch, done + 1, place, is_begun=True)
        self._before_pass = None

    def _epoch_after(self, position: Position) -> Position:
        place = position.failed or position.place
        if self._order.cutting.batches_per_epoch is None or place.error is not None:
            round, looked_at = place.batch.round + 1, self._looked_at
            is_opened = looked_at is not None and looked_at.batch.round == round
            place = looked_at if looked_at and is_opened else self._order.start(round)
        return Position(position.epoch + 1, 0, place)

    def _begin_look(self, state: PassState, before: Position, earlier: Look | None) -> None:
        self._look = state.look = Look(before, earlier, self.batches_given)
        self._all_looks.add(self._look)
        start = state.position.place
        is_inside_a_loop = before.is_begun and len(self._open) > 1
        self._looked_at = start if self._order.keeps_look(start, is_inside_a_loop) else None
        self._repeats.note_pass()

    def _undo_look(self) -> None:
        look, self._look = self._look, None
        if look and look.is_unused:
            self.position, self._look = look.before, look.earlier
            if look.is_settled:  # A look in each epoch, say for a plot, is not one in a row.
                self._repeats.forget()
        else:
            self._loaded = None
            self._repeats.note_training()

    def _note_loop(self, state: PassState) -> None:
        """The pass is no look. Nothing may hold on to the places that it leaves behind."""
        self._look = self._before_pass = state.look = self._loaded = None
        self._repeats.note_loop()
        round = state.position.place.batch.round
        if self._looked_at and self._looked_at.batch.round <= round:
            self._looked_at = None
        if state.batches_given > 2:
            return
        while state.looks_before:
            state.looks_before.pop().is_settled = True
        is_one_list = self._order.cutting.batches_per_epoch is not None
        for older in self._open[: self._open.index(state)]:
            if is_one_list or older.position.place.batch.round == round:
                older.move_to(self._order.detached(older.position.place))
                older.look = None
