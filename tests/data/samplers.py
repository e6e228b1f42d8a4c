"""Cases for samplers, and for batches_per_epoch."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

import dpar
from dpar import InputError, MismatchError
from tests.data.helpers import (
    alone,
    assert_resumes_everywhere,
    global_batches,
    no_warnings,
    numbers,
)
from tests.support.augmented import Augmented
from tests.support.oracle import FEW, ONCE, Topic, assert_exact, normed_mlp, sgd

topic = Topic()
ON_CPU = {**FEW, "gpu": False}
LENGTHS = [3, 9, 2, 7, 4, 4, 8, 1, 5, 6, 2]


class Buckets:
    """Shuffles its list in place, so each epoch depends on all the earlier ones."""

    def __init__(self, shuffle):
        by_length = sorted(range(11), key=LENGTHS.__getitem__)
        self.batches, self.shuffle = [by_length[i : i + 4] for i in (0, 4, 8)], shuffle

    def __iter__(self):
        self.shuffle(self.batches)
        yield from self.batches


class TokenBudget:
    """Its length varies, and is found by running it."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        batch = []
        for index in self.generator.permutation(11):
            if sum(LENGTHS[i] for i in [*batch, index]) > 14:
                yield batch
                batch.clear()
            batch.append(index)
        yield batch

    def __len__(self):
        return sum(1 for _ in self)


class CountsEpochs:
    epoch = 0

    def __iter__(self):
        yield from np.roll(np.arange(11), self.epoch)
        self.epoch += 1


class WithState(CountsEpochs):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


# Each takes the seed of this rank's generators.
SAMPLERS = {
    "weighted": lambda seed: {"sampler": WeightedRandomSampler(LENGTHS, 10), "batch_size": 4},
    "with a generator": lambda seed: {
        "sampler": RandomSampler(range(11), generator=seeded(seed)),
        "batch_size": 4,
        "drop_last": True,
    },
    "with set_epoch": lambda seed: {
        "batch_sampler": BatchSampler(DistributedSampler(range(11), 1, 0), 5, False)
    },
    "counting epochs": lambda seed: {"sampler": CountsEpochs(), "batch_size": 4},
    "with a state": lambda seed: {"sampler": WithState(), "batch_size": 4},
    "buckets": lambda seed: {"batch_sampler": Buckets(random.shuffle)},
    "buckets with a generator": lambda seed: {
        "batch_sampler": Buckets(random.Random(seed).shuffle)
    },
    "a token budget": lambda seed: {"batch_sampler": TokenBudget(np.random.default_rng(seed))},
    "in short epochs": lambda seed: {
        "batch_sampler": Buckets(np.random.RandomState(seed).shuffle),
        "batches_per_epoch": 2,
    },
    "endless": lambda seed: {
        "sampler": (random.randrange(11) for _ in itertools.count()),
        "batch_size": 4,
        "batches_per_epoch": 2,
    },
}


def loader_of(comm, name, **options):
    torch.manual_seed(comm.rank), np.random.seed(comm.rank), random.seed(comm.rank)
    return dpar.create_loader(Augmented(11), comm, **SAMPLERS[name](comm.rank), **options)


@topic.case(**ON_CPU, each=SAMPLERS)
def batches_are_one_ranks_and_new_each_epoch_with_a_sampler(comm, name):
    def epochs(comm, **options):
        loader = loader_of(comm, name, **options)
        if comm.rank == 1:  # As a progress bar and a curious user would, on one rank.
            bool(loader), next(iter(loader))
        return [global_batches(comm, loader) for _ in range(3)]

    expected = epochs(alone(comm))
    assert epochs(comm) == expected
    orders = [[row[0] for batch in epoch for row in batch] for epoch in expected]
    assert len(set(map(tuple, orders))) > 1
    draws = [row[1] for epoch in expected for batch in epoch for row in batch]
    assert len(set(draws)) == len(draws)  # Even of a sample that comes twice.


@topic.case(**ONCE, gpu=False, each=SAMPLERS)
def it_resumes_at_every_batch_with_a_sampler(comm, name):
    with no_warnings():
        assert_resumes_everywhere(comm, lambda comm: loader_of(comm, name))
        assert_resumes_everywhere(comm, lambda comm: loader_of(comm, name), look=True)


@topic.case(**FEW, each=["with a generator", "a token budget"])
def a_sampler_with_a_generator_of_its_own_gives_dataloaders_batches(comm, name):
    plain = DataLoader(numbers(11), **SAMPLERS[name](0))
    ours = dpar.create_loader(numbers(11), comm, **SAMPLERS[name](comm.rank), num_workers=1)
    for _ in range(2):
        expected = [batch.tolist() for (batch,) in plain]
        assert len(ours) == len(expected)
        assert global_batches(comm, iter(ours)) == expected


