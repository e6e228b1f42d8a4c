"""Orders that the user's code draws: what samplers and streams have in common.

Every rank runs that code itself, so iterating never waits for another rank. They all draw the same,
because the global generators are seeded before each batch, and the code's own generators start from
rank 0's.
"""

import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from dpar.communicator import Communicator
from dpar.data.generators import OwnGenerators
from dpar.data.order import Batch, Cutting, Order, Place, batches_after
from dpar.util.batches import map_batch
from dpar.util.seeding import DataSeeder, random_state_kept
from dpar.util.text import warn

_VALUES_IN_A_CHECKSUM = 1024


class DrawnOrder(Order):
    """Batches of what `source` yields. A bookmark says how its round began."""

    def __init__(
        self, kind: str, source: Any, cutting: Cutting, comm: Communicator, dataset: Any = None
    ) -> None:
        """Collective if `source` holds generators. Those of its `dataset` do not count."""
        super().__init__(cutting)
        self._kind, self._source = kind, source
        self._generators = OwnGenerators(source, ignoring=dataset)
        self._origin = self._generators.states()
        if self._origin and comm.size > 1:
            self._origin = comm.broadcast_object(self._origin)
            self._generators.set_states(self._origin)
        self._has_opened = False

    def length(self, round: int) -> int:
        if not isinstance(self._source, Sized):
            raise TypeError(
                f"this loader has no length, because its {self._kind} has none. Count the batches "
                "as they come, or pass batches_per_epoch."
            )
        # Some samplers run themselves to find out, and only one rank's progress bar may ask.
        with self._generators.kept(), self._seeded(round, 1):
            return self.cutting.batches_in(len(self._source))

    def start(self, round: int) -> Place:
        if round == 0 and self._has_opened:
            self._rewind()
        return self._place(Batch(round, 0, bookmark=self._snapshot()), self._whole_round(round))

    def resume(self, last: Batch, looked_at: Place | None) -> Place:
        return self._place(last, self._go_on(last, looked_at))

    def _go_on(self, last: Batch, looked_at: Place | None) -> Iterator[Batch]:
        """Run the round again, as far as `last`."""
        start = looked_at.batch if looked_at else None
        generators = last.bookmark["generators"]
        if start and (start.round, start.bookmark["generators"]) == (last.round, generators):
            batches = batches_after(looked_at)
        else:
            self._return_to(last.bookmark)
            batches = self._whole_round(last.round)
        del looked_at  # Or it would keep every batch alive.
        for found in deque(islice(batches, last.number), maxlen=1):
            if found.bookmark["checksum"] != last.bookmark["checksum"]:
                warn(
                    f"the {self._kind} does not give batch {last.number} as it did when it was "
                    "saved, so the rest of this epoch may repeat or miss samples. Its data has "
                    "changed, or it has state or random numbers that dpar cannot restore."
                )
        yield from batches

    def _whole_round(self, round: int) -> Iterator[Batch]:
        yield from self._draw(round, 0, self._snapshot())

    def _draw(self, round: int, done: int, start: dict[str, Any]) -> Iterator[Batch]:
        """Open the source, which then gives the batches after the first `done`."""
        self._has_opened, items = True, None
        for number in count(done + 1):
            with self._seeded(round, number):
                if items is None:
                    items = self._open(round)
                keys = self._take(items)
            is_short = len(keys) < (self.cutting.batch_size or 1)
            if not len(keys) or (is_short and self.cutting.drop_last):
                return
            checksum = self._checksum(keys)
            bookmark = {**start, **self._progress(is_short), "checksum": checksum}
            description = f"batch {number} with checksum {checksum:08x} {self._provenance()}"
            # By position, so that a sample which is drawn twice is augmented in two ways.
            seeds = np.arange(len(keys)) + (number << 32)
            yield Batch(round, number, keys, seeds, description, bookmark)
            if is_short:
                return

    @contextmanager
    def _seeded(self, round: int, number: int) -> Iterator[None]:
        with random_state_kept():
            DataSeeder(self.cutting.seed, round, 0).seed(number)
            yield

    def _snapshot(self) -> dict[str, Any]:
        """The source between two rounds."""
        self._generators.search()
        return {"generators": self._generators.states()}

    def _return_to(self, snapshot: dict[str, Any]) -> None:
        self._generators.search()
        self._generators.set_states(snapshot["generators"])

    def _rewind(self) -> None:
        self._generators.set_states(self._origin)

    def _progress(self, is_last: bool) -> dict[str, Any]:
        """What a bookmark gains from the batch that was just drawn."""
        return {}

    @abstractmethod
    def _open(self, round: int) -> Iterator[Any]: ...

    @abstractmethod
    def _take(self, items: Iterator[Any]) -> Any:
        """The keys of the next batch, or none at the end."""

    @abstractmethod
    def _checksum(self, keys: Any) -> int: ...

    @abstractmethod
    def _provenance(self) -> str:
        """For the message when the ranks' checksums differ."""


def checksum_of(values: Any) -> int:
    """Of the numbers and text in nested containers. Long arrays are only sampled."""
    checksum = 0

    def add(value: Any) -> None:
        nonlocal checksum
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            value = _thinned(value.detach()).cpu().resolve_conj().contiguous().clone()
            value = value.view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = _thinned(value).tobytes()
        elif isinstance(value, str | int | float | np.generic):
            value = ascii(value.item() if isinstance(value, np.generic) else value).encode()
        if isinstance(value, bytes):
            checksum = zlib.crc32(value, checksum)

    map_batch(add, values, add)
    return checksum


def _thinned(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // _VALUES_IN_A_CHECKSUM + 1]
