"""The iterator of one pass over a loader."""

from collections.abc import Iterator
from typing import Any

import torch

from dpar.comm.claims import Claim
from dpar.comm.group import Group
from dpar.comm.label import StepLabel
from dpar.data.fetch import Failure
from dpar.data.order import Order, Place
from dpar.data.position import PassState, Tracker
from dpar.data.reader import Reader, Sharing
from dpar.errors import JobError
from dpar.nn.borrowing import Loan
from dpar.nn.logical.parts import Cut, Parts
from dpar.nn.random_streams import RandomStreams
from dpar.util.text import warn

_EMPTY = (
    "This rank's batch was empty, because the global batch had fewer samples than there are "
    'ranks. Many models fail on that: pass on_empty="borrow" to create_loader.'
)
_OTHER_ORDERS = (
    "The ranks have shuffled one loader differently, so some samples were used twice and others "
    "not at all. Give every rank the same seed, and the same passes: one that a rank makes alone "
    "needs a loader of its own."
)
_NOTHING_LEFT = (
    "the loader was saved after the last batch of an epoch that has still to be finished, so its "
    "first pass has none left. To look at a batch, do so before you restore the loader."
)


class Pass(Iterator[Any]):
    """Yields batches or their `Parts`, or lists of (micro-batch, samples) if it `gives_steps`.

    It is a class, because a generator that has raised an error can only report the end.
    """

    def __init__(
        self,
        tracker: Tracker,
        reader: Reader,
        group: Group,
        order: Order,
        sharing: Sharing,
        *,
        gives_steps: bool,
    ) -> None:
        self._tracker, self._reader, self._group = tracker, reader, group
        self._order, self._limit = order, order.cutting.batches_per_epoch
        self._sharing, self._gives_steps = sharing, gives_steps
        self._made_at = tracker.batches_given
        self._state: PassState | None = None  # Until the first batch is asked for.
        self._is_closed = False
        self._loan, self._label = Loan(group, tracker), group.shared(StepLabel)
        self._streams, self._has_separated = group.shared(RandomStreams), False
        self._reading = self._calls = 0
        self._description = self._description_before = self._first_description = ""
        self._fatal: BaseException | None = None

    def __next__(self) -> Any:
        self._require_no_fatal_error()
        if self._is_closed:
            raise StopIteration
        state = self._state = self._state or self._tracker.begin_pass(self._made_at)
        if state.position.failed is not None:
            self._tracker.skip_failed_batch(state)
        try:
            is_complete = state.position.batches_done == self._limit
            place = None if is_complete else state.position.place.following()
            step = [] if place is None else self._read_step(state)
        except BaseException as error:
            self._fatal = error
            raise
        self._have_ranks_compare(place)
        if place is None:
            is_resumed_at_the_end = self._calls == 1 and state.position.batches_done > 0
            self._end_epoch(state)
            raise StopIteration(_NOTHING_LEFT) if is_resumed_at_the_end else StopIteration
        for part in step:
            if isinstance(part, Failure):
                self._tracker.fail(state, place)
                part.throw()
        return self._hand_over(state, place, step)

    def close(self) -> None:
        """Stop reading, and let go of the workers."""
        state, self._state, self._is_closed = self._state, None, True
        if state is not None:
            if state.batches_given == 1:  # Perhaps only this rank has looked.
                self._label.forget_batch(self._description, self._description_before)
            if self._has_separated and state.look is not None and state.look.is_unused:
                self._streams.rejoin()
            self._tracker.close_pass(state)
            self._loan.end()

    __del__ = close

    def _read_step(self, state: PassState) -> list[Any]:
        reader, position = self._reader, state.position
        has_lost_workers = reader.has_one_set_of_workers and reader.readings != self._reading
        if state.steps is None or has_lost_workers:
            left = None if self._limit is None else self._limit - position.batches_done
            state.steps = reader.read(position.place, left, self._sharing)
            self._reading = reader.readings
        return next(state.steps)

    def _have_ranks_compare(self, place: Place | None) -> None:
        """An evaluation exchanges no gradients, so some other collective must compare its data.

        That waits for the second batch, because one rank alone may look at the first.
        """
        self._calls += 1
        if self._calls == 1 and place is not None:
            self._first_description = place.batch.description
        elif self._calls == 2 and (self._order.is_drawn or self._order.is_shuffled):
            fix = "" if self._order.is_drawn else _OTHER_ORDERS
            self._group.claim(self._tracker.subject, Claim(self._first_description, fix))

    def _hand_over(self, state: PassState, place: Place, step: list[Any]) -> Any:
        self._tracker.give(state, place)
        if torch.is_grad_enabled():
            self._has_separated = self._streams.separate()
            self._description = place.batch.description
            self._description_before = self._label.note_batch(self._description)
        if self._sharing.logical_ranks:
            parts, mine = self._reader.parts_of(place.batch, self._sharing.logical_ranks)
            seed = self._order.cutting.seed, place.batch.round, place.batch.number
            cut = Cut(list(map(len, parts)), mine, tuple(map(int, seed)))
            return Parts(self._group, self._reader.device, cut, step[: len(mine)])
        samples = self._reader.own_samples(place.batch, self._sharing)
        if self._gives_steps:  # The loop is told of borrowed samples, and deals with them.
            self._loan.hand_over(None, is_borrowed=False, has_samples=False)
            self._group.status_record.hint = ""
            return list(zip(step, samples, strict=True))
        [batch], has_samples, borrows = step, samples[0] > 0, self._sharing.borrows
        is_borrowed = borrows and not has_samples
        self._loan.hand_over(
            batch if borrows else None, is_borrowed=is_borrowed, has_samples=has_samples
        )
        self._group.status_record.hint = "" if has_samples or borrows else _EMPTY
        return batch

    def _end_epoch(self, state: PassState) -> None:
        self._label.forget_batch(self._description)
        self._group.status_record.hint = ""
        self._tracker.end_epoch(state)
        self.close()

    def _require_no_fatal_error(self) -> None:
        """Raises only once, or a loop that skips every error would never end."""
        if self._fatal is None:
            return
        error, self._fatal = self._fatal, None
        self.close()
        message = (
            f"the loader cannot go on with this epoch after the {type(error).__name__} from its "
            "sampler, its stream or its workers. Catch such an error where it arises."
        )
        warn(message)
        raise JobError(message) from error
