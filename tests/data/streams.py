"""Cases for streams of samples."""

import gc
import itertools
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import dpar
from dpar import JobError, MismatchError
from tests.data.helpers import alone, assert_resumes_everywhere, global_batches, no_warnings
from tests.support.oracle import FEW, ONCE, Topic, sgd

topic = Topic()


class Counting(IterableDataset):
    def __init__(self, count=11):
        self.count, self.reads = count, 0

    def __iter__(self):
        for value in range(self.count):
            self.reads += 1
            yield (value,)


class Shuffled(Counting):
    """Draws from a global generator as it goes, and from its own at the start."""

    def __init__(self, count=11, seed=0):
        super().__init__(count)
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        for value in self.generator.permutation(self.count):
            yield (value + random.random(),)


class Resumable(Counting):
    """Keeps its place, and resets it at the end."""

    place = epoch = 0

    def __iter__(self):
        while self.place < self.count:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield (100 * self.epoch + self.place,)
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class StartsWhereLoaded(Resumable):
    """Begins at 0 unless a state was loaded, and keeps its place at the end."""

    start = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < self.count:
            self.place += 1
            yield (100 * self.epoch + self.place,)

    def load_state_dict(self, state):
        self.start = state["place"]


class Buffered(Resumable):
    """Its state runs ahead of what it has given."""

    def __iter__(self):
        yield from reversed(list(super().__iter__()))


class EpochInState(StartsWhereLoaded):
    def load_state_dict(self, state):
        self.start, self.epoch = state["place"], state["epoch"]

    def __iter__(self):
        for (value,) in super().__iter__():
            yield (value + random.random(),)


class ShufflesInPlace(IterableDataset):
    def __init__(self, count):
        self.values = list(range(count))

    def __iter__(self):
        random.shuffle(self.values)
        return zip(self.values.copy())


class CountsAtItsEnd(Counting):
    epoch = 0

    def __iter__(self):
        yield from zip(np.random.default_rng(self.epoch).permutation(self.count).tolist())
        self.epoch += 1


KINDS = Counting, Shuffled, Resumable, StartsWhereLoaded, EpochInState, ShufflesInPlace
STREAMS = {kind.__name__: kind for kind in (*KINDS, CountsAtItsEnd)}


@topic.case(**FEW, each=[0, 2])
def a_stream_gives_dataloaders_batches_with_workers(comm, workers):
    for count, drop_last in [(9, False), (9, True), (8, False), (0, False)]:
        plain = DataLoader(Resumable(count), 4, drop_last=drop_last)
        options = {"drop_last": drop_last, "num_workers": workers, "persistent_workers": True}
        ours = dpar.create_loader(Resumable(count), comm, 4, **options)
        for _ in range(2):
            assert global_batches(comm, ours) == [batch.tolist() for (batch,) in plain]


@topic.case(**FEW, gpu=False)
def a_random_stream_is_the_same_on_every_rank(comm):
    random.seed(comm.rank)
    ours = dpar.create_loader(Shuffled(seed=comm.rank), comm, 4)
    single = dpar.create_loader(Shuffled(), alone(comm), 4)
    epochs = [global_batches(comm, ours) for _ in range(2)]
    assert epochs == [[batch.tolist() for (batch,) in single] for _ in range(2)]
    assert epochs[0] != epochs[1]


@topic.case(**ONCE, gpu=False, each=STREAMS)
def it_resumes_at_every_batch_of_the_stream(comm, name):
    for count, options in [(7, {}), (6, {}), (7, {"drop_last": 1}), (7, {"batches_per_epoch": 2})]:
        for look in (False, True):

            def make(comm, count=count, options=options):
                return dpar.create_loader(STREAMS[name](count), comm, 3, **options)

            with no_warnings():
                assert_resumes_everywhere(comm, make, look=look)


@topic.case(**ONCE, gpu=False, each=STREAMS)
def it_resumes_at_an_epochs_end_after_a_look_inside_the_loop_over(comm, name):
    for count, look_after in [(8, 1), (8, 2), (8, 3), (9, 1), (9, 2)]:
        unbroken, *resumed = (dpar.create_loader(STREAMS[name](count), comm, 3) for _ in "123")
        for done, _ in enumerate(unbroken, 1):
            if done == look_after:
                next(iter(unbroken))
            state = unbroken.state_dict()
        resumed[0].load_state_dict(state)
        resumed[1].load_state_dict(unbroken.state_dict())
        with no_warnings():
            expected = global_batches(comm, unbroken)
            assert [global_batches(comm, each) for each in resumed] == [expected] * 2, look_after


def reads_after_a_resume(comm, stream, clock=lambda: 0.0, workers=0):
    """How often the state is copied depends on the time, so `clock` stands in for it."""
    first = dpar.create_loader(stream, comm, 4, num_workers=workers)
    second = dpar.create_loader(Resumable(40), comm, 4, num_workers=workers)
    with mock.patch("dpar.data.streams.time", monotonic=clock):
        list(itertools.islice(first, 7))
        second.load_state_dict(first.state_dict())
    assert np.concatenate(global_batches(comm, second)).tolist() == list(range(29, 41))
    return second.dataset.reads


@topic.case(**ONCE, each=[0, 1])
def a_streams_own_state_saves_the_replay_with_workers(comm, workers):
    assert reads_after_a_resume(comm, Resumable(40), workers=workers) == 12


