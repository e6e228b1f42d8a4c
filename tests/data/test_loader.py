import dataclasses
import hashlib
import random
import struct
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, Subset

import dpar
from dpar import InputError
from tests.data import empty_ranks, habits, prefetch, same_data, samplers, streams
from tests.data.helpers import alone, global_batches, numbers
from tests.support.augmented import Augmented
from tests.support.oracle import ONCE, Topic

suite = Topic(__file__)
for module in (prefetch, samplers, streams, habits, empty_ranks, same_data):
    suite.cases.update(module.topic.cases)


@suite.case(ranks=[1, 3])
def steps_cut_a_batch_into_as_few_micro_batches_as_fit(comm):
    steps = list(dpar.create_loader(numbers(12), comm, 7).steps(micro_batches=3))
    own = [[batch[0][:samples]] for step in steps for batch, samples in step]
    assert list(map(len, steps)) == [3, 2]
    assert global_batches(comm, own) == [[0, 1, 2], [3, 4], [5, 6], [7, 8, 9], [10, 11]]


@suite.case(ranks=[1, 2, 3, 4])
def batches_are_cut_in_order_and_shared_evenly(comm):
    for samples, drop_last in [(11, False), (11, True), (1, False), (0, False), (10, False)]:
        loader = dpar.create_loader(numbers(samples), comm, 5, drop_last=drop_last)
        expected = [list(range(start, min(start + 5, samples))) for start in range(0, samples, 5)]
        expected = [batch for batch in expected if len(batch) == 5 or not drop_last]
        batches = list(loader)
        assert global_batches(comm, batches) == expected
        assert len(loader) == len(expected)
        for (mine,), whole in zip(batches, expected, strict=True):
            assert abs(len(mine) - len(whole) / comm.size) < 1
            assert mine.device == torch.device(comm.device)


@suite.case(only=["shm", "mpi", "two hosts"])
def each_epoch_has_a_new_shuffle_that_no_rank_count_changes(comm):
    def epochs(comm, seed):
        loader = dpar.create_loader(numbers(21), comm, 5, shuffle=True, seed=seed)
        return [global_batches(comm, loader) for _ in range(3)]

    orders = [np.concatenate(epoch).tolist() for epoch in epochs(comm, 0) + epochs(comm, 1)]
    assert all(sorted(order) == list(range(21)) for order in orders)
    assert len(set(map(tuple, orders))) == 6
    assert epochs(comm, 1) == epochs(alone(comm), 1)


@suite.case(**ONCE)
def a_pass_that_is_left_early_still_ends_its_epoch(comm):
    broken, whole = (dpar.create_loader(numbers(9), comm, 3, shuffle=True) for _ in range(2))
    list(islice(broken, 2))
    list(whole)
    assert global_batches(comm, broken) == global_batches(comm, whole)


def draws(comm, epochs=2, **options):
    """What each sample drew from torch, NumPy and Python, by epoch and sample."""
    loader = dpar.create_loader(Augmented(7), comm, **{"batch_size": 3, **options})
    passes = [global_batches(comm, loader) for _ in range(epochs)]
    return [sorted(row for batch in batches for row in batch) for batches in passes]


@suite.case(only=["shm"])
def augmentation_depends_on_seed_epoch_and_sample_only(comm):
    expected = draws(alone(comm))
    torch.manual_seed(comm.rank)
    assert draws(comm) == draws(comm, batch_size=4, shuffle=True) == expected
    values = np.array([expected, draws(comm, seed=1)])[..., 1:]
    assert len(np.unique(values)) == values.size


def draw_from_all():
    """Normal draws come in pairs, so these also show a spare one that was left over."""
    return [torch.randn(()).item(), np.random.randn(), random.gauss()]


class Drawing(list):
    """Draws for the samples that it holds as true, and notes every read."""

    def __init__(self, draws):
        super().__init__(draws)
        self.reads = []

    def __getitem__(self, index):
        self.reads.append(index)
        return draw_from_all() if super().__getitem__(index) else index


