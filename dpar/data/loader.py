"""create_loader: the same global batches at any number of ranks."""

import zlib
from collections.abc import Callable, Iterator
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from dpar.communicator import Communicator, group_of
from dpar.data.fetch import Fetcher, Request, runs_no_code_of_the_users
from dpar.data.workers import WorkerSetup, stop_signals_held
from dpar.errors import InputError
from dpar.nn.gradients.label import StepLabel
from dpar.util.batches import comes_from_workers, is_map_style, on_device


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
    persistent_workers: bool = False,
    prefetch: bool | None = None,
) -> "Loader":
    """Iterate over this rank's part of each global batch, on its device.

    Every rank gets the same number of batches, some perhaps empty. While a sample is read, the
    global generators of torch, NumPy and Python are seeded by `seed`, the epoch and the sample's
    index, and they are put back afterwards.

    Args:
        dataset: A map-style data set, the same on every rank.
        comm: The ranks.
        batch_size: The samples in a batch, over all the ranks together.
        shuffle: Give each epoch a new order, made from `seed`.
        drop_last, collate_fn, num_workers, multiprocessing_context, persistent_workers: As in
            torch's DataLoader.
        prefetch: On a GPU, read each batch one step early. By default that is done unless it would
            run your own code earlier: a data set class or `collate_fn`, without workers.
    """
    order = Order(dataset, batch_size, shuffle, seed, drop_last)
    sampler = _RankSampler(order, group_of(comm).rank, comm.size)
    batches: DataLoader[Any] = DataLoader(
        Fetcher(dataset, collate_fn, order.seed),
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=num_workers,
        multiprocessing_context=multiprocessing_context if num_workers else None,
        persistent_workers=persistent_workers and num_workers > 0,
        worker_init_fn=WorkerSetup() if num_workers else None,
        pin_memory=comm.device != "cpu",
        generator=torch.Generator(),  # Or DataLoader would draw from the user's.
    )
    # Only the user's own collate function, run in this process, can refill a pinned buffer.
    never_refilled = collate_fn is None or comes_from_workers(batches)
    if prefetch is None:
        prefetch = num_workers > 0 or (collate_fn is None and runs_no_code_of_the_users(dataset))
    return Loader(dataset, comm, sampler, batches, never_refilled, prefetch)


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


class _RankSampler:
    """Asks for this rank's consecutive run of each micro-batch of each global batch."""

    def __init__(self, order: Order, rank: int, size: int) -> None:
        self.order, self._rank, self._size = order, rank, size
        self.begin_pass(0, 0, 1, borrow=False)

    def begin_pass(self, epoch: int, first_batch: int, micro_batches: int, *, borrow: bool) -> None:
        self._epoch, self._first_batch, self._borrow = epoch, first_batch, borrow
        self._largest = -(-self.order.batch_size // micro_batches)

    def __iter__(self) -> Iterator[Request]:
        epoch, borrow = self._epoch, self._borrow
        for batch in self.order.batches(epoch, self._first_batch):
            for part in self.micro_batches_of(batch):
                mine = self.run_of(part)
                yield Request(epoch, mine if len(mine) else part[:1], not (len(mine) or borrow))

    def micro_batches_of(self, batch: np.ndarray) -> list[np.ndarray]:
        parts = -(-len(batch) // self._largest)
        return [batch] if parts == 1 else np.array_split(batch, parts)

    def run_of(self, part: np.ndarray) -> np.ndarray:
        least, extra = divmod(len(part), self._size)
        start = self._rank * least + min(self._rank, extra)
        return part[start : start + least + (self._rank < extra)]


class Loader:
    """Each pass over it is an epoch of this rank's batches. Make one with `create_loader`.

    Attributes:
        dataset, batch_size: As given.
        epoch: The epoch that is running, or that the next pass will run, from 0.
    """

    def __init__(
        self,
        dataset: Any,
        comm: Communicator,
        sampler: _RankSampler,
        batches: "DataLoader[Any]",
        never_refilled: bool = False,
        prefetch: bool = False,
    ) -> None:
        self._prefetch = prefetch
        self.dataset, self.batch_size, self.epoch = dataset, sampler.order.batch_size, 0
        self._comm, self._order = comm, sampler.order
        self._sampler, self._batches, self._never_refilled = sampler, batches, never_refilled
        self._batches_done = 0
        self._begun = False

    def __len__(self) -> int:
        self._order.samples = len(self.dataset)  # It may have grown.
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        return (batch for ((batch, _),) in self._pass(1, borrow=False))

    def steps(self, micro_batches: int = 1) -> Iterator[list[tuple[Any, int]]]:
        """An epoch for gradient accumulation: each global batch as a list of (batch, samples).

        A global batch is cut into as few equal parts as keep each within `batch_size /
        micro_batches`, rounded up, and each part is shared among the ranks. `samples` counts this
        rank's. Where that is 0, `batch` holds a borrowed sample, since many models fail on none.
        """
        if not (isinstance(micro_batches, int | np.integer) and micro_batches > 0):
            raise ValueError(f"micro_batches must be a positive integer, not {micro_batches!r}")
        return self._pass(micro_batches, borrow=True)

    def _pass(self, micro_batches: int, *, borrow: bool) -> Iterator[list[tuple[Any, int]]]:
        if self._begun:  # The last pass was left early.
            self.epoch, self._batches_done = self.epoch + 1, 0
        self._begun = True
        order, sampler, epoch, first = self._order, self._sampler, self.epoch, self._batches_done
        order.samples = len(self.dataset)
        sampler.begin_pass(epoch, first, micro_batches, borrow=borrow)
        with stop_signals_held():
            fetched = map(_raise_errors, iter(self._batches))
        to_read, to_count = tee(map(sampler.micro_batches_of, order.batches(epoch, first)))
        steps = on_device(
            ((next(fetched) for _ in parts) for parts in to_read),
            self._comm.device,
            never_refilled=self._never_refilled,
            read_ahead=self._prefetch,
        )
        settings = f"{order.samples} samples{_selection(self.dataset)} by {order.batch_size}"
        if order.shuffle:
            settings += f", seed {order.seed}, epoch {epoch}"
        label, description = group_of(self._comm).shared(StepLabel), ""
        for number, parts in enumerate(to_count, first + 1):
            samples = [len(sampler.run_of(part)) for part in parts]
            step = list(zip(next(steps), samples, strict=True))
            self._batches_done = number
            if torch.is_grad_enabled():
                description = f"batch {number} of {settings}"
                label.note_batch(description)
            yield step
        label.forget_batch(description)
        self.epoch, self._batches_done, self._begun = epoch + 1, 0, False

    def state_dict(self) -> dict[str, Any]:
        """The position, and the settings that decide the order."""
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
