"""Reads this rank's share of each global batch through a DataLoader, and moves it to the device."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from dpar.communicator import Communicator, group_of
from dpar.data.datasets import Decoded
from dpar.data.fetch import Fetcher, Request, copies_of
from dpar.data.order import Batch, Place, batches_after
from dpar.data.workers import WorkerSetup, stop_signals_held
from dpar.util.batches import logical_parts, on_device, share_of


class Sharing(NamedTuple):
    """How global batches are cut into micro-batches, and those among the ranks."""

    micro_batches: int
    borrows: bool  # A rank with no sample gets one all the same.
    logical_ranks: int | None = None  # If given, a rank has whole parts in place of micro-batches.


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
        self._rank, self._size, self.device = group_of(comm).rank, comm.size, comm.device
        self._batch_size, self._prefetch = batch_size, prefetch
        self._is_stream = isinstance(fetcher.dataset, Decoded)
        # Only the user's own collate function, run in this process, can refill a pinned buffer.
        self._never_refilled = not has_own_collate or num_workers > 0
        self._requests = _Requests()
        self._worker_options = worker_options if num_workers else {}
        if num_workers:
            worker_options["worker_init_fn"] = WorkerSetup(worker_init_fn)
        options = {"num_workers": num_workers, "pin_memory": pin_memory, **self._worker_options}
        self._build = partial(_data_loader, fetcher, self._requests, **options)
        self._batches, self.readings = self._build(), 0

    def let_workers_go(self) -> None:
        """The next reading starts new ones, even if they are persistent."""
        self._batches = self._build()

    @property
    def has_one_set_of_workers(self) -> bool:
        """If so, each new reading ends the one before it."""
        return self._batches.persistent_workers

    def read(self, place: Place, limit: int | None, sharing: Sharing) -> Iterator[list[Any]]:
        """The micro-batches of each batch after `place`, up to `limit` batches."""
        self.readings += 1
        self._requests.coming = self._requests_for(_ahead_of(place, limit), sharing, self.readings)
        # The DataLoader's thread pins memory on the GPU that is current here.
        selected = nullcontext() if self.device == "cpu" else torch.cuda.device(self.device)
        with stop_signals_held(), selected:
            fetched = iter(self._batches)
        self._requests.coming = iter(())
        return on_device(
            (islice(fetched, len(self._runs(batch, sharing))) for batch in _ahead_of(place, limit)),
            self.device,
            never_refilled=self._never_refilled,
            read_ahead=self._prefetch,
        )

    def read_once(self, fetcher: Fetcher, requests: list[Request]) -> list[Any]:
        """Outside any pass. If the loader has workers, one is started for this alone."""
        if not self._batches.num_workers:
            return [fetcher[each] for each in requests]
        options = {**self._worker_options, "persistent_workers": False}
        with stop_signals_held():
            fetched = iter(_data_loader(fetcher, requests, num_workers=1, **options))
        return list(fetched)

    def own_samples(self, batch: Batch, sharing: Sharing) -> list[int]:
        """How many of each micro-batch's samples are this rank's."""
        return [len(mine) for mine, _ in self._runs(batch, sharing)]

    def parts_of(self, batch: Batch, logical_ranks: int) -> tuple[list[range], range]:
        """The samples of each part, and the numbers of the parts that are this rank's."""
        samples = len(batch.keys)
        count = logical_parts(samples, self._batch_size, logical_ranks)
        parts = [share_of(range(samples), index, count) for index in range(count)]
        return parts, share_of(range(count), self._rank, self._size)

    def _requests_for(
        self, batches: Iterator[Batch], sharing: Sharing, reading: int
    ) -> Iterator[Request]:
        for index, batch in enumerate(batches):
            for mine, whole in self._runs(batch, sharing):
                wanted = mine or whole[:1]  # To borrow, or to learn what a batch looks like.
                run = slice(wanted.start, wanted.stop)
                keys = batch.keys[run]
                if self._is_stream and self._batches.num_workers:
                    # torch would send each tensor through shared memory and a file of its own.
                    keys = pickle.dumps(copies_of(keys))
                elif self._is_stream and index < 2:  # If this is only a look, they are read again.
                    keys = copies_of(keys)
                is_empty = not (mine or sharing.borrows)
                yield Request(reading, batch.round, keys, batch.seeds[run], is_empty)

    def _runs(self, batch: Batch, sharing: Sharing) -> list[tuple[range, range]]:
        """For each batch that this rank reads: its own samples, and those that it could borrow."""
        samples = range(len(batch.keys))
        if sharing.logical_ranks:
            parts, mine = self.parts_of(batch, sharing.logical_ranks)
            # Without a request, the workers would search the later batches for one.
            return [(parts[index], samples) for index in mine] or [(range(0), samples)]
        largest = -(-(self._batch_size or len(samples)) // sharing.micro_batches)
        count = -(-len(samples) // largest)
        parts = [share_of(samples, index, count) for index in range(count)]
        return [(share_of(part, self._rank, self._size), part) for part in parts]


class _Requests:
    """The DataLoader's sampler. It may be iterated more than once before its first is taken."""

    coming: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.coming


def _data_loader(fetcher: Fetcher, requests: Iterable[Request], **options: Any) -> DataLoader[Any]:
    return DataLoader(
        fetcher,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        generator=torch.Generator(),  # Or DataLoader would draw from the user's.
        **options,
    )


def _ahead_of(place: Place, limit: int | None) -> Iterator[Batch]:
    """An error of the order only ends this. Its place raises it when the loop gets there."""
    return _until_error(islice(batches_after(place), limit))


def _until_error(batches: Iterator[Batch]) -> Iterator[Batch]:
    with suppress(Exception):
        yield from batches


def _unchanged(batch: Any) -> Any:
    return batch
