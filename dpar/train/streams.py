"""A loader over per-rank streams of ready batches, such as DALI's."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch

from dpar import Communicator, InputError
from dpar.util.batches import checksum, comes_from_workers, map_batch, on_device, tensors_in
from dpar.util.seeding import DataSeeder, random_state_kept

_ENDED = object()
SAME_STREAM = (
    "every rank would train on the same samples. Return the data set itself, set `loader.stream: "
    "samples` if it yields single samples, or give your function `rank` and `size` parameters and "
    "return that rank's batches."
)


class StreamLoader:
    """An epoch lasts as long as the longest stream, so no batch is dropped.

    A rank whose stream has ended keeps step on a stand-in batch that counts for nothing.
    """

    def __init__(
        self,
        stream: Iterable[Any],
        reopen: Callable[[], Iterable[Any]],
        comm: Communicator,
        seed: int,
        *,
        knows_its_rank: bool,
    ) -> None:
        self._stream, self._reopen, self._comm, self._seed = stream, reopen, comm, seed
        self.epoch = self.batches_done = 0
        lengths = comm.allgather_object(len(stream) if isinstance(stream, Sized) else -1)
        self.steps_per_epoch = max(lengths) if min(lengths) >= 0 else None
        self._used = False
        self._opened: Iterator[Any] | None = None  # The first epoch, after `first_item`.
        self._suspect = comm.size > 1 and not knows_its_rank

    def first_item(self) -> Any:
        """None if there is none. It still comes in the first epoch, even from a pipe."""
        items = self._read()
        first = list(islice(items, 1))
        self._opened = chain(first, items)
        return first[0] if first else None

    def steps(self, micro_batches: int = 1) -> Iterator[list[tuple[Any, int]]]:
        """As `dpar.Loader.steps`, but a stream's batches are never split."""
        comm, device = self._comm, self._comm.device
        opened, self._opened = self._opened, None
        items = opened if opened and self.epoch == 0 else self._read()
        remaining = ([batch] for batch in islice(items, self.batches_done, None))
        has_workers = comes_from_workers(self._stream)
        steps = on_device(remaining, device, never_refilled=has_workers, read_ahead=has_workers)
        stand_in, lent = None, False
        while True:
            [batch] = next(steps, [_ENDED])
            live = comm.allgather(np.array(batch is not _ENDED)).tolist()
            if not any(live):
                break
            if self._suspect:
                self._require_own_batches(batch)
            if not all(live) and not lent:
                lender, lent = live.index(True), True
                copy = map_batch(torch.Tensor.cpu, batch) if comm.rank == lender else None
                [[stand_in]] = on_device(iter([[comm.broadcast_object(copy, lender)]]), device)
            self.batches_done += 1
            yield [(stand_in, 0) if batch is _ENDED else (batch, _samples_in(batch))]
        if not self.batches_done:
            raise InputError("the data stream gave no batch on any rank", on_every_rank=True)
        self.epoch, self.batches_done = self.epoch + 1, 0

    def _read(self) -> Iterator[Any]:
        """Seeded batch by batch, so that a resumed job replays the same ones."""
        seeder = DataSeeder(self._seed, self.epoch, self._comm.rank)
        for number in count():
            with random_state_kept():
                seeder.seed(number)
                if number == 0:
                    batches, batch = self._open()
                else:
                    batch = next(batches, _ENDED)
            if batch is _ENDED:
                return
            yield map_batch(lambda tensor: tensor, batch, other=_from_dlpack)

    def _open(self) -> tuple[Iterator[Any], Any]:
        if set_epoch := getattr(self._stream, "set_epoch", None):
            set_epoch(self.epoch)
        batches = iter(self._stream)
        first = next(batches, _ENDED)
        used, self._used = self._used, True
        if first is not _ENDED or not used:
            return batches, first
        # A generator runs only once.
        self._stream, self._used = self._reopen(), False
        return self._open()

    def _require_own_batches(self, batch: Any) -> None:
        self._suspect, digest = False, checksum(batch)
        if len(set(self._comm.allgather_object(digest))) == 1 and digest:
            raise InputError(SAME_STREAM, on_every_rank=True)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches_done": self.batches_done, "ranks": self._comm.size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """On another number of ranks the streams are cut differently, so the epoch starts over."""
        self.epoch = state["epoch"]
        self.batches_done = state["batches_done"] if state.get("ranks") == self._comm.size else 0


def _from_dlpack(value: Any) -> Any:
    foreign = hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"
    return torch.from_dlpack(value) if foreign else value


def _samples_in(batch: Any) -> int:
    return max(1, next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1))