@topic.case(**FEW, each=[False, True])
def training_on_a_token_budget_in_micro_batches_is_exact_with_shard(comm, shard):
    x, y = torch.randn(11, 4, dtype=torch.float64), torch.arange(11) % 3

    def program(job):
        model = job.place(normed_mlp()).eval()
        optimizer, sampler = job.wrap(sgd(model), model), TokenBudget(np.random.default_rng(1))
        data = torch.utils.data.TensorDataset(x, y)
        if job.size == 1:
            steps = ([(batch, len(batch[1]))] for batch in DataLoader(data, batch_sampler=sampler))
        else:
            steps = dpar.create_loader(data, comm, batch_sampler=sampler).steps(2)
        for parts in steps:
            optimizer.zero_grad()
            total = sum(
                model(inputs.to(job.device))[:samples].square().sum()
                for (inputs, _), samples in parts
            )
            job.mean(total, sum(samples for _, samples in parts)).backward()
            optimizer.step()
        return model

    assert_exact(comm, program, shard=shard)


@topic.case(**ONCE, gpu=False)
def looks_leave_a_sampler_as_the_program_has_set_it(comm):
    def batches(looks):
        sampler = WeightedRandomSampler([1.0] * 8, 6, generator=seeded(0))
        loader = dpar.create_loader(numbers(8), comm, 2, sampler=sampler)
        if looks:
            next(iter(loader))
        sampler.weights[:4] = 0
        for _ in range(2):
            for number, batch in enumerate(loader):
                yield batch
                if looks and number == 1:
                    next(iter(loader))

    expected = global_batches(comm, batches(False))
    assert global_batches(comm, batches(comm.rank == 0)) == expected
    assert np.min(expected) >= 4


@topic.case(**ONCE, gpu=False)
def a_sampler_may_give_other_keys_than_integers(comm):
    class Crops:
        def __getitem__(self, key):
            return (key[0] * key[1],)

    loader = dpar.create_loader(Crops(), comm, batch_sampler=[[(1, 2), (3, 4), (5, 6)], []])
    assert global_batches(comm, loader) == [[2, 12, 30]]


@topic.case(**ONCE, gpu=False)
def ranks_whose_samplers_differ_are_told_so(comm):
    model = torch.nn.Linear(1, 1)
    dpar.create_multi_node_optimizer(sgd(model), comm)
    loader = dpar.create_loader(torch.ones(4, 1), comm, 2, sampler=[comm.rank, 2, 3])
    with pytest.raises(MismatchError, match="from a sampler, which must be built alike"):
        for batch in loader:
            model(batch).sum().backward()


@topic.case(**ONCE, gpu=False)
def a_resumed_sampler_that_gives_other_batches_is_refused(comm):
    first, second = (dpar.create_loader(range(4), comm, 1, sampler=s) for s in ([0, 1], [1, 0]))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(InputError, match="does not give the batches that it gave"):
        list(second)
    with pytest.raises(InputError, match="saved with order=sampler but now has order=None"):
        dpar.create_loader(range(4), comm, 2).load_state_dict(first.state_dict())


@topic.case(**ONCE)
def short_epochs_go_on_where_the_last_one_stopped(comm):
    def make(comm, **options):
        return dpar.create_loader(Augmented(7), comm, 3, shuffle=True, **options)

    whole = make(comm)
    expected = [batch for _ in range(3) for batch in global_batches(comm, whole)]
    for batches in (2, 4):
        loader = make(comm, batches_per_epoch=batches, num_workers=batches // 4)
        assert len(loader) == batches
        epochs = [global_batches(comm, loader) for _ in range(2)]
        assert epochs == [expected[:batches], expected[batches : 2 * batches]]
        loader.epoch = 1
        assert global_batches(comm, loader) == epochs[1]
    assert_resumes_everywhere(comm, lambda comm: make(comm, batches_per_epoch=2))


@topic.case(**ONCE, gpu=False)
def misuse_of_a_sampler_is_named(comm):
    for options, text in [
        ({"batch_size": 2, "sampler": DistributedSampler(range(4), 2, 0)}, "one rank's samples"),
        ({"batch_size": 2, "sampler": [0], "shuffle": True}, "leave out shuffle"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "leave out batch_size"),
        ({"sampler": [0]}, "batch_size must be a positive integer"),
        ({"batch_size": 2, "sampler": 3}, "must be iterable"),
        ({"batch_sampler": [0, 1]}, "must yield lists of indices"),
        ({"batch_size": 2, "batches_per_epoch": 0}, "batches_per_epoch must be a positive"),
        ({"batch_size": 9, "drop_last": True, "batches_per_epoch": 1}, "the data gave none"),
        ({"batch_size": 2, "on_empty": "skip"}, "on_empty must be"),
        ({"batch_size": 2, "decode": str}, "decode is for streams"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            list(dpar.create_loader(range(4), comm, **options))
