"""The iterator of one pass over a loader."""

from collections.abc import Iterator
from typing import Any

import torch

from dpar.comm.group import Group
from dpar.data.fetch import Failure
from dpar.data.order import Place
from dpar.data.position import Position, Tracker
from dpar.data.reader import Reader, Sharing
from dpar.errors import JobError
from dpar.nn.borrowing import Loan
from dpar.nn.gradients.label import StepLabel
from dpar.util.text import warn

_EMPTY = (
    "This rank's batch was empty, because the global batch had fewer samples than there are "
    'ranks. Many models fail on that: pass on_empty="borrow" to create_loader.'
)
_SKIPPED = (
    "this rank goes on after an error in its share of a batch, but the other ranks do not know to "
    "skip theirs. Catch the error in the data set and return another sample, or let all ranks "
    "agree to skip, with comm.allreduce."
)


class Pass(Iterator[Any]):
    """Yields batches, or lists of (micro-batch, samples) if it `gives_steps`.

    It is a class, because a generator that has raised an error can only report the end.
    """

    def __init__(
        self,
        tracker: Tracker,
        reader: Reader,
        group: Group,
        sharing: Sharing,
        limit: int | None,
        *,
        gives_steps: bool,
    ) -> None:
        self._tracker, self._reader, self._group = tracker, reader, group
        self._sharing, self._limit, self._gives_steps = sharing, limit, gives_steps
        self._state = tracker.new_pass()
        self._loan, self._label = Loan(group), group.shared(StepLabel)
        self._reading = self._batches_given = 0
        self._description = self._description_before = ""
        self._failed_at: Place | None = None  # The batch before this place could not be read.
        self._fatal: BaseException | None = None

    def __next__(self) -> Any:
        self._require_no_fatal_error()
        if not self._state.is_open:
            raise StopIteration
        position = self._where_to_go_on()
        try:
            place = position.place.following() if position.batches_done != self._limit else None
            step = [] if place is None else self._read_step(position)
        except BaseException as error:
            self._fatal = error
            raise
        if place is None:
            self._end_epoch()
            raise StopIteration
        for part in step:
            if isinstance(part, Failure):
                self._failed_at = place
                part.throw()
        return self._hand_over(place, step)

    def close(self) -> None:
        """Stop reading, and let go of the workers."""
        if self._state.is_open:
            if self._batches_given == 1:  # Perhaps only this rank has looked.
                self._label.forget_batch(self._description, self._description_before)
            self._tracker.close_pass(self._state)
            self._loan.end()

    __del__ = close

    def _where_to_go_on(self) -> Position:
        position = self._state.position or self._tracker.begin_pass(self._state)
        if self._failed_at is not None:
            position, self._failed_at = self._tracker.move(self._state, self._failed_at), None
            if self._group.size > 1:
                warn(_SKIPPED)
        return position

    def _read_step(self, position: Position) -> list[Any]:
        reader, state = self._reader, self._state
        has_lost_workers = reader.has_one_set_of_workers and reader.readings != self._reading
        if state.steps is None or has_lost_workers:
            left = None if self._limit is None else self._limit - position.batches_done
            state.steps = reader.read(position.place, left, self._sharing)
            self._reading = reader.readings
        return next(state.steps)

    def _hand_over(self, place: Place, step: list[Any]) -> Any:
        self._tracker.move(self._state, place)
        self._batches_given += 1
        if torch.is_grad_enabled():
            self._description = place.batch.description
            self._description_before = self._label.note_batch(self._description)
        samples = self._reader.own_samples(place.batch, self._sharing)
        if self._gives_steps:  # The loop is told of borrowed samples, and deals with them.
            self._loan.hand_over(is_borrowed=False, has_samples=False)
            self._group.journal.hint = ""
            return list(zip(step, samples, strict=True))
        has_samples, borrows = samples[0] > 0, self._sharing.borrows
        self._loan.hand_over(is_borrowed=borrows and not has_samples, has_samples=has_samples)
        self._group.journal.hint = "" if has_samples or borrows else _EMPTY
        return step[0]

    def _end_epoch(self) -> None:
        self._label.forget_batch(self._description)
        self._group.journal.hint = ""
        self._tracker.end_epoch(self._state)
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
