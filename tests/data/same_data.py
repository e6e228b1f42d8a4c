"""Cases for data that differs between the ranks, or from what a checkpoint was made with."""

import random
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

import dpar
from dpar import InputError, MismatchError
from dpar.comm.claims import MOST_CLAIMS
from dpar.communicator import group_of
from tests.data.helpers import global_batches, numbers, stored
from tests.support.oracle import ONCE, Topic

topic = Topic()
ON_CPU = {**ONCE, "gpu": False}


class Made(Dataset):
    def __init__(self, sample, classes=None):
        self.sample, self.classes = sample, classes

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.sample(index)


def table(version):
    return torch.randn(100, 3, generator=torch.Generator().manual_seed(version))


def picture(value):
    return Image.fromarray(np.full((40, 40, 3), value, np.uint8))


def augmented(generator, index):
    return torch.rand(2) + generator.random() + index


# Each makes version 0 or 1 of a data set.
OTHER = {
    "values": lambda v: TensorDataset(table(v), torch.arange(100)),
    "values beside a huge column": lambda v: table(v).index_fill(1, torch.tensor(0), 1e9),
    "labels": lambda v: Made(lambda i: {"x": torch.rand(2), "y": (i + v) % 10}),
    "labels beside unseeded noise": lambda v: Made(
        lambda i: (np.random.default_rng().random(2), (i + v) % 10)
    ),
    "the order of files": lambda v: Made(lambda i: f"/data/{99 - i if v else i}.jpg"),
    "objects": lambda v: Made(lambda i: SimpleNamespace(store={"x": table(v)[i]})),
    "images": lambda v: Made(lambda i: (picture(i + 9 * v), 0)),
    "classes": lambda v: Subset(Made(float, classes=["ab", "ba"][v].split("b")), range(50)),
}
SAME = {
    "rounded otherwise": lambda v: TensorDataset(table(0) * (1 + 2e-7 * v)),
    "in another folder": lambda v: Made(lambda i: (i, f"/scratch{v}/{i}.jpg")),
    "augmented": lambda v: Made(partial(augmented, random.Random(v))),
    "unseeded": lambda v: Made(lambda i: (np.random.default_rng().random(2), i)),
    "seldom unseeded": lambda v: Made(lambda i: i + (random.SystemRandom().random() < 0.1)),
    "partly unreadable": lambda v: Made(lambda i: 1 / (i < 50)),
}


def loader_of(comm, data, **options):
    return dpar.create_loader(data, comm, 4, collate_fn=len, **options)


def use(comm, loader):
    next(iter(loader))
    comm.barrier()


@topic.case(**ON_CPU, each=OTHER)
def data_is_refused_if_it_has_other(comm, name):
    with pytest.raises(MismatchError, match=r"(?s)rank 1.*fingerprint.*check_data=False"):
        use(comm, loader_of(comm, OTHER[name](comm.rank)))
    state = stored(loader_of(comm, OTHER[name](0)).state_dict())
    loader_of(comm, OTHER[name](0)).load_state_dict(state)
    with pytest.raises(InputError, match=r"not the one that .* saved with.*check_data=False"):
        loader_of(comm, OTHER[name](1)).load_state_dict(state)
    allowed = loader_of(comm, OTHER[name](comm.rank), check_data=False)
    allowed.load_state_dict(state)
    use(comm, allowed)


@topic.case(**ON_CPU, each=SAME)
def data_counts_as_the_same_if_it_is(comm, name):
    loader = loader_of(comm, SAME[name](comm.rank))
    use(comm, loader)
    for state in comm.allgather_object(loader.state_dict()):
        loader.load_state_dict(stored(state))
    assert next(iter(loader)) == 2


@topic.case(**ON_CPU)
def loaders_that_the_ranks_free_at_other_times_are_not_refused(comm):
    kept = []
    for size in range(8, 40):
        loader = loader_of(comm, numbers(size), shuffle=True)
        assert len(list(loader)) == len(loader)
        if size % 2 == comm.rank:
            kept.append(loader)
        del loader
    comm.barrier()


