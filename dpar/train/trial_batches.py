"""A few small batches of the training data, each whole and in two parts, for exactness.py."""

import copy
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, RandomSampler, default_collate

import dpar
from dpar.train import components
from dpar.train.job import Job
from dpar.train.streams import StreamLoader
from dpar.util.batches import checksum, is_map_style, map_batch, tensors_in
from dpar.util.seeding import random_state_kept, seed_all

_BATCHES, _FEWEST_SAMPLES, _MOST_SAMPLES = 4, 4, 16


class Split(NamedTuple):
    """`whole` holds the samples of `parts`, in order."""

    whole: Any
    parts: tuple[Any, Any]
    samples: tuple[int, int]


def splits_of(job: Job) -> tuple[list[Split], str]:
    """The same on every rank, and this rank's error if it had one. Collective.

    Training's data is left as it was.
    """
    comm, config = job.comm, job.config
    # Without gradients, a rank has room for twice its usual samples.
    usual = config.batch_size // (comm.size * config.micro_batches)
    most = min(max(2 * usual, _FEWEST_SAMPLES), _MOST_SAMPLES)
    is_stream = not is_map_style(job.train_data)
    senders = range(min(comm.size, _BATCHES) if is_stream else 1)
    mine: list[bytes] = []
    failure = ""
    try:
        if comm.rank in senders:
            with random_state_kept():
                mine = (_from_stream if is_stream else _from_data_set)(job, most)
    except Exception as error:  # Training reports what cannot be read.
        failure = f"{type(error).__name__}: {error}"
    found = [each for rank in senders for each in comm.broadcast_object(mine, rank)]
    return list(filter(None, map(pickle.loads, found))), failure


def _from_data_set(job: Job, most: int) -> list[bytes]:
    """Samples that would share a batch: a sampler may put those of one length together."""
    config, data = job.config, job.train_data
    seed_all("cpu", config.seed, "trial")
    samplers = copy.deepcopy(job.data.samplers, {id(data): data})
    usual: Iterable[int] = RandomSampler(data) if config.loader.shuffle else range(len(data))
    batches = samplers.get("batch_sampler")
    if batches is None:
        batches = BatchSampler(samplers.get("sampler", usual), config.batch_size, drop_last=False)
    chosen = [list(batch)[:most] for batch in islice(batches, _BATCHES)]
    collate = components.attribute_of(data, "collate_fn") or default_collate
    loader = dpar.create_loader(
        data,
        job.comm,
        batch_sampler=[batch * job.comm.size for batch in chosen],  # Rank 0's share is `batch`.
        collate_fn=partial(_collated, collate),
        num_workers=min(config.loader.workers, 1),
        check_data=False,
    )
    return [batch for [(batch, _)] in loader.steps()]


def _from_stream(job: Job, most: int) -> list[bytes]:
    """A look at this rank's first batch, which is collated already."""
    loader = job.train_loader
    if isinstance(loader, StreamLoader):
        batch = loader.first_item()
    else:
        batch, _ = next(loader.steps(job.config.micro_batches))[0]
    samples = next(len(each) for each in tensors_in(batch) if each.ndim)
    few = _rows(map_batch(Tensor.cpu, batch), samples, slice(most))
    return [pickle.dumps(_sliced(few, min(samples, most)))]


def _collated(collate: Callable[[list[Any]], Any], samples: list[Any]) -> bytes:
    """Each part is collated alone, as on a rank, unless that is random, as mixup and masks are."""
    if len(samples) < 2:
        return pickle.dumps(None)
    cut = _cut(len(samples))
    runs = [samples, samples[:cut], samples[cut:]]
    whole, first, second, *again = (collate(copy.deepcopy(each)) for each in runs * 3)
    if checksum([whole, first, second] * 2) == checksum(again):
        return pickle.dumps(Split(whole, (first, second), (cut, len(samples) - cut)))
    return pickle.dumps(_sliced(whole, len(samples)))


def _sliced(whole: Any, samples: int) -> Split | None:
    if samples < 2:
        return None
    cut = _cut(samples)
    parts = _rows(whole, samples, slice(cut)), _rows(whole, samples, slice(cut, None))
    return Split(whole, parts, (cut, samples - cut))


def _cut(samples: int) -> int:
    """Uneven, but with no lone sample if that can be helped: `squeeze()` trips over one."""
    return max(samples // 3, min(samples // 2, 2))


def _rows(batch: Any, samples: int, wanted: slice) -> Any:
    def of(value: Any) -> Tensor | None:
        if value is None:
            return None
        if not isinstance(value, Tensor) or value.shape[:1] != (samples,):
            raise ValueError("a collated batch can be cut only if it is all tensors of rows")
        return value[wanted].clone()

    return map_batch(of, batch, of)
