"""Orders: which samples make up each global batch. Nothing here depends on the number of ranks.

A *round* is one run through an order. It is also an epoch, unless `batches_per_epoch` cuts epochs
from one round after another.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from dpar.errors import InputError

ALLOW = "pass check_data=False to create_loader (in a config, `checks.data: false`)"


class Batch(NamedTuple):
    """A global batch. Number 0 holds nothing, and stands for the start of its round."""

    round: int
    number: int
    keys: Any = ()  # Indices into the data set, or a stream's samples.
    seeds: Any = ()  # For each key, the number from which its sample's random draws are seeded.
    description: str = ""  # The same on every rank, unless their batches differ.
    bookmark: Any = None  # Whatever else the order needs to go on from here in a later job.


class Place:
    """Just after `batch`. Places form a list that grows as it is read.

    So workers can read ahead, and a batch can be looked at, while the order is run only once.
    """

    def __init__(self, batch: Batch, rest: Iterator[Batch]) -> None:
        self.batch = batch
        self.error: BaseException | None = None  # The order raised it, and so has ended.
        self._rest: Iterator[Batch] | None = rest
        self._following: Place | None = None

    @property
    def is_followed(self) -> bool:
        return self._rest is None

    def following(self) -> "Place | None":
        """The place after the next batch, if there is one."""
        if self._rest is not None:
            rest, self._rest = self._rest, None
            try:
                if (batch := next(rest, None)) is not None:
                    self._following = Place(batch, rest)
            except BaseException as error:
                self.error = error
        if self.error is not None:
            raise self.error
        return self._following


def batches_after(place: Place | None) -> Iterator[Batch]:
    """Lets go of each place that it has passed, so that a stream's samples are freed."""
    while place and (place := place.following()):
        yield place.batch


class Cutting(NamedTuple):
    """The options that every order has."""

    batch_size: int | None  # None if a batch sampler decides.
    seed: int
    drop_last: bool
    batches_per_epoch: int | None

    def batches_in(self, samples: int) -> int:
        size = self.batch_size or 1
        return samples // size if self.drop_last else -(-samples // size)


class Order(ABC):
    """Gives the places from which an epoch can start. None reads anything until it is followed."""

    is_drawn = False  # By the user's code, which could give the ranks different batches.
    is_shuffled = False  # By dpar, so that ranks in different epochs have different batches.
    must_resume_exactly = True  # Or the user allows samples to be repeated or missed.

    def __init__(self, cutting: Cutting) -> None:
        self.cutting = cutting

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What must stay the same for a saved place to mean the same."""

    @abstractmethod
    def length(self, round: int) -> int:
        """The number of batches in a round. It raises TypeError if that is not known."""

    @abstractmethod
    def start(self, round: int) -> Place: ...

    @abstractmethod
    def resume(self, last: Batch, looked_at: Place | None) -> Place:
        """The place after `last`, which has only its round, number and bookmark.

        `looked_at` is the start of a round that this process has opened, but not used.
        """

    def bookmark(self, place: Place) -> Any:
        return place.batch.bookmark

    def is_known_to_go_on(self, place: Place) -> bool:
        """Whether the round has another batch, as far as that shows without drawing it."""
        return False

    def ends_at(self, place: Place) -> bool:
        return place.following() is None

    def refreshed(self, place: Place) -> Place:
        """`place`, for a pass that begins now."""
        return place

    def detached(self, place: Place) -> Place:
        """`place`, for a pass that may never go on, while another reads past it."""
        return place

    def set_aside(self, place: Place) -> Place:
        """`place`, for a pass that will go on after another has opened the next round."""
        return place

    def keeps_look(self, start: Place, is_inside_a_loop: bool) -> bool:
        """Whether the round that a look has opened at `start` must be kept for the next pass."""
        return False

    def _place(self, last: Batch, rest_of_round: Iterator[Batch]) -> Place:
        if self.cutting.batches_per_epoch is None:
            return Place(last, rest_of_round)
        return Place(last, self._then_further_rounds(last.round, rest_of_round))

    def _then_further_rounds(self, first: int, rest: Iterator[Batch]) -> Iterator[Batch]:
        yield from rest
        for round in count(first + 1):
            is_empty = True
            for batch in self._whole_round(round):
                is_empty = False
                yield batch
            if is_empty:
                raise InputError(
                    f"batches_per_epoch={self.cutting.batches_per_epoch} needs more batches, but "
                    "the data gave none when it was started again. Use data that can be read more "
                    "than once, and that fills at least one batch."
                )

    @abstractmethod
    def _whole_round(self, round: int) -> Iterator[Batch]: ...


class IndexOrder(Order):
    """Each sample of a map-style data set once, in turn or shuffled."""

    def __init__(self, dataset: Any, cutting: Cutting, shuffle: bool) -> None:
        super().__init__(cutting)
        self._dataset, self.is_shuffled = dataset, shuffle
        self._samples = len(dataset)

    def settings(self) -> dict[str, Any]:
        return {"samples": self._samples, "shuffle": self.is_shuffled}

    def length(self, round: int) -> int:
        self._samples = len(self._dataset)  # It may have grown.
        return self.cutting.batches_in(self._samples)

    def start(self, round: int) -> Place:
        return self.resume(Batch(round, 0), None)

    def resume(self, last: Batch, looked_at: Place | None) -> Place:
        return self._place(last, self._batches(last.round, last.number))

    def refreshed(self, place: Place) -> Place:
        return self.resume(place.batch, None)

    def _whole_round(self, round: int) -> Iterator[Batch]:
        return self._batches(round, 0)

    def _batches(self, round: int, done: int) -> Iterator[Batch]:
        batches, size, seed = self.length(round), self.cutting.batch_size or 1, self.cutting.seed
        indices = np.arange(self._samples)
        settings = f"{self._samples} samples{selection_of(self._dataset)} by {size}"
        if self.is_shuffled:
            # RandomState's stream is frozen, so a checkpoint resumes alike under any later NumPy.
            np.random.RandomState([*divmod(seed, 2**32), round]).shuffle(indices)
            settings += f", seed {seed}, epoch {round}"
        for number in range(done + 1, batches + 1):
            keys = indices[(number - 1) * size : number * size]
            yield Batch(round, number, keys, keys, f"batch {number} of {settings}")


def selection_of(dataset: Any) -> str:
    """Shows up ranks that called random_split with different seeds."""
    digest = 0
    while isinstance(dataset, Subset):
        digest = zlib.crc32(np.array(dataset.indices, np.int64).tobytes(), digest)
        dataset = dataset.dataset
    return f" of subset {digest:08x}" if digest else ""