@topic.case(**ON_CPU)
def other_data_is_refused_after_its_loader_is_freed(comm):
    for version in [1 + comm.rank] + 20 * [0]:
        list(loader_of(comm, OTHER["values"](version)))
    with pytest.raises(MismatchError, match="fingerprint"):
        comm.barrier()


@topic.case(**ON_CPU)
def one_rank_may_use_any_number_of_loaders_alone(comm):
    for _ in range(0 if comm.rank else 2 * MOST_CLAIMS):
        list(loader_of(comm, numbers(4)))
    assert sum(map(len, group_of(comm)._claims.values())) <= MOST_CLAIMS
    use(comm, loader_of(comm, numbers(8)))


@topic.case(**ON_CPU)
def a_data_set_with_workers_is_read_only_in_them(comm):
    reads_here = []

    def sample(index):
        reads_here.append(get_worker_info())
        return index + comm.rank

    with pytest.raises(MismatchError, match="fingerprint"):
        use(comm, loader_of(comm, Made(sample), num_workers=1))
    assert reads_here == []


@topic.case(**ON_CPU)
def a_program_that_changes_its_data_as_it_trains_resumes(comm):
    data = Made(float)
    loader = loader_of(comm, data)
    data.sample = lambda index: 2.0 * index
    list(loader)
    resumed = loader_of(comm, Made(float))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 1


@topic.case(**ON_CPU)
def a_stored_fingerprint_still_matches(comm):
    """It covers the seeds of the samples too. A change needs a new key in the state."""
    data = Made(lambda index: (torch.rand(()) + random.random(), index, "text"))
    fields = loader_of(comm, data).state_dict()["fingerprint"]["fields"]
    assert [each[1] for each in fields.values()] == [
        pytest.approx(each, abs=1e-6)
        for each in [[0, 0.9070496, 0.9070496], [2078972357, 0, 0], [528147810, 0, 0]]
    ]


class Unseeded(IterableDataset):
    def __iter__(self):
        return zip(np.random.default_rng().permutation(100).tolist())


@topic.case(ranks=[1], only=["shm"], gpu=False)
def a_stream_that_would_repeat_or_miss_samples_is_refused(comm):
    def resumed(stream, state, **options):
        loader = dpar.create_loader(stream, comm, 10, **options)
        loader.load_state_dict(state)
        return list(loader)

    loader = dpar.create_loader(Unseeded(), comm, 10)
    for batches_left, _ in zip(range(9, 4, -1), loader, strict=False):
        with pytest.raises(InputError, match=r"repeated or missed.*check_data=False"):
            resumed(Unseeded(), loader.state_dict())
        assert len(resumed(Unseeded(), loader.state_dict(), check_data=False)) == batches_left
    list(loader)
    assert len(resumed(Unseeded(), loader.state_dict())) == 10  # Between epochs, none is.

    class Range(IterableDataset):
        start = 0

        def __iter__(self):
            return iter(range(self.start, self.start + 30))

    list(loader := dpar.create_loader(Range(), comm, 10))
    Range.start = 30
    with pytest.raises(InputError, match="Its data has changed"):
        resumed(Range(), loader.state_dict())


ORDERS = {
    "indices": lambda comm: dpar.create_loader(numbers(6), comm, 2, shuffle=True),
    "a sampler": lambda comm: dpar.create_loader(numbers(6), comm, 2, sampler=[5, 1, 3, 0, 2]),
    "short epochs": lambda comm: dpar.create_loader(numbers(8), comm, 2, batches_per_epoch=3),
    "a stream": lambda comm: dpar.create_loader({(each,) for each in range(6)}, comm, 2),
}


@topic.case(**ON_CPU, each=ORDERS)
def the_first_pass_after_an_epochs_last_batch_is_the_next_epoch_with(comm, name):
    unbroken = ORDERS[name](comm)
    *_, state = [unbroken.state_dict() for _ in unbroken]
    expected = global_batches(comm, unbroken)
    asked, unasked, told = resumed = [ORDERS[name](comm) for _ in range(3)]
    for loader in resumed:
        loader.load_state_dict(state)
    assert asked.epoch == told.epoch == 1
    told.epoch = 0
    assert list(told) == []
    assert [global_batches(comm, each) for each in (asked, unasked, told)] == [expected] * 3


