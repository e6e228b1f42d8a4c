"""Reads this rank's share of each global batch through a DataLoader, and moves it to the device."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from dpar.communicator import Communicator, group_of
from dpar.data.datasets import Decoded
from dpar.data.fetch import Fetcher, Request, copies_of
from dpar.data.order import Batch, Place, batches_after
from dpar.data.workers import WorkerSetup, stop_signals_held
from dpar.util.batches import on_device


class Sharing(NamedTuple):
    """How global batches are cut into micro-batches, and those among the ranks."""

    micro_batches: int
    borrows: bool  # A rank with no sample gets one all the same.


class Reader:
    """Serves every pass of one loader."""

    def __init__(
        self,
        fetcher: Fetcher,
        comm: Communicator,
        batch_size: int | None,
        *,
        has_own_collate: bool,
        prefetch: bool,
        num_workers: int,
        pin_memory: bool,
        worker_init_fn: Callable[[int], None] | None,
        **worker_options: Any,
    ) -> None:
        self._rank, self._size, self._device = group_of(comm).rank, comm.size, comm.device
        self._batch_size, self._prefetch = batch_size, prefetch
        self._is_stream = isinstance(fetcher.dataset, Decoded)
        # Only the user's own collate function, run in this process, can refill a pinned buffer.
        self._never_refilled = not has_own_collate or num_workers > 0
        self._requests = _Requests()
        if num_workers:
            worker_options["worker_init_fn"] = WorkerSetup(worker_init_fn)
        self._batches: DataLoader[Any] = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=num_workers,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # Or DataLoader would draw from the user's.
            **(worker_options if num_workers else {}),
        )
        self.readings = 0

    @property
    def has_one_set_of_workers(self) -> bool:
        """If so, each new reading ends the one before it."""
        return self._batches.persistent_workers

    def read(self, place: Place, limit: int | None, sharing: Sharing) -> Iterator[list[Any]]:
        """The micro-batches of each batch after `place`, up to `limit` batches."""
        self.readings += 1
        self._requests.coming = self._requests_for(_ahead_of(place, limit), sharing, self.readings)
        with stop_signals_held():
            fetched = iter(self._batches)
        self._requests.coming = iter(())
        return on_device(
            (islice(fetched, len(self._cuts(batch, sharing))) for batch in _ahead_of(place, limit)),
            self._device,
            never_refilled=self._never_refilled,
            read_ahead=self._prefetch,
        )

    def own_samples(self, batch: Batch, sharing: Sharing) -> list[int]:
        """How many of each micro-batch's samples are this rank's."""
        return [len(self._own_run(part)) for part in self._cuts(batch, sharing)]

    def _requests_for(
        self, batches: Iterator[Batch], sharing: Sharing, reading: int
    ) -> Iterator[Request]:
        for index, batch in enumerate(batches):
            for part in self._cuts(batch, sharing):
                mine = self._own_run(part)
                wanted = mine or part[:1]  # To borrow, or to learn what a batch looks like.
                run = slice(wanted.start, wanted.stop)
                keys = batch.keys[run]
                if self._is_stream and self._batches.num_workers:
                    # torch would send each tensor through shared memory and a file of its own.
                    keys = pickle.dumps(copies_of(keys))
                elif self._is_stream and index < 2:  # If this is only a look, they are read again.
                    keys = copies_of(keys)
                is_empty = not (mine or sharing.borrows)
                yield Request(reading, batch.round, keys, batch.seeds[run], is_empty)

    def _cuts(self, batch: Batch, sharing: Sharing) -> list[range]:
        samples = len(batch.keys)
        largest = -(-(self._batch_size or samples) // sharing.micro_batches)
        parts = -(-samples // largest)
        return [_share(range(samples), index, parts) for index in range(parts)]

    def _own_run(self, part: range) -> range:
        return _share(part, self._rank, self._size)


class _Requests:
    """The DataLoader's sampler. It may be iterated more than once before its first is taken."""

    coming: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.coming


def _share(whole: range, index: int, shares: int) -> range:
    """Consecutive runs, of which the first are the longer ones."""
    least, extra = divmod(len(whole), shares)
    start = index * least + min(index, extra)
    return whole[start : start + least + (index < extra)]


def _ahead_of(place: Place, limit: int | None) -> Iterator[Batch]:
    """An error of the order only ends this. Its place raises it when the loop gets there."""
    return _until_error(islice(batches_after(place), limit))


def _until_error(batches: Iterator[Batch]) -> Iterator[Batch]:
    with suppress(Exception):
        yield from batches


def _unchanged(batch: Any) -> Any:
    return batch
