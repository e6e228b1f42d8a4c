"""Turns a rank's part of a global batch into tensors, here or in a worker process."""

import copy
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate, get_worker_info

from dpar.data.datasets import (
    Decoded,
    is_plain,
    only_looks_up,
    parts_with,
    reads_batches,
    reads_samples,
    take_at_once,
)
from dpar.data.empty_batch import empty_batch
from dpar.data.generators import OwnGenerators
from dpar.errors import InputError
from dpar.util.batches import map_batch
from dpar.util.seeding import DataSeeder, random_state_kept
from dpar.util.torch_private import portable_error


class Request(NamedTuple):
    """The samples of one batch. `Batch` explains the fields."""

    reading: int  # Counts the loader's passes.
    round: int
    keys: Any  # Pickled, if they are samples on their way to a worker.
    seeds: np.ndarray
    # The batch is to hold no sample, and `keys` only shows what one looks like.
    is_empty: bool


class Failure:
    """Stands in for a batch that could not be read, so that the batches after it still come."""

    def __init__(self, error: Exception) -> None:
        # A worker's error gains its traceback as text, which an InputError does not need.
        is_sent = get_worker_info() is not None and not isinstance(error, InputError)
        self._error: Any = portable_error() if is_sent else error

    def throw(self) -> NoReturn:
        try:
            if not isinstance(self._error, Exception):
                self._error.reraise()
            raise self._error
        except StopIteration as error:  # The loop would take it for the end of the epoch.
            raise RuntimeError("the data set raised StopIteration for a sample") from error
        finally:
            self._error = None  # Its traceback leads back here, and would keep the pass open.


class Fetcher(Dataset[Any]):
    """Reads and collates whole batches of `dataset`, seeding each sample from `seed`."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self.dataset, self._collate, self._seed = dataset, collate, seed
        # Whether samples draw from NumPy's or Python's generator. The first batch shows it.
        self._needs_every_seed: bool | None = None
        self._reads_at_once, self._reads_one_by_one = reads_batches(dataset), reads_samples(dataset)
        # Found in the process that reads, and so after `worker_init_fn`.
        self._generators: dict[int, OwnGenerators] = {}  # By the id of a part of the data set.
        self._searched_in: tuple[int, int] | None = None  # The reading and the round.

    def __getitem__(self, request: Request) -> Any:
        try:
            if isinstance(request.keys, bytes):
                request = request._replace(keys=pickle.loads(request.keys))
            return self._fetch(request)
        except Exception as error:
            return Failure(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_generators": {}, "_searched_in": None}

    def _fetch(self, request: Request) -> Any:
        dataset, keys = self.dataset, request.keys
        if self._collate is None and isinstance(keys, np.ndarray):
            batch = take_at_once(dataset, keys[: 0 if request.is_empty else None])
            if batch is not None:
                return batch
        if self._collate is None and not request.is_empty and only_looks_up(dataset):
            samples = [dataset[key] for key in _as_list(keys)]
            # Then nothing can draw, and saving the generators would cost more than the batch.
            if is_plain(samples[0]):
                return default_collate(samples)
        if self._searched_in != (request.reading, request.round):  # A transform may be new.
            self._searched_in, self._generators = (request.reading, request.round), {}
        known = len(self._generators)
        seeder = _Seeder(self._seed, request, self._generators_for(keys))
        if len(self._generators) == known:
            return self._fetch_seeded(request, seeder)
        batch = self._fetch_seeded(self._with_copies(request), seeder)
        # A generator that was made on first use was not seeded.
        return self._fetch_seeded(request, seeder) if seeder.search_again() else batch

    def _generators_for(self, keys: Any) -> list[OwnGenerators]:
        """For each sample, only those of the part that holds it, since there may be hundreds."""
        parts = parts_with(self.dataset, _as_list(keys))
        known, distinct = self._generators, dict(zip(map(id, parts), parts, strict=True))
        for key in distinct.keys() - known.keys():
            known[key] = OwnGenerators((distinct[key], self._collate))
        return list(map(known.__getitem__, map(id, parts)))

    def _fetch_seeded(self, request: Request, seeder: "_Seeder") -> Any:
        collate = self._collate or default_collate
        with random_state_kept(), ExitStack() as stack:
            for generators in filter(None, seeder.generators):
                stack.enter_context(generators.kept())
            if not request.is_empty:
                return collate(self._read(request, seeder))
            # Read afresh each time, since a collate function may change its samples.
            one, again = (self._read(self._with_copies(request), seeder) for _ in range(2))
            if isinstance(again, list):
                return empty_batch(collate(one), collate(again + self._read(request, seeder)))
            two = self.dataset.__getitems__(_as_list(request.keys) * 2)
            return empty_batch(collate(one), collate(two))

    def _with_copies(self, request: Request) -> Request:
        is_stream = isinstance(self.dataset, Decoded)
        return request._replace(keys=copies_of(request.keys)) if is_stream else request

    def _read(self, request: Request, seeder: "_Seeder") -> Any:
        dataset, keys, seeds = self.dataset, _as_list(request.keys), request.seeds.tolist()
        if self._reads_at_once and (samples := self._read_at_once(keys, seeds, seeder)) is not None:
            return samples
        *others, (last, last_seed) = zip(keys, seeds, strict=True)
        if only_looks_up(dataset):
            samples = [dataset[key] for key, _ in others]
        elif others and self._needs_every_seed is False and not isinstance(dataset, Decoded):
            # It may read the batch twice, but decoding can use a stream's sample up.
            samples = self._read_with_torch_seeded(others, seeder)
        else:
            samples = self._read_with_all_seeded(others, seeder)
        seeder.seed(last_seed)  # The collate function draws on from the last sample's seeds.
        return [*samples, self._sample(last)]

    def _sample(self, key: Any) -> Any:
        if self._reads_one_by_one:
            return self.dataset[key]
        return self.dataset.__getitems__([key])[0]

    def _read_at_once(self, keys: list[Any], seeds: list[int], seeder: "_Seeder") -> Any:
        """None if the samples must be read one by one instead, from now on."""
        seeder.seed(seeds[-1])
        before = seeder.own_states()
        samples = self.dataset.__getitems__(keys)
        has_drawn = before != seeder.own_states() or seeder.has_drawn_since(seeds[-1])
        seeder.seed(seeds[-1])
        if isinstance(samples, list) and len(samples) == len(keys):
            self._reads_at_once = not has_drawn
        elif self._collate is None and self._reads_one_by_one:
            self._reads_at_once = False  # They are collated already, and would be again.
        return samples if self._reads_at_once else None

    def _read_with_all_seeded(self, wanted: list[tuple[Any, int]], seeder: "_Seeder") -> list[Any]:
        samples = []
        for key, number in wanted:
            seeder.seed(number)
            samples.append(self._sample(key))
            if not self._needs_every_seed:
                self._needs_every_seed = seeder.has_drawn_since(number)
        return samples

    def _read_with_torch_seeded(
        self, wanted: list[tuple[Any, int]], seeder: "_Seeder"
    ) -> list[Any]:
        """Seeding NumPy and Python is most of the loader's cost, and few data sets use them."""
        samples, first = [], wanted[0][1]
        seeder.seed(first)
        for key, number in wanted:
            seeder.seed_torch(number)
            samples.append(self._sample(key))
        self._needs_every_seed = seeder.has_drawn_since(first)
        return self._read_with_all_seeded(wanted, seeder) if self._needs_every_seed else samples