@topic.case(**ON_CPU, each=["epoch", "epoch in a chain", "step"])
def a_loop_that_was_saved_after_any_batch_goes_on_alike_with_a_scheduler_by(comm, unit):
    def rates(checkpointer, saved_step=None):
        optimizer = torch.optim.SGD([torch.zeros(1)], 1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if "chain" in unit:
            scheduler = torch.optim.lr_scheduler.ChainedScheduler([scheduler])
        loader, found = ORDERS["a sampler"](comm), {"rates": []}
        objects = {"optimizer": optimizer, "scheduler": scheduler, "loader": loader, "found": found}
        checkpointer.restore(**objects)
        for _ in range(loader.epoch, 3):
            before = len(found["rates"])
            for _ in loader:
                optimizer.step()
                found["rates"].append(scheduler.get_last_lr())
                if unit == "step":
                    scheduler.step()
                if len(found["rates"]) == saved_step:
                    checkpointer.save(saved_step, **objects)
            assert unit != "step" or len(found["rates"]) > before
            if unit != "step":
                scheduler.step()
        return found["rates"]

    for saved_step in (2, 3, 6, 9):
        with tempfile.TemporaryDirectory() as own:
            with dpar.Checkpointer(comm.broadcast_object(own), comm) as checkpointer:
                unbroken = rates(checkpointer, saved_step)
                assert len(unbroken) == 9 and rates(checkpointer) == unbroken
            comm.barrier()


class Curriculum:
    """The program sets its size for each epoch."""

    size = 4

    def __iter__(self):
        return iter(range(self.size))


class SizedCurriculum(Curriculum):
    def __len__(self):
        return self.size


@topic.case(**ON_CPU, each=["a length", "no length"])
def a_sampler_that_is_set_up_in_the_loop_resumes_in_mid_epoch_with(comm, kind):
    def steps(state=None):
        sampler = SizedCurriculum() if kind == "a length" else Curriculum()
        loader = dpar.create_loader(numbers(12), comm, 2, sampler=sampler)
        if state:
            loader.load_state_dict(state)
            assert loader.state_dict() == state
        for epoch in range(loader.epoch, 3):
            sampler.size = 4 * (epoch + 1)
            for _ in loader:
                yield loader.state_dict()

    def places(states):
        return [(each["epoch"], each["batches_done"]) for each in states]

    unbroken = list(steps())
    assert len(unbroken) == 12
    for done, state in enumerate(unbroken, 1):
        # Only a length tells the second batch of a longer epoch from the end of the first size.
        if kind == "a length" or state["batches_done"] != 2:
            assert places(steps(state)) == places(unbroken[done:]), done


@topic.case(**ON_CPU)
def a_look_after_a_restore_does_not_bring_the_finished_epoch_back(comm):
    saved, loader = (dpar.create_loader(numbers(6), comm, 2) for _ in range(2))
    *_, state = [saved.state_dict() for _ in saved]
    loader.load_state_dict(state)
    next(iter(loader))
    loader.epoch = 0
    assert list(loader) == [] and loader.epoch == 1


@topic.case(**ON_CPU)
def a_few_looks_and_one_in_each_epoch_are_not_refused(comm):
    training, shown = (dpar.create_loader(numbers(6), comm, 2, shuffle=True) for _ in range(2))
    for _ in range(3):
        next(iter(training))
    for _ in range(6):
        assert len(list(training)) == 3
        next(iter(shown))
    assert (training.epoch, shown.state_dict()["epoch"]) == (6, 0)


@topic.case(**ON_CPU)
def saving_draws_nothing_from_a_sampler(comm):
    drawn = []
    sampler = (drawn.append(index) or index for index in range(6))
    loader = dpar.create_loader(numbers(6), comm, 2, sampler=sampler)
    for done, _ in enumerate(loader, 1):
        loader.state_dict()
        assert len(drawn) == 2 * done