@suite.case(only=["shm"], ranks=[1])
def samples_and_collate_get_the_released_draws(comm):
    def collate(samples):
        return samples, draw_from_all()

    def released(dataset, epoch, index):
        digest = hashlib.blake2b(f"7 {epoch} {index} ".encode(), digest_size=12).digest()
        for_torch, for_numpy, for_python = struct.unpack("<3I", digest)
        torch.manual_seed(for_torch), np.random.seed(for_numpy), random.seed(for_python)
        return dataset[index]

    always, rarely, never = (Drawing(draws) for draws in ([1] * 6, [0, 0, 0, 0, 1, 0], [0] * 6))
    stored = [list(range(6)), Subset(range(9), range(3, 9)), ConcatDataset([(1, 2), range(4)])]
    mixed = ConcatDataset([[0], Subset(Drawing([1] * 5), range(5))])
    for dataset in (always, rarely, never, *stored, mixed):
        loader = dpar.create_loader(dataset, comm, 3, seed=7, collate_fn=collate, check_data=False)
        batches = [*loader, *loader]
        if isinstance(dataset, Drawing):
            # A first draw after the first batch has that one batch read again.
            again = [3, 4] if dataset is rarely else []
            assert dataset.reads == [*range(5), *again, 5, *range(6)]
        assert batches == [
            collate([released(dataset, epoch, index) for index in range(start, start + 3)])
            for epoch in (0, 1)
            for start in (0, 3)
        ]


@suite.case(only=["shm"], ranks=[1])
def one_generator_alone_gets_the_draws_that_batches_of_one_get(comm):
    class Late(list):
        def __getitem__(self, index):
            return super().__getitem__(index)() if index > 4 else 0.0

    for draw in (np.random.randn, random.gauss, lambda: float(torch.initial_seed())):
        whole, singly = (dpar.create_loader(Late([draw] * 12), comm, size) for size in (4, 1))
        values = torch.cat(list(whole)).tolist()
        assert values == torch.cat(list(singly)).tolist()
        assert len(set(values)) == 8


@suite.case(only=["shm"], ranks=[1])
def a_stored_sample_that_draws_while_it_is_collated_is_seeded(comm):
    class Lazy(dict):
        def __getitem__(self, key):
            return random.random()

    def draws():
        loader = dpar.create_loader([(0, {"inner": Lazy(x=0)})] * 4, comm, 2)
        return torch.cat([batch[1]["inner"].get("x") for batch in loader]).tolist()

    before, first = random.getstate(), draws()
    assert random.getstate() == before
    random.random()
    assert draws() == first
    assert len(set(first)) == 4


@suite.case(**ONCE, each=["fork", "spawn"])
def workers_change_no_sample(comm, method):
    # Each spawned worker imports torch, so only one rank has one.
    workers = 2 if method == "fork" else int(comm.rank == 1)
    assert draws(comm, num_workers=workers, multiprocessing_context=method) == draws(comm)


@suite.case(**ONCE, each=[0, 1])
def the_users_generators_are_left_alone(comm, workers):
    def users_draws(batches):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        return [(torch.randn(1).item(), np.random.randn(), random.gauss()) for _ in batches()]

    def loader():
        return dpar.create_loader(Augmented(7), comm, 3, shuffle=True, num_workers=workers)

    assert users_draws(loader) == users_draws(lambda: range(3))


@suite.case(only=["shm"], ranks=[2, 3, 4])
def state_resumes_mid_epoch_on_another_number_of_ranks(comm):
    def loader_on(comm):
        return dpar.create_loader(Augmented(11), comm, 4, shuffle=True, seed=5)

    single = alone(comm)
    for before, after in [(comm, single), (single, comm)]:
        first, states, batches = loader_on(before), [], []
        list(first)
        for batch in first:
            batches.append(batch)
            states.append(first.state_dict())
        rest, following = global_batches(before, batches), global_batches(before, first)
        for done, state in enumerate(states, 1):
            second = loader_on(after)
            second.load_state_dict(state)
            if rest[done:]:
                assert (second.epoch, global_batches(after, second)) == (1, rest[done:])
            assert global_batches(after, second) == following


@suite.case(**ONCE)
def state_of_another_order_is_refused(comm):
    state = dpar.create_loader(numbers(9), comm, 3).state_dict()
    with pytest.raises(InputError, match="saved with batch_size=3 but now has batch_size=4"):
        dpar.create_loader(numbers(9), comm, 4).load_state_dict(state)


class Pair(NamedTuple):
    tokens: torch.Tensor
    names: list


@dataclasses.dataclass
class Record:
    pair: Pair
    samples: int


@suite.case(**ONCE)
def an_empty_batch_has_the_structure_of_a_full_one(comm):
    def collate(samples):
        tokens = pad_sequence([sample["tokens"] for sample in samples])  # Time comes first.
        return Record(Pair(tokens, [sample["name"] for sample in samples]), len(samples))

    dataset, count = [{"tokens": torch.ones(5), "name": "a", "label": 1}], int(comm.rank == 0)
    (batch,) = dpar.create_loader(dataset, comm, 2)
    assert (batch["tokens"].shape, batch["name"]) == ((count, 5), ["a"] * count)
    assert (batch["label"].shape, batch["label"].dtype) == ((count,), torch.int64)
    (record,) = dpar.create_loader(dataset, comm, 2, collate_fn=collate)
    assert (record.pair.tokens.shape, record.pair.names) == ((5, count), ["a"] * count)
    assert record.samples == count