class _Seeder(DataSeeder):
    """Whenever it seeds torch's generator, it also seeds those that the sample may draw from."""

    def __init__(self, seed: int, request: Request, generators: list[OwnGenerators]) -> None:
        super().__init__(seed, request.round)
        self.generators = list(dict.fromkeys(generators))
        self._by_number = dict(zip(request.seeds.tolist(), generators, strict=True))
        self._has_any = any(self.generators)

    def search_again(self) -> bool:
        """Return whether the generators have changed."""
        changes = [each.search() for each in self.generators]
        self._has_any = any(self.generators)
        return any(changes)

    def seed_torch(self, number: int) -> tuple[int, ...]:
        seeds = DataSeeder.seed_torch(self, number)
        if self._has_any:
            self._by_number[number].seed(*seeds)
        return seeds

    def own_states(self) -> tuple[bytes, list[dict[str, Any]]]:
        """Of the generators that `has_drawn_since` does not watch."""
        return torch.get_rng_state().numpy().tobytes(), [each.states() for each in self.generators]


def copies_of(samples: Any) -> Any:
    """Of a stream's samples, which decoding may change. A view's copy leaves its base behind."""
    return map_batch(torch.clone, samples, _copy_of_other)


def _copy_of_other(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if not getattr(value, "__dict__", None):
        return value
    try:
        twin = copy.copy(value)
    except TypeError:  # It holds an open file, say.
        return value
    if twin is not value:
        arrays = {k: v for k, v in vars(twin).items() if isinstance(v, torch.Tensor | np.ndarray)}
        vars(twin).update(copies_of(arrays))
    return twin


def _as_list(keys: Any) -> list[Any]:
    return keys.tolist() if isinstance(keys, np.ndarray) else keys
