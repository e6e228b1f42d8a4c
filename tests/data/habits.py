"""Cases for what programs written for DataLoader do."""

import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, get_worker_info

import dpar
from tests.data.helpers import alone, global_batches, no_warnings, numbers
from tests.support.oracle import FEW, ONCE, Topic, sgd

topic = Topic()
ON_CPU = {**ONCE, "gpu": False}


def shuffled(comm, **options):
    return dpar.create_loader(numbers(12), comm, 4, shuffle=True, **options)


def epochs_of(comm, count):
    loader = shuffled(comm)
    return [global_batches(comm, loader) for _ in range(count)]


def backward():
    torch.ones((), requires_grad=True).backward()


@topic.case(**ONCE, each=["no workers", "workers", "persistent workers"])
def a_look_costs_nothing_with(comm, workers):
    options = {"num_workers": workers != "no workers", "persistent_workers": "pers" in workers}
    loader, batches = shuffled(comm, **options), []
    kept = iter(loader)
    next(kept)
    while loader.epoch < 2:
        if comm.rank == 0:
            next(iter(loader))
        for done, batch in enumerate(loader, 1):
            batches.append(batch)
            next(iter(loader))
            backward()
            assert loader.state_dict()["batches_done"] == done
    first, second = epochs_of(comm, 2)
    assert global_batches(comm, batches) == first + second


@topic.case(**ON_CPU)
def a_look_does_not_show_in_a_checkpoint(comm):
    loader = shuffled(comm)
    dpar.create_multi_node_optimizer(sgd(torch.nn.Linear(1, 1)), comm)
    before = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == before
    backward()
    assert loader.state_dict()["batches_done"] == 1


@topic.case(**ON_CPU)
def a_loop_that_trains_on_first_batches_gets_a_new_one_each_time(comm):
    loader, batches = shuffled(comm), []
    with no_warnings():
        for _ in range(6):
            batches.append(next(iter(loader)))
            backward()
    assert global_batches(comm, batches) == [epoch[0] for epoch in epochs_of(comm, 6)]
    with pytest.raises(dpar.JobError, match="same batch each time"):
        for _ in range(5):
            next(iter(loader))


@topic.case(**ON_CPU)
def a_loop_that_trains_on_the_same_first_batch_twice_is_refused(comm):
    loader = shuffled(comm)
    with pytest.raises(dpar.JobError, match="keep one iterator"):
        for _ in range(3):
            next(iter(loader)), next(iter(loader))
            backward()


@topic.case(**ON_CPU)
def a_look_stays_free_while_another_loader_trains(comm):
    looked_at = shuffled(comm)
    next(iter(looked_at))
    for _ in shuffled(comm):
        backward()
    with no_warnings():
        assert [global_batches(comm, looked_at)] == epochs_of(comm, 1)
    next(iter(looked_at))
    backward()
    with pytest.warns(UserWarning, match="so it counted as an epoch"):
        list(looked_at)


@topic.case(**ON_CPU)
def one_rank_may_run_a_loader_alone_unless_all_then_share_it(comm):
    own, shared = dpar.create_loader(numbers(8), comm, 4, sampler=range(8)), shuffled(comm)
    with no_warnings():
        for loaders in ([own], [shared, own]):
            for loader in loaders if comm.rank == 0 else loaders[:-1]:
                list(loader)
            assert comm.allgather_object(comm.rank) == [0, 1]
    if comm.rank == 0:
        list(shared)
    list(shared)
    differently = "(?s)epoch 2.*epoch 1.*shuffled one loader differently"
    with pytest.raises(dpar.MismatchError, match=differently):
        dpar.global_mean(comm.rank + 1.0, 1, comm)


@topic.case(**ON_CPU)
def a_loader_zipped_with_itself_gives_two_orders(comm):
    loader = shuffled(comm)
    sides = zip(*zip(loader, loader, strict=False), strict=True)
    assert [global_batches(comm, side) for side in sides] == epochs_of(comm, 2)


class Corrupt(Dataset):
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index in (2, 3):
            raise self.error("a corrupt image")
        return (index,)


@topic.case(**ONCE, each=[0, 1])
def the_epoch_goes_on_after_a_caught_error_with_workers(comm, workers):
    for raised, caught in [(OSError, OSError), (StopIteration, RuntimeError)]:
        loader = dpar.create_loader(Corrupt(raised), comm, 2, num_workers=workers)
        batches = iter(loader)
        first = next(batches)
        with pytest.raises(caught):
            next(batches)
        assert global_batches(comm, [first, *batches]) == [[0, 1], [4, 5], [6, 7]]
        assert loader.epoch == 1


