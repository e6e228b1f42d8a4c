"""create_loader: the same global batches at any number of ranks."""

import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from dpar.comm.communicator import Communicator
from dpar.data.fetch import Fetcher, Share
from dpar.data.transfer import on_device
from dpar.data.workers import WorkerSetup, stop_signals_held
from dpar.errors import InputError


def create_loader(
    dataset: Any,
    comm: Communicator,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    multiprocessing_context: Any = None,
) -> "Loader":
    """Iterate over this rank's part of each global batch of `batch_size` samples, on its device.

    Each pass is a new epoch with a new shuffle. Every rank gets the same number of batches, some
    perhaps empty. While a sample is read, the global generators of torch, NumPy and Python are
    seeded by `seed`, the epoch and the sample's index, and they are put back afterwards.
    """
    return Loader(
        dataset,
        comm,
        Order(dataset, batch_size, shuffle, seed, drop_last),
        collate_fn=collate_fn,
        num_workers=num_workers,
        multiprocessing_context=multiprocessing_context,
    )


class Order:
    """Which samples make up each global batch. Nothing here depends on the number of ranks."""

    def __init__(
        self, dataset: Any, batch_size: int, shuffle: bool, seed: int, drop_last: bool
    ) -> None:
        if not is_map_style(dataset):
            raise TypeError(
                f"create_loader needs a data set with __len__ and __getitem__, which a "
                f"{type(dataset).__name__} is not; a stream has no order for the ranks to share"
            )
        if not (isinstance(batch_size, int | np.integer) and batch_size > 0):
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
        if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
            raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        self.samples, self.batch_size, self.seed = len(dataset), int(batch_size), int(seed)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)

    def __len__(self) -> int:
        return (
            self.samples // self.batch_size
            if self.drop_last
            else -(-self.samples // self.batch_size)
        )

    def batches(self, epoch: int, first: int) -> Iterator[np.ndarray]:
        indices = np.arange(self.samples)
        if self.shuffle:
            # RandomState's stream is frozen, so a checkpoint resumes alike under any later NumPy.
            np.random.RandomState([*divmod(self.seed, 2**32), epoch]).shuffle(indices)
        for batch in range(first, len(self)):
            yield indices[batch * self.batch_size : (batch + 1) * self.batch_size]


def is_map_style(dataset: Any) -> bool:
    return (
        isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, IterableDataset)
    )


class _Shares:
    """The sampler: this rank's consecutive run of each part of each global batch."""

    def __init__(self, order: Order, rank: int, size: int, parts: int) -> None:
        self._order, self._rank, self._size, self._parts = order, rank, size, parts
        self.epoch = self.first_batch = 0

    def __iter__(self) -> Iterator[Share]:
        epoch = self.epoch
        for batch in self._order.batches(epoch, self.first_batch):
            for part in self.parts_of(batch):
                mine = self.run_of(part)
                yield Share(epoch, mine if len(mine) else part[:1], not len(mine))

    def parts_of(self, batch: np.ndarray) -> list[np.ndarray]:
        """A short batch gets as few parts as keep each within the usual size."""
        usual = -(-self._order.batch_size // self._parts)
        return [batch] if len(batch) <= usual else np.array_split(batch, -(-len(batch) // usual))

    def run_of(self, part: np.ndarray) -> np.ndarray:
        least, extra = divmod(len(part), self._size)
        start = self._rank * least + min(self._rank, extra)
        return part[start : start + least + (self._rank < extra)]


class Loader:
    """`epoch` is the epoch that is running, or that the next pass will run. It counts from 0."""

    def __init__(
        self,
        dataset: Any,
        comm: Communicator,
        order: Order,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        multiprocessing_context: Any = None,
        micro_batches: int = 1,
        stand_ins: bool = False,
        persistent_workers: bool = False,
    ) -> None:
        self.dataset, self.batch_size, self.epoch = dataset, order.batch_size, 0
        self._comm, self._order = comm, order
        self._batches_done = 0
        self._begun = False
        self._shares = _Shares(order, comm.rank, comm.size, micro_batches)
        self._loader: DataLoader[Any] = DataLoader(
            Fetcher(dataset, collate_fn, order.seed, stand_ins),
            batch_size=None,
            sampler=self._shares,
            collate_fn=_unchanged,
            num_workers=num_workers,
            multiprocessing_context=multiprocessing_context if num_workers else None,
            persistent_workers=persistent_workers and num_workers > 0,
            worker_init_fn=WorkerSetup() if num_workers else None,
            pin_memory=comm.device != "cpu",
            generator=torch.Generator(),  # Or DataLoader would draw from the user's.
        )

    def __len__(self) -> int:
        self._order.samples = len(self.dataset)  # It may have grown.
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        return (batch for ((batch, _),) in self._steps())

    def _steps(self) -> Iterator[list[tuple[Any, int]]]:
        """Each global batch as its parts, each with the number of samples that this rank owns."""
        if self._begun:  # The last pass was left early.
            self.epoch, self._batches_done = self.epoch + 1, 0
        self._begun = True
        order, shares, epoch = self._order, self._shares, self.epoch
        order.samples = len(self.dataset)
        shares.epoch, shares.first_batch = epoch, self._batches_done
        with stop_signals_held():
            fetched = on_device(map(_raise_errors, iter(self._loader)), self._comm.device)
        settings = f"{order.samples} samples{_selection(self.dataset)} by {order.batch_size}"
        channel, label = self._comm._channel, ""
        if order.shuffle:
            settings += f", seed {order.seed}, epoch {epoch}"
        for number, batch in enumerate(
            order.batches(epoch, self._batches_done), self._batches_done
        ):
            parts = [(next(fetched), len(shares.run_of(part))) for part in shares.parts_of(batch)]
            self._batches_done = number + 1
            if torch.is_grad_enabled():
                channel.batch = label = f" (batch {number + 1} of {settings})"
            yield parts
        if channel.batch == label:
            channel.batch = ""
        self.epoch, self._batches_done, self._begun = epoch + 1, 0, False

    def _smallest_part(self) -> int:
        order = self._order
        last = 0 if order.drop_last else order.samples % order.batch_size
        sizes = filter(None, (min(order.samples, order.batch_size), last))
        return min(len(self._shares.parts_of(np.arange(size))[-1]) for size in sizes)

    def _first_sample(self) -> Any:
        batch = _raise_errors(self._loader.dataset[Share(0, np.arange(1), borrowed=False)])
        return next(on_device(iter([batch]), self._comm.device))

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "batches_done": self._batches_done, **vars(self._order)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass takes up the saved epoch after its last batch, at any number of ranks."""
        for key, value in vars(self._order).items():
            if state[key] != value:
                raise InputError(
                    f"the loader was saved with {key}={state[key]} but now has {key}={value}, so "
                    "it cannot go on with the same samples. Change it back, or start a new run."
                )
        self.epoch, self._batches_done, self._begun = state["epoch"], state["batches_done"], False


def _selection(dataset: Any) -> str:
    """Shows up ranks that called random_split with different seeds."""
    digest = 0
    while isinstance(dataset, Subset):
        digest = zlib.crc32(np.array(dataset.indices, np.int64).tobytes(), digest)
        dataset = dataset.dataset
    return f" of subset {digest:08x}" if digest else ""


def _raise_errors(batch: Any) -> Any:
    if isinstance(batch, InputError):
        raise batch
    return batch


def _unchanged(batch: Any) -> Any:
    return batch
