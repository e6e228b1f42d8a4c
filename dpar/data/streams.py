"""The order of a stream of samples, all of which every rank reads."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from dpar.communicator import Communicator
from dpar.data.drawn import DrawnOrder, checksum_of
from dpar.data.order import Batch, Cutting, Place, batches_after
from dpar.util.text import warn

_SAMPLES_IN_A_CHECKSUM = 8


class StreamOrder(DrawnOrder):
    """Resumes from the stream's own state, if that gives the batch which would have come next.

    It need not: the state of a shuffled Hugging Face set leaves out the shuffle buffer.
    """

    def __init__(self, stream: Any, cutting: Cutting, comm: Communicator) -> None:
        super().__init__("stream", stream, cutting, comm)
        self._has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self._first_state = self._state()
        self._to_load: Any = None  # When the stream is next opened.

    def settings(self) -> dict[str, Any]:
        return {"order": "stream"}

    def bookmark(self, place: Place) -> Any:
        batch = place.batch
        if "state" not in batch.bookmark or "next" in batch.bookmark:
            return batch.bookmark
        following = None
        with suppress(Exception):  # The place keeps it, for when that batch is asked for.
            following = next(batches_after(place), None)
        return {**batch.bookmark, "next": _checksum_in(batch.round, following)}

    def detached(self, place: Place) -> Place:
        """Or it would keep all the later samples in memory."""
        return self.resume(Batch(*place.batch[:2], bookmark=self.bookmark(place)), None)

    def _go_on(self, last: Batch, looked_at: Place | None) -> Iterator[Batch]:
        bookmark = last.bookmark
        if bookmark.get("has_ended"):
            self._return_to(bookmark)
            return
        batches = None
        if "state" in bookmark and self._has_state:
            batches, looked_at = self._from_own_state(last), None
        batches = batches or super()._go_on(last, looked_at)
        del looked_at  # Or it would keep every batch alive.
        yield from batches

    def _from_own_state(self, last: Batch) -> Iterator[Batch] | None:
        start = {key: last.bookmark[key] for key in ("generators", "start")}
        self._return_to({**start, "start": last.bookmark["state"]})
        batches = super()._draw(last.round, last.number, start)
        first = next(batches, None)
        if _checksum_in(last.round, first) == last.bookmark["next"]:
            return batches if first is None else chain(iter([first]), batches)
        warn(
            "the stream's load_state_dict() does not go on with the sample that came next, as "
            f"happens with a shuffle buffer. So its first {last.number} batches are read again, "
            "and skipped."
        )
        return None

    def _draw(self, round: int, done: int, start: dict[str, Any]) -> Iterator[Batch]:
        may_be_spent = self._to_load is not None
        for batch in super()._draw(round, done, start):
            may_be_spent = False
            yield batch
        if may_be_spent:  # Some streams take the state of a round's end to mean that none is left.
            yield from super()._draw(round, done, start)

    def _open(self, round: int) -> Iterator[Any]:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(round)
        if self._to_load is not None:
            state, self._to_load = self._to_load, None
            self._source.load_state_dict(copy.deepcopy(state))
        return iter(self._source)

    def _take(self, items: Iterator[Any]) -> Any:
        return list(islice(items, self.cutting.batch_size))

    def _state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._has_state else None

    def _snapshot(self) -> dict[str, Any]:
        state = self._state() if self._to_load is None else self._to_load
        return {**super()._snapshot(), "start": state}

    def _return_to(self, snapshot: dict[str, Any]) -> None:
        super()._return_to(snapshot)
        self._to_load = snapshot["start"] if self._has_state else None

    def _rewind(self) -> None:
        super()._rewind()
        self._to_load = self._first_state

    def _progress(self, is_last: bool) -> dict[str, Any]:
        if is_last:  # The stream has seen its end, and may have reset itself.
            return {**self._snapshot(), "has_ended": True}
        return {"state": self._state()} if self._has_state else {}

    def _checksum(self, keys: Any) -> int:
        return checksum_of(keys[:: -(-len(keys) // _SAMPLES_IN_A_CHECKSUM)])

    def _provenance(self) -> str:
        return "from a stream, which must give every rank all the samples, in the same order"


def _checksum_in(round: int, batch: Batch | None) -> int | None:
    return batch.bookmark["checksum"] if batch and batch.round == round else None