@topic.case(**ON_CPU)
def the_next_short_epoch_begins_after_a_batch_that_failed(comm):
    loader = dpar.create_loader(Corrupt(OSError), comm, 2, batches_per_epoch=2)
    with pytest.raises(OSError):
        list(loader)
    assert global_batches(comm, loader) == [[4, 5], [6, 7]]


class Batched(Dataset):
    def __init__(self, noise=lambda: 0):
        self.noise, self.calls = noise, []

    def __len__(self):
        return 7

    def __getitems__(self, indices):
        self.calls.append(indices)
        return [(index + self.noise(),) for index in indices]


@topic.case(**FEW, gpu=False)
def getitems_reads_a_ranks_share_at_once(comm):
    class Doubled(Batched):
        def __getitem__(self, index):
            return (2 * index,)

    class Collated(Batched):
        def __getitems__(self, indices):
            return (torch.tensor(indices),)

    def batches(dataset, comm=comm, **options):
        return global_batches(comm, dpar.create_loader(dataset, comm, 6, **options))

    dataset, expected = Batched(), [list(range(6)), [6]]
    assert batches(Subset(dataset, range(7))) == expected
    assert [2 * comm.rank, 2 * comm.rank + 1] in dataset.calls
    assert batches(Doubled()) == [[0, 2, 4, 6, 8, 10], [12]]
    assert batches(Collated(), collate_fn=lambda batch: batch) == expected
    for noise in (random.random, lambda: torch.rand(()).item(), np.random.default_rng().random):
        assert batches(Batched(noise)) == batches(Batched(noise), alone(comm)) != expected


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random()

    def __call__(self):
        return self.generator.random()


class MadeOnFirstUse:
    generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.random()


GENERATOR = np.random.RandomState()


def from_a_global():
    return GENERATOR.rand()


def in_a_closure():
    generator = np.random.Generator(np.random.Philox())
    return lambda: generator.random()


TRANSFORMS = {
    "a slot": Slotted,
    "an attribute made on first use": MadeOnFirstUse,
    "a global": lambda: from_a_global,
    "a closure": in_a_closure,
    "a partial": lambda: partial(torch.rand, (), generator=torch.Generator()),
}


class Transformed(Dataset):
    def __init__(self, transform):
        self.records = [SimpleNamespace() for _ in range(300)]
        self.transforms = {"all": [transform]}

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return (float(self.transforms["all"][0]()),)


@topic.case(**FEW, gpu=False, each=TRANSFORMS)
def each_sample_gets_its_own_draws_from_a_generator_in(comm, where):
    def draws(comm, **options):
        parts = [Subset(Transformed(TRANSFORMS[where]()), range(count)) for count in (3, 4)]
        loader = dpar.create_loader(ConcatDataset(parts), comm, 5, **options)
        return np.concatenate(global_batches(comm, loader) + global_batches(comm, loader)).tolist()

    GENERATOR.seed(comm.rank)
    with mock.patch("dpar.util.reachable._MOST_OBJECTS", 200):  # Fewer than the records.
        expected = draws(alone(comm))
        assert draws(comm) == draws(comm, num_workers=comm.rank % 2) == expected
    assert len(set(expected)) == 14
    assert GENERATOR.rand() == np.random.RandomState(comm.rank).rand()


@topic.case(**ON_CPU)
def a_transform_that_is_replaced_between_passes_is_seeded(comm):
    def draws(comm):
        data, batches = Transformed(in_a_closure()), []
        loader = dpar.create_loader(data, comm, 2, batches_per_epoch=2)
        next(iter(loader))
        for _ in range(2):
            data.transforms = {"all": [np.random.default_rng(0).random]}
            batches += global_batches(comm, loader)
        return batches

    assert draws(comm) == draws(alone(comm))


class Opened(Dataset):
    offset = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (self.offset + index,)


def open_in_worker(worker):
    get_worker_info().dataset.offset = 10


@topic.case(**ONCE)
def dataloaders_worker_options_work(comm):
    options = {"num_workers": 1, "prefetch_factor": 1, "pin_memory": False, "timeout": 60}
    loader = dpar.create_loader(Opened(), comm, 2, worker_init_fn=open_in_worker, **options)
    assert global_batches(comm, loader) == [[10, 11], [12, 13]]