@suite.case(**ONCE)
def a_collate_function_may_consume_its_samples(comm):
    class Fresh(Augmented):
        def __getitem__(self, index):
            return {"label": index}

    def collate(samples):
        return [torch.tensor([sample.pop("label") for sample in samples])]

    loader = dpar.create_loader(Fresh(3), comm, 2, collate_fn=collate)
    assert global_batches(comm, loader) == [[0, 1], [2]]


@suite.case(**ONCE)
def nested_subsets_pick_the_right_samples(comm):
    dataset = Subset(Subset(numbers(9), torch.tensor([8, 6, 4, 2])), [3, 0, -2])
    assert global_batches(comm, dpar.create_loader(dataset, comm, 2)) == [[2, 8], [4]]


@suite.case(**ONCE, each=[0, 1])
def a_pass_inside_a_pass_leaves_the_outer_one_whole(comm, workers):
    loader, outer = dpar.create_loader(numbers(6), comm, 2, num_workers=workers), []
    for batch in loader:
        outer.append(batch)
        if len(outer) == 1:
            assert global_batches(comm, loader) == [[0, 1], [2, 3], [4, 5]]
    assert global_batches(comm, outer) == [[0, 1], [2, 3], [4, 5]]


@suite.case(**ONCE, each=[0, 1])
def a_data_set_may_change_between_epochs(comm, workers):
    dataset = [(0,), (1,)]
    loader = dpar.create_loader(dataset, comm, 2, num_workers=workers)
    list(loader)
    dataset[0] = (5,)
    assert global_batches(comm, loader) == [[5, 1]]


@suite.case(**ONCE)
def a_data_set_may_grow_between_epochs(comm):
    dataset = [(0,), (1,)]
    loader = dpar.create_loader(dataset, comm, 2)
    list(loader)
    dataset.append((2,))
    assert global_batches(comm, loader) == [[0, 1], [2]]


@suite.case(**ONCE, each=["to_sparse", "to_sparse_csr"])
def batches_may_be_sparse(comm, method):
    def collate(rows):
        return getattr(torch.stack(rows), method)()

    (batch,) = dpar.create_loader(list(torch.eye(4)), comm, 4, collate_fn=collate)
    assert (batch.device, batch.layout) == (
        torch.device(comm.device),
        collate([torch.eye(1)[0]]).layout,
    )
    assert batch.cpu().to_dense().tolist() == torch.eye(4).chunk(2)[comm.rank].tolist()


@suite.case(only=[], ranks=[1, 2], each=["the default stream", "another", "a new one each step"])
def a_loop_that_never_waits_reads_whole_batches_on(comm, which):
    """Each batch is freed while the work on it is still queued."""
    stream = torch.cuda.current_stream() if which == "the default stream" else torch.cuda.Stream()
    batches, sums = iter(dpar.create_loader(numbers(40), comm, 4)), []
    for _ in range(10):
        with torch.cuda.stream(torch.cuda.Stream() if which == "a new one each step" else stream):
            sums.append(next(batches)[0].sum())
    torch.cuda.synchronize()
    assert comm.allreduce(torch.stack(sums)).tolist() == list(range(6, 160, 16))


@suite.case(only=[], ranks=[1])
def a_collate_function_may_refill_one_pinned_buffer(comm):
    buffer = torch.zeros(2, dtype=torch.int64).pin_memory()
    loader = dpar.create_loader(
        range(6), comm, 2, collate_fn=lambda s: buffer.copy_(torch.tensor(s))
    )
    batches = [*loader, next(iter(loader))]
    buffer.zero_()
    assert torch.cat(batches).tolist() == [*range(6), 0, 1]


@suite.case(**ONCE)
def misuse_is_named(comm):
    for dataset, options, text in [
        (object(), {"batch_size": 2}, "__len__ and __getitem__"),
        (numbers(3), {"batch_size": 0}, "batch_size must be a positive integer"),
        (numbers(3), {"batch_size": 2, "seed": -1}, "seed must be an integer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            dpar.create_loader(dataset, comm, **options)
    if comm.rank == 1:
        with pytest.raises(TypeError, match=r"cannot make an empty object.*drop_last=True"):
            list(dpar.create_loader([0], comm, 2, collate_fn=lambda samples: object()))


test_case, test_case_on_gpu = suite.tests()