@topic.case(**ONCE, gpu=False)
def one_pause_does_not_make_a_state_count_as_slow_to_copy(comm):
    class Paused(Resumable):
        now = 0.0

        def state_dict(self):
            self.now += self.place == 8
            return super().state_dict()

    stream = Paused(40)
    assert reads_after_a_resume(comm, stream, lambda: stream.now) == 12


@topic.case(**ONCE, gpu=False)
def a_state_that_would_lose_samples_is_not_trusted(comm):
    with pytest.warns(UserWarning, match="shuffle buffer"):
        assert_resumes_everywhere(comm, lambda comm: dpar.create_loader(Buffered(7), comm, 3))


@topic.case(**FEW)
def only_the_rank_that_needs_a_sample_decodes_it(comm):
    def run(comm):
        decoded = []

        def decode(sample):
            decoded.append(sample["value"])
            return (sample.pop("value") + torch.rand(()).item(),)

        stream = ({"value": value} for value in range(20))
        loader = dpar.create_loader(stream, comm, 6, decode=decode)
        next(iter(loader))  # Even a stream that runs only once loses nothing.
        return global_batches(comm, loader), set(decoded)

    batches, decoded = run(comm)
    assert batches == run(alone(comm))[0]
    assert np.concatenate(batches).astype(int).tolist() == list(range(20))
    # The last rank also decodes one to learn what an empty batch looks like.
    assert decoded == {*(v for v in range(18) if v % 6 // 2 == comm.rank), 18 + comm.rank % 2}


@topic.case(**ONCE, gpu=False, each=[1, 2])
def an_endless_stream_keeps_no_used_sample_for_an_iterator_that_has_taken(comm, taken):
    alive = weakref.WeakSet()

    class Endless(IterableDataset):
        def __iter__(self):
            for value in itertools.count():
                alive.add(sample := torch.tensor(value))
                yield (sample,)

    loader = dpar.create_loader(Endless(), comm, 2, batches_per_epoch=20)
    forgotten = iter(loader)
    list(itertools.islice(forgotten, taken))
    first = 0 if taken == 1 else 2 * taken  # One batch is only a look.
    for epoch in range(2):
        assert global_batches(comm, loader)[0][0] == first + 40 * epoch
    gc.collect()
    assert len(alive) <= 6
    assert global_batches(comm, [next(forgotten)]) == [[2 * taken, 2 * taken + 1]]


@topic.case(**ONCE, gpu=False)
def a_stream_that_fails_cannot_end_its_epoch_in_silence(comm):
    batches = iter(dpar.create_loader((1 // (2 - value) for value in range(9)), comm, 2))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.warns(UserWarning), pytest.raises(JobError, match="cannot go on with this epoch"):
        next(batches)
    assert list(batches) == []


@topic.case(**ONCE, gpu=False)
def a_stream_that_is_split_by_rank_is_named(comm):
    model = torch.nn.Linear(1, 1)
    dpar.create_multi_node_optimizer(sgd(model), comm)
    loader = dpar.create_loader(iter(torch.arange(8.0)[comm.rank :: 2, None]), comm, 2)
    with pytest.raises(MismatchError, match="must give every rank all the samples"):
        for batch in loader:
            model(batch).sum().backward()
    loader = dpar.create_loader(iter(range(comm.rank, 8, 2)), comm, 2)
    with pytest.raises(MismatchError, match="must give every rank all the samples"):
        with torch.no_grad():
            total = sum(batch.sum() for batch in loader)
        comm.allreduce(total)


@topic.case(**ONCE, gpu=False)
def a_stream_that_seeds_itself_gives_one_processs_samples(comm):
    class Seeded(IterableDataset):
        def __iter__(self):
            random.seed(3)
            return ((random.random(),) for _ in range(6))

    expected = [batch.tolist() for (batch,) in DataLoader(Seeded(), 2)]
    loader = dpar.create_loader(Seeded(), comm, 2)
    assert global_batches(comm, loader) == global_batches(comm, loader) == expected


@topic.case(**ONCE, gpu=False)
def a_state_that_is_slow_to_copy_is_copied_seldom_and_still_resumes(comm):
    class Slow(Resumable):
        copies = 0

        def state_dict(self):
            self.copies += 1
            return super().state_dict()

    with mock.patch.multiple("dpar.data.streams", _SLOW_COPY_S=-1, _SHARE_FOR_COPIES=1e-12):
        loader = dpar.create_loader(Slow(40), comm, 2)
        list(loader)
        assert loader.dataset.copies < 10
        with no_warnings():
            assert_resumes_everywhere(comm, lambda comm: dpar.create_loader(Slow(7), comm, 2))


@topic.case(**ONCE, gpu=False, each=STREAMS)
def a_look_inside_the_loop_takes_nothing_from_the_stream(comm, name):
    def batches(looks):
        loader = dpar.create_loader(STREAMS[name](7), comm, 2)
        for _ in range(2):
            for number, batch in enumerate(loader):
                yield batch
                if looks and number == 1:
                    next(iter(loader))

    assert global_batches(comm, batches(comm.rank == 0)) == global_batches(comm, batches(False))


@topic.case(**ONCE, gpu=False)
def misuse_of_a_stream_is_named(comm):
    with pytest.raises(ValueError, match="Shuffle inside the stream"):
        dpar.create_loader(Counting(), comm, 2, shuffle=True)
    with pytest.raises(TypeError, match="Pass its data set instead"):
        dpar.create_loader(DataLoader(Counting()), comm, 2)
    with pytest.raises(TypeError, match=r"has no length.*batches_per_epoch"):
        len(dpar.create_loader(Counting(), comm, 2))
