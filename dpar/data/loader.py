"""create_loader: the same global batches at any number of ranks."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
from torch.utils.data import DataLoader

from dpar.comm.claims import Claim
from dpar.comm.label import StepLabel
from dpar.communicator import Communicator, group_of
from dpar.data.datasets import (
    Decoded,
    is_stream,
    reads_batches,
    reads_samples,
    runs_no_code_of_the_users,
)
from dpar.data.fetch import Fetcher
from dpar.data.fingerprint import Fingerprint, fingerprint_of
from dpar.data.looks import AllLooks, Repeats
from dpar.data.order import ALLOW, Cutting, IndexOrder, Order
from dpar.data.passes import Pass
from dpar.data.position import Tracker
from dpar.data.reader import Reader, Sharing
from dpar.data.samplers import SamplerOrder
from dpar.data.streams import StreamOrder
from dpar.errors import InputError
from dpar.nn.borrowing import Borrowing

_SAME_EACH_TIME = (
    "Seed any random split, and sort files and classes that come from a set() or a folder's "
    "listing, whose order differs between processes."
)
_OTHER_DATA = (
    "The ranks' data sets give other samples or classes, but each rank must build the same whole "
    f"one. {_SAME_EACH_TIME} If they are meant to differ, {ALLOW}."
)


def create_loader(
    dataset: Any,
    comm: Communicator,
    batch_size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int = 0,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Any] | None = None,
    batches_per_epoch: int | None = None,
    drop_last: bool = False,
    on_empty: Literal["empty", "borrow"] = "empty",
    decode: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    multiprocessing_context: Any = None,
    persistent_workers: bool = False,
    worker_init_fn: Callable[[int], None] | None = None,
    prefetch_factor: int | None = None,
    timeout: float = 0,
    pin_memory: bool | None = None,
    prefetch: bool | None = None,
    check_data: bool = True,
) -> "Loader":
    """Iterate over this rank's part of each global batch, on its device.

    Every rank gets the same number of batches, some perhaps empty. While a sample is read, the
    global generators of torch, NumPy and Python, and any that the data set holds, are seeded by
    `seed`, the epoch and the sample. They are put back afterwards.

    If `comm` has logical ranks, each batch comes as `Parts`.

    With a sampler or a stream, call this on every rank.

    Args:
        dataset: A map-style data set or a stream of samples, whole and the same on every rank.
        comm: The ranks.
        batch_size: The samples in a batch, over all the ranks together.
        shuffle: Give each epoch a new order, made from `seed`.
        sampler, batch_sampler: As for one process. They describe the global batch.
        batches_per_epoch: End each epoch after this many. The next goes on from there, and the
            data starts again whenever it runs out.
        on_empty: With "borrow", a rank that has no sample gets another rank's, which counts for
            nothing in `global_mean`, `global_cat` and batch norm.
        decode: Applied to each of a stream's samples, only by the rank that needs it.
        drop_last, collate_fn, num_workers, multiprocessing_context, persistent_workers,
            worker_init_fn, prefetch_factor, timeout: As in torch's DataLoader.
        pin_memory: By default, it is on for a GPU.
        prefetch: On a GPU, read each batch one step early. By default that is done unless it would
            run your own code earlier: a data set class or `collate_fn`, without workers.
        check_data: Refuse a data set that differs between the ranks or from a loaded state's, and
            a resume that would repeat or miss samples. A few samples are read now to tell.
    """
    if on_empty not in ("empty", "borrow"):
        raise ValueError(f'on_empty must be "empty" or "borrow", not {on_empty!r}')
    if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
    if batch_sampler is not None and (batch_size is not None or drop_last or sampler is not None):
        raise ValueError(
            "a batch_sampler makes whole batches, so leave out batch_size, sampler and drop_last"
        )
    cutting = Cutting(
        None if batch_sampler is not None else _positive("batch_size", batch_size),
        int(seed),
        bool(drop_last),
        None if batches_per_epoch is None else _positive("batches_per_epoch", batches_per_epoch),
    )
    either_sampler = batch_sampler if sampler is None else sampler
    if decode is not None and not is_stream(dataset):
        raise ValueError("decode is for streams. A map-style data set decodes in __getitem__.")
    order = _order_of(dataset, either_sampler, bool(shuffle), cutting, comm)
    order.must_resume_exactly = check_data
    if prefetch is None:
        is_stored = collate_fn is None and runs_no_code_of_the_users(dataset)
        prefetch = num_workers > 0 or (is_stored and not order.is_drawn)
    reader = Reader(
        Fetcher(Decoded(decode) if is_stream(dataset) else dataset, collate_fn, cutting.seed),
        comm,
        cutting.batch_size,
        has_own_collate=collate_fn is not None,
        prefetch=prefetch,
        num_workers=num_workers,
        pin_memory=comm.device != "cpu" if pin_memory is None else pin_memory,
        worker_init_fn=worker_init_fn,
        multiprocessing_context=multiprocessing_context,
        persistent_workers=persistent_workers,
        prefetch_factor=prefetch_factor,
        timeout=timeout,
    )
    repeats = Repeats(could_differ=shuffle or order.is_drawn)
    tracker = Tracker(order, group_of(comm).shared(AllLooks), repeats)
    # Now, since a resumed program passes here too, before it has changed the data for its epoch.
    is_checked = check_data and not is_stream(dataset)
    fingerprint = fingerprint_of(dataset, reader.read_once) if is_checked else None
    loader = Loader(
        dataset, comm, order, tracker, reader, fingerprint, borrows=on_empty == "borrow"
    )
    loader.sampler, loader.batch_sampler = sampler, batch_sampler
    return loader


def _order_of(
    dataset: Any, sampler: Any, shuffle: bool, cutting: Cutting, comm: Communicator
) -> Order:
    if isinstance(dataset, DataLoader):
        raise TypeError("create_loader takes the place of a DataLoader. Pass its data set instead.")
    if is_stream(dataset):
        if shuffle or sampler is not None:
            raise ValueError(
                "a stream has no indices, so it takes no shuffle, sampler or batch_sampler. "
                "Shuffle inside the stream."
            )
        return StreamOrder(dataset, cutting, comm)
    has_samples = reads_samples(dataset) or reads_batches(dataset)
    if not has_samples or (sampler is None and not isinstance(dataset, Sized)):
        raise TypeError(
            "create_loader needs a data set with __len__ and __getitem__, or a stream with "
            f"__iter__, and a {type(dataset).__name__} is neither"
        )
    if sampler is None:
        return IndexOrder(dataset, cutting, shuffle)
    if shuffle:
        raise ValueError("the sampler decides the order, so leave out shuffle")
    return SamplerOrder(sampler, dataset, cutting, comm)


def _positive(name: str, value: Any) -> int:
    if not (isinstance(value, int | np.integer) and value > 0):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


class Loader:
    """Each pass over it is an epoch of this rank's batches. Make one with `create_loader`.

    Attributes:
        dataset, batch_size, sampler, batch_sampler: As given.
    """

    sampler: Any = None
    batch_sampler: Any = None

    def __init__(
        self,
        dataset: Any,
        comm: Communicator,
        order: Order,
        tracker: Tracker,
        reader: Reader,
        fingerprint: Fingerprint | None,
        *,
        borrows: bool,
    ) -> None:
        self.dataset, self.batch_size = dataset, order.cutting.batch_size
        self._group, self._order, self._reader = group_of(comm), order, reader
        self._tracker, self._fingerprint, self._borrows = tracker, fingerprint, borrows

    @property
    def epoch(self) -> int:
        """The epoch that is running, or that the next pass will run, from 0. It can be set."""
        return self._tracker.epoch()

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._tracker.go_to_epoch(epoch)

    @property
    def is_borrowed(self) -> bool:
        """Whether its latest batch is a borrowed sample, which your own sums must leave out."""
        return self._group.shared(Borrowing).is_borrowed_from(self._tracker)

    def __len__(self) -> int:
        return self._order.cutting.batches_per_epoch or self._order.length(self.epoch)

    def __bool__(self) -> bool:
        try:
            return len(self) > 0
        except TypeError:  # A stream's length is not known.
            return True

    def __iter__(self) -> Iterator[Any]:
        count = self._group.logical_ranks
        return self._pass(Sharing(1, self._borrows or bool(count), count), gives_steps=False)

    def steps(self, micro_batches: int = 1) -> Iterator[list[tuple[Any, int]]]:
        """An epoch for gradient accumulation: each global batch as a list of (batch, samples).

        A global batch is cut into as few equal parts as keep each within `batch_size /
        micro_batches`, rounded up, and each part is shared among the ranks. `samples` counts this
        rank's. Where that is 0, `batch` holds a borrowed sample, since many models fail on none.
        """
        sharing = Sharing(_positive("micro_batches", micro_batches), borrows=True)
        return self._pass(sharing, gives_steps=True)

    def refresh(self) -> None:
        """Call it after a change to the data set, and the very next batch shows that change.

        Workers hold copies of the data set, and batches are read early. This starts both anew.
        """
        self._tracker.drop_what_was_read_early()
        self._reader.let_workers_go()

    def _pass(self, sharing: Sharing, *, gives_steps: bool) -> Pass:
        if self._fingerprint is not None:
            subject = self._tracker.subject, "data"
            self._group.claim(subject, Claim(self._fingerprint, _OTHER_DATA))
        return Pass(
            self._tracker, self._reader, self._group, self._order, sharing, gives_steps=gives_steps
        )

    def state_dict(self) -> dict[str, Any]:
        """The position, and the settings that decide the order."""
        state = self._tracker.state_dict(is_training=self._group.shared(StepLabel).has_optimizer)
        if self._group.logical_ranks is not None:
            state["logical_ranks"] = self._group.logical_ranks
        # A data set that has grown is no longer the one that was read.
        if self._fingerprint is not None and self._fingerprint.length == len(self.dataset):
            state["fingerprint"] = asdict(self._fingerprint)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass begins with the first batch that was not used, at any number of ranks."""
        saved, count = state.get("logical_ranks"), self._group.logical_ranks
        if saved and count and saved != count:
            raise InputError(
                f"the loader was saved with logical_ranks={saved} but now has {count}, which "
                "would give other results. Change it back, or start a new run."
            )
        mine, theirs = self._fingerprint, state.get("fingerprint")
        if mine and theirs and (difference := Fingerprint(**theirs).difference_from(mine)):
            raise InputError(
                "the data set is not the one that the loader was saved with: it differs in "
                f"{difference}. {_SAME_EACH_TIME} To go on with this data anyway, {ALLOW}."
            )
        self._tracker.load_state_dict(state)
