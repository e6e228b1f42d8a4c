"""Orders that the user's code draws: what samplers and streams have in common.

Every rank runs that code itself, so iterating never waits for another rank. They all draw the same,
because the code sees global generators that are seeded for the round, and its own generators start
from rank 0's.
"""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import numpy as np

from dpar.communicator import Communicator
from dpar.data.checksums import outline_of
from dpar.data.generators import OwnGenerators, PrivateGlobals
from dpar.data.order import ALLOW, Batch, Cutting, Order, Place, batches_after
from dpar.errors import InputError

# How a round began, and after its first batch also how far it has come.
Bookmark = dict[str, Any]


@dataclass
class _Round:
    """One that this process has opened."""

    number: int
    batches: Iterator[Batch] = iter(())  # noqa: RUF009
    draws: int = 0
    first_checksum: int | None = None
    # What the source's last lines set, for a replay that stops before them.
    counters: dict[str, int] = field(default_factory=dict)


class DrawnOrder(Order):
    """Batches of what `source` yields.

    A source may carry state from one round to the next, such as a list that it shuffles in place.
    If it has no `state_dict` for that, a resumed job opens the earlier rounds again.
    """

    is_drawn = True
    _draws_replayed: int | None = None  # The most that are repeated of an earlier round.

    def __init__(
        self, kind: str, source: Any, cutting: Cutting, comm: Communicator, dataset: Any = None
    ) -> None:
        """Collective if `source` holds generators. Those of its `dataset` do not count."""
        super().__init__(cutting)
        self._kind, self._source = kind, source
        self._has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self._needs_history = not self._has_state and not isinstance(source, Iterator)
        self._history: list[_Round] = []
        self._to_load: Any = None  # A state for the source, when it is next opened.
        self._outline: Any = None  # Of the source, after the latest look.
        self._length: dict[int, int] = {}  # Of the round that was last saved, or 0 if it has none.
        self._latest: Batch | None = None  # The start of the round that was opened last.
        self._generators = OwnGenerators(source, ignoring=dataset)
        if self._generators and comm.size > 1:
            self._generators.set_states(comm.broadcast_object(self._generators.states()))
        self._origin = self._snapshot()

    def length(self, round: int) -> int:
        if not isinstance(self._source, Sized):
            raise TypeError(
                f"this loader has no length, because its {self._kind} has none. Count the batches "
                "as they come, or pass batches_per_epoch."
            )
        # Some samplers run themselves to find out, and only one rank's progress bar may ask.
        with self._generators.kept(), PrivateGlobals(self.cutting.seed, round):
            return self.cutting.batches_in(len(self._source))

    def start(self, round: int) -> Place:
        if round == 0 and self._latest:
            self._return_to(self._origin)
        return self._place(Batch(round, 0, bookmark=self._snapshot()), self._whole_round(round))

    def resume(self, last: Batch, looked_at: Place | None) -> Place:
        return self._place(last, self._go_on(last, looked_at))

    def keeps_look(self, start: Place, is_inside_a_loop: bool) -> bool:
        self._outline = outline_of(self._source)
        return start.batch.number == 0

    def is_known_to_go_on(self, place: Place) -> bool:
        if (round := place.batch.round) not in self._length:  # Asking may run the whole sampler.
            self._length = {round: 0}
            with suppress(TypeError, NotImplementedError):
                self._length[round] = self.length(round)
        return place.batch.number < self._length[round]

    def ends_at(self, place: Place) -> bool:
        is_at_the_end = place.following() is None
        self._outline = outline_of(self._source)
        return is_at_the_end

    def refreshed(self, place: Place) -> Place:
        """A round that a look has opened is drawn again if the program has changed the source."""
        is_resumed = place.batch.number > 0 and self.cutting.batches_per_epoch is None
        is_looked_at = (place.batch.number == 0 or is_resumed) and place.is_followed
        if not is_looked_at or self._is_as_the_look_left_it():
            return place
        if is_resumed:
            return self.resume(place.batch, None)
        self._return_to(place.batch.bookmark)
        return self._place(place.batch, self._whole_round(place.batch.round))

    def _is_as_the_look_left_it(self) -> bool:
        return bool(self._outline == outline_of(self._source))

    def _go_on(self, last: Batch, looked_at: Place | None) -> Iterator[Batch]:
        """Run the round again, as far as `last`."""
        start = looked_at.batch if looked_at else None
        generators = last.bookmark["generators"]
        if start and (start.round, start.bookmark["generators"]) == (last.round, generators):
            batches = batches_after(looked_at)
        else:
            is_same = self._replay(last.bookmark["history"])
            # Between two rounds, only the earlier ones can show that a stream's data has changed.
            if not (is_same or last.number) and self._kind == "stream" and self._is_seeded():
                self._refuse_other_batches()
            self._return_to(last.bookmark)
            batches = self._whole_round(last.round)
        del looked_at  # Or it would keep every batch alive.
        for found in deque(islice(batches, last.number), maxlen=1):
            if found.bookmark["checksum"] != last.bookmark["checksum"]:
                self._refuse_other_batches()
        yield from batches

    def _replay(self, history: list[list[Any]]) -> bool:
        """Draw what the saved job drew in its earlier rounds, unless this process has already.

        Returns whether each began as it did then.
        """
        is_same = True
        for index, (number, draws, first_checksum, counters) in enumerate(history):
            if index == len(self._history):
                self._open_round(number, {})
            round = self._history[index]
            missing = min(draws, self._draws_replayed or draws) - round.draws
            deque(islice(round.batches, max(missing, 0)), maxlen=0)
            is_same &= round.first_checksum == first_checksum
            round.counters = counters
            for name, value in counters.items():
                setattr(self._source, name, value)
        return is_same

    def _is_seeded(self) -> bool:
        """If not, each round has its own order, and the next misses nothing by being another."""
        checksums = []
        for _ in range(2):
            self._return_to(self._origin)
            batches = self._draw(Batch(0, 0), {}, PrivateGlobals(self.cutting.seed, 0))
            checksums.append([batch.bookmark["checksum"] for batch in islice(batches, 1)])
        return checksums[0] == checksums[1]

    def _refuse_other_batches(self) -> None:
        if self.must_resume_exactly:
            raise InputError(
                f"the {self._kind} does not give the batches that it gave before it was saved, so "
                "samples would be repeated or missed. Its data has changed, or it has random "
                "numbers or state that dpar cannot restore: seed it, or give it state_dict and "
                f"load_state_dict. To go on anyway, {ALLOW}."
            )

    def _whole_round(self, round: int) -> Iterator[Batch]:
        may_be_spent = self._has_state
        for batch in self._open_round(round, self._snapshot()):
            may_be_spent = False
            yield batch
        if may_be_spent:  # A source that keeps its place may have been left at a round's end.
            yield from self._open_round(round, self._snapshot())

    def _open_round(self, number: int, start: Bookmark) -> Iterator[Batch]:
        batches = self._draw(Batch(number, 0), start, PrivateGlobals(self.cutting.seed, number))
        if not self._needs_history:
            return batches
        if self._history:
            self._history[-1].batches = iter(())  # Only the latest can be drawn further.
        self._history.append(round := _Round(number))
        round.batches = _counted(batches, round)
        return round.batches

    def _draw(self, last: Batch, start: Bookmark, globals_: PrivateGlobals) -> Iterator[Batch]:
        """Open the source, which then gives the batches after `last`."""
        self._latest = Batch(last.round, 0, bookmark=start)
        with globals_:
            items = self._open(last)
        for number in count(last.number + 1):
            with globals_:
                keys = self._take(items)
            is_short = len(keys) < (self.cutting.batch_size or 1)
            if not len(keys) or (is_short and self.cutting.drop_last):
                return
            checksum = self._checksum(keys)
            progress = self._progress(last.round, number, globals_, is_short=is_short)
            bookmark = {**start, **progress, "checksum": checksum}
            description = f"batch {number} with checksum {checksum:08x} {self._provenance()}"
            # By position, so that a sample which is drawn twice is augmented in two ways.
            seeds = np.arange(len(keys)) + (number << 32)
            yield Batch(last.round, number, keys, seeds, description, bookmark)
            if is_short:
                return

    def _open(self, last: Batch) -> Iterator[Any]:
        """A state from before the round holds the old epoch; `set_epoch` may reset a later one."""
        if last.number:
            self._set_epoch(last.round)
        if self._to_load is not None:
            state, self._to_load = self._to_load, None
            self._source.load_state_dict(copy.deepcopy(state))
        if not last.number:
            self._set_epoch(last.round)
        return iter(self._source)

    def _set_epoch(self, round: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(round)

    def _state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._has_state else None

    def _snapshot(self) -> Bookmark:
        """The source between two rounds."""
        self._generators.search()
        return {
            "generators": self._generators.states(),
            "start": self._state() if self._to_load is None else self._to_load,
            "history": [
                [each.number, each.draws, each.first_checksum, each.counters]
                for each in self._history
            ],
        }

    def _return_to(self, snapshot: Bookmark) -> None:
        self._generators.search()
        self._generators.set_states(snapshot["generators"])
        self._to_load = snapshot["start"] if self._has_state else None

    def _progress(
        self, round: int, number: int, globals_: PrivateGlobals, *, is_short: bool
    ) -> Bookmark:
        """What a bookmark gains from the batch that was just drawn."""
        return {}

    @abstractmethod
    def _take(self, items: Iterator[Any]) -> Any:
        """The keys of the next batch, or none at the end."""

    @abstractmethod
    def _checksum(self, keys: Any) -> int: ...

    @abstractmethod
    def _provenance(self) -> str:
        """For the message when the ranks' checksums differ."""


def _counted(batches: Iterator[Batch], round: _Round) -> Iterator[Batch]:
    for batch in batches:
        round.draws += 1
        if round.draws == 1:
            round.first_checksum = batch.bookmark["checksum"]
        yield batch
    round.draws += 1  # The draw that finds the end runs the last lines of a generator.
