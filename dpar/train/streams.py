"""A loader over per-rank streams of ready batches, such as DALI's."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from dpar import Communicator, InputError
from dpar.util.batches import checksum, comes_from_workers, map_batch, on_device, tensors_in
from dpar.util.complex import as_real
from dpar.util.seeding import DataSeeder, random_state_kept

_ENDED = object()
_VALUES_OF_A_SAMPLE = 256
SAME_STREAM = (
    "several ranks would train on the same samples. Return the data set itself, set "
    "`loader.stream: samples` if it yields single samples, or give your function `rank` and `size` "
    "parameters and use them to pick that rank's batches. A library that looks for the variable "
    "RANK, as WebDataset's split_by_node does, finds none under mpiexec. If it is meant, set "
    "`checks.data: false`."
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
        is_strict: bool,
        must_differ: bool,
    ) -> None:
        """Collective. If the ranks' streams `must_differ`, their first epoch is compared."""
        self._stream, self._reopen, self._comm, self._seed = stream, reopen, comm, seed
        self._is_strict = is_strict  # It refuses to repeat or miss samples.
        self._must_differ = must_differ and comm.size > 1 and self._is_strict
        self.epoch = self.batches_done = 0
        self._ranks = comm.size  # That `batches_done` was counted on.
        self._first_batches: list[int] | None = None  # Each rank's checksum, in this epoch.
        lengths: list[Any] = comm.allgather_object(length_of(stream))
        self.steps_per_epoch = None if None in lengths else max(lengths)
        self._used, self._checksum = False, 0.0  # Of the epoch's samples, in any order.
        self._opened: list[Any] = []  # After `first_item`: that item, and the rest of epoch 0.

    def first_item(self) -> Any:
        """None if there is none. It still comes in the first epoch, even from a pipe."""
        if not self._opened:
            items = self._read()
            self._opened = [list(islice(items, 1)), items]
        return next(iter(self._opened[0]), None)

    def start_again_if_cut_otherwise(self) -> bool:
        """Whether the epoch starts again, because it was begun on another number of ranks."""
        if self._ranks == self._comm.size or not self.batches_done:
            return False
        if self._is_strict:
            raise InputError(
                f"the run stopped in mid-epoch with a stream for each of {self._ranks} ranks, so "
                f"on {self._comm.size} it would repeat or miss samples. Finish the epoch on "
                f"{self._ranks}, or set `checks.data: false` to start the epoch again. A stream of "
                "samples (`loader.stream: samples`) resumes on any number of ranks.",
                on_every_rank=True,
            )
        self.batches_done = 0
        return True

    def steps(self, micro_batches: int = 1) -> Iterator[list[tuple[Any, int]]]:
        """As `dpar.Loader.steps`, but a stream's batches are never split."""
        comm, device = self._comm, self._comm.device
        self._ranks, self._checksum = comm.size, 0
        items = map(self._add_to_checksum, self._open_epoch())
        remaining = ([batch] for batch in islice(items, self.batches_done, None))
        has_workers = comes_from_workers(self._stream)
        steps = on_device(remaining, device, never_refilled=has_workers, read_ahead=has_workers)
        stand_in, lent = None, False
        while True:
            [batch] = next(steps, [_ENDED])
            live = comm.allgather(np.array(batch is not _ENDED)).tolist()
            if not any(live):
                break
            if not all(live) and not lent:
                lender, lent = live.index(True), True
                copy = map_batch(torch.Tensor.cpu, batch) if comm.rank == lender else None
                [[stand_in]] = on_device(iter([[comm.broadcast_object(copy, lender)]]), device)
            self.batches_done += 1
            yield [(stand_in, 0) if batch is _ENDED else (batch, _samples_in(batch))]
        if not self.batches_done:
            raise InputError("the data stream gave no batch on any rank", on_every_rank=True)
        self._require_own_samples(self._checksum)  # Each rank may have shuffled the same ones.
        self.epoch, self.batches_done, self._must_differ = self.epoch + 1, 0, False

    def _open_epoch(self) -> Iterator[Any]:
        """All of its batches. The first shows whether they are the right ones. Collective."""
        opened, self._opened = self._opened, []
        if opened and self.epoch and isinstance(self._stream, Iterator):
            self._stream, self._used = self._reopen(), False  # It has lost its first item.
        is_persistent = isinstance(self._stream, DataLoader) and self._stream.persistent_workers
        if self.epoch and is_persistent and not self._used:
            with random_state_kept():
                iter(self._stream)  # Its first pass draws a seed more, and so shuffles otherwise.
        items = chain(*opened) if opened and not self.epoch else self._read()
        first = list(islice(items, 1))
        if self._must_differ:
            copies = map_batch(torch.Tensor.cpu, first)
            self._require_own_samples(_checksum_in_any_order(copies) + checksum(copies))
        # Labels and tokens tell which samples these are. Other values may be augmented at random.
        labels = [each for each in tensors_in(first) if each.dtype in (torch.int32, torch.int64)]
        saved = self._first_batches
        self._first_batches = self._comm.allgather_object(checksum(labels or first))
        if self._is_strict and self.batches_done and saved not in (None, self._first_batches):
            raise InputError(
                "the data stream does not give the batches that it gave before it was saved, so "
                "samples would be repeated or missed. Its data has changed, or its shuffle is not "
                "seeded. To go on anyway, set `checks.data: false`.",
                on_every_rank=True,
            )
        return chain(first, items)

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

    def _add_to_checksum(self, batch: Any) -> Any:
        if self._must_differ:
            self._checksum = (self._checksum + _checksum_in_any_order(batch)) % 2**52
        return batch

    def _require_own_samples(self, digest: float) -> None:
        """Two ranks with one digest have the same samples. One that is 0 or NaN tells nothing."""
        if self._must_differ:
            digests = [each for each in self._comm.allgather_object(digest) if each > 0]
            if len(set(digests)) < len(digests):
                raise InputError(SAME_STREAM, on_every_rank=True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batches_done": self.batches_done,
            "ranks": self._ranks,
            "first_batches": self._first_batches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.batches_done = state["epoch"], state["batches_done"]
        self._ranks, self._first_batches = state.get("ranks", 0), state.get("first_batches")


def length_of(iterable: Any) -> int | None:
    """A DataLoader has `__len__`, but over a stream it raises."""
    try:
        return len(iterable)
    except TypeError:
        return None


def _checksum_in_any_order(batch: Any) -> float:
    """The sum of each sample's, or NaN if some of it cannot be read without waiting for a GPU."""
    samples, leaves = _samples_in(batch), list[Any]()
    map_batch(leaves.append, batch, leaves.append)
    columns, total = [], 0.0
    for leaf in leaves:
        if isinstance(leaf, str | bytes | int | float | None):
            total += zlib.crc32(ascii(leaf).encode())
        elif not (isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout is torch.strided):
            return math.nan
        elif leaf.shape[:1] != (samples,):
            total += checksum(leaf)
        else:
            rows = as_real(leaf.detach()).reshape(samples, -1)
            columns.append(rows[:, :: rows.shape[1] // _VALUES_OF_A_SAMPLE + 1].double())
    return total + (sum(map(zlib.crc32, torch.cat(columns, 1).numpy())) if columns else 0)


def _from_dlpack(value: Any) -> Any:
    foreign = hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"
    return torch.from_dlpack(value) if foreign else value


def _samples_in(batch: Any) -> int:
    return max(1, next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1))
