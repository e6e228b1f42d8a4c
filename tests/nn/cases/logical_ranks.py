"""Logical ranks: the same bits on any number of ranks, and one process's result up to rounding."""

import copy
import gc
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

import dpar
from dpar import JobError
from dpar.communicator import group_of
from dpar.nn.logical.exchange import RootExchange
from tests.support.oracle import (
    FEW,
    ONCE,
    Topic,
    assert_close,
    assert_identical_on_all_ranks,
    bits_of,
    mlp,
    sgd,
    with_logical_ranks,
)

topic = Topic()
BATCH = 20


class Samples(Dataset):
    """The last batch is so short that some ranks get no part of it."""

    def __init__(self, dtype=torch.float32, noise=0.1, count=2 * BATCH + 4):
        generator = torch.Generator().manual_seed(1)
        self.x = torch.randn(count, 4, generator=generator).to(dtype)
        self.y, self.noise = torch.randint(3, (count,), generator=generator), noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(4).to(self.x), self.y[index]


class Awkward(nn.Module):
    """Every generator, every kind of buffer, a rarely used layer and tensors of odd sizes."""

    def __init__(self):
        super().__init__()
        self.body = mlp(nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 333), nn.Linear(333, 6))
        self.rare, self.unused = nn.Linear(4, 3), nn.Linear(2, 2)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("table", torch.arange(4.0).expand(3, 4))

    def forward(self, x):
        self.level = 0.9 * self.level + 0.1 * x.mean()
        output = self.body(x * (1 + random.random() * np.random.random()) - self.level)
        return output + self.rare(x) if random.random() < 0.2 else output


def train(comm, model, data, *, optimizer=None, clip=None, autocast=False, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    dpar.create_multi_node_optimizer(optimizer, comm, model=model, **options)
    device, sums = torch.device(comm.device).type, []
    for parts in dpar.create_loader(data, comm, BATCH, shuffle=True):
        optimizer.zero_grad()
        for x, y in parts:
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                total = F.cross_entropy(model(x), y, reduction="sum")
            dpar.global_mean(total, len(y), comm).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        sums.append(parts.sums)
    return model, sums, optimizer.state_dict()["state"]


def assert_one_ranks_bits(comm, count, program):
    with with_logical_ranks(comm, count) as ranks, ranks.split(comm.rank) as alone:
        results = []
        for each in (ranks, alone):
            torch.manual_seed(0)
            results.append(bits_of(program(each)))
    many, one = results
    assert many.keys() == one.keys() and [name for name in one if many[name] != one[name]] == []


SETTINGS = {
    "4 parts": (4, {}),
    "7 parts, clipped and sharded": (7, {"clip": 0.1, "shard": True}),
    "10 parts in mixed precision": (10, {"autocast": True}),
}


@topic.case(ranks=[2, 3, 4], each=SETTINGS)
def any_number_of_ranks_gives_the_same_bits(comm, name):
    count, options = SETTINGS[name]
    assert_one_ranks_bits(
        comm, count, lambda each: train(each, Awkward().to(each.device), Samples(), **options)
    )


@topic.case(ranks=[3], only=["shm", "mpi"])
def so_do_half_precision_weights_and_a_model_of_several_windows(comm):
    def program(each):
        model = mlp(nn.Linear(6, 400), nn.Linear(400, 400), nn.Linear(400, 6))
        model[2].weight.data = model[2].weight.data.T.contiguous().T
        return train(each, model.to(each.device, torch.bfloat16), Samples(torch.bfloat16))

    with mock.patch("dpar.nn.logical.exchange._WINDOW_BYTES", 512 << 10):
        assert_one_ranks_bits(comm, 7, program)


@topic.case(ranks=[1, 3], only=["shm", "mpi"], each=["samples", "tokens"])
def the_gradient_is_one_processs(comm, counted):
    def loss(model, x, y):
        weights = (y > 0) * y if counted == "tokens" else torch.ones_like(y)
        x = x + (model.one[None] + model.other[None])  # Their gradients share memory.
        return (F.cross_entropy(model(x), y, reduction="none") * weights).sum(), weights.sum()

    def penalty(model):
        return model[0].weight.square().sum()

    data, model = Samples(torch.float64, noise=0), mlp()
    model.one, model.other = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))
    plain = copy.deepcopy(model.to(comm.device, torch.float64))
    plain.one.grad = torch.zeros_like(plain.one)  # Or torch too would add a second batch twice.
    with with_logical_ranks(comm, 7) as ranks:
        optimizer = dpar.create_multi_node_optimizer(sgd(model), ranks, model=model)
        batches = zip(data.x.split(BATCH), data.y.split(BATCH), strict=True)
        for parts, whole in zip(dpar.create_loader(data, ranks, BATCH), batches, strict=True):
            for x, y in parts:  # Without zero_grad(), so the batches' gradients add up.
                mean = dpar.global_mean(*loss(model, x, y), ranks)
                (mean / 2 + (penalty(model) if counted == "samples" else 0)).backward()
                dpar.global_mean(mean, 1, ranks)  # As for a log, which must change nothing.
            if counted == "tokens":
                penalty(model).backward()
            total, count = loss(plain, *(each.to(comm.device) for each in whole))
            (total / count / 2 + penalty(plain)).backward()
            assert_close([model, parts.sums[0]], [plain, (total, count.double())])
            assert parts.samples == len(whole[1])
        del optimizer


@topic.case(**FEW)
def running_statistics_are_the_mean_of_the_parts(comm):
    data, norm = Samples(torch.float64, 0, count=11), nn.BatchNorm1d(4)
    norm.register_buffer("least", torch.tensor(torch.inf))
    norm.to(comm.device, torch.float64)
    with with_logical_ranks(comm, 3) as ranks:
        optimizer = dpar.create_multi_node_optimizer(sgd(norm), ranks, model=norm)
        for x, _ in next(iter(dpar.create_loader(data, ranks, 11))):
            assert not norm.running_mean.any()
            norm(x)
            norm.least.copy_(norm.least.minimum(x.min()))
        optimizer.check_drift()
    variance = sum(len(part) * part.var(0) for part in data.x.split(4)) / 11
    expected = [0.1 * data.x.mean(0), 0.9 + 0.1 * variance, torch.tensor(1)]
    expected.append(sum(len(part) * part.min() for part in data.x.split(4)) / 11)
    assert_close(list(norm.buffers()), expected)


@topic.case(**FEW)
def each_part_of_each_step_has_its_own_stream_and_the_programs_is_left_alone(comm):
    def draws(seed):
        loader = dpar.create_loader(Samples(), ranks, BATCH, seed=seed)
        mine = [
            (torch.rand((), device=comm.device).item(), np.random.random(), random.random())
            for _ in range(2)
            for parts in loader
            for _ in itertools.chain(parts, parts)
        ]
        return [draw for rank in ranks.allgather_object(mine) for part in rank for draw in part]

    before = torch.get_rng_state()
    with with_logical_ranks(comm, 5) as ranks:
        first, again, other = draws(0), draws(0), draws(1)
    assert first == again and len({*first, *other}) == 2 * 2 * 2 * 3 * (5 + 5 + 1)
    assert torch.equal(before, torch.get_rng_state())


@topic.case(ranks=[2, 4], only=["shm"], gpu=False)
def a_rank_sends_one_root_if_its_parts_are_a_power_of_two(comm):
    for count in (4, 16):
        model, run = mlp(), RootExchange.run
        with (
            with_logical_ranks(comm, count) as ranks,
            mock.patch.object(RootExchange, "run", autospec=True, side_effect=run) as sent,
        ):
            assert_identical_on_all_ranks(comm, train(ranks, model, Samples(count=BATCH)))
        assert {len(call.args[2]) for call in sent.call_args_list} == {1}


@topic.case(**FEW, gpu=False)
def ranks_may_free_a_dropped_model_at_different_times(comm):
    def program(each):
        dropped = train(each, Awkward(), Samples(count=BATCH))[0]
        dropped = dropped if each.rank == 1 else None
        gc.collect()
        return train(each, Awkward(), Samples())

    assert_one_ranks_bits(comm, 4, program)


@topic.case(**ONCE, gpu=False)
def a_loss_may_weight_its_means_in_any_way(comm):
    with with_logical_ranks(comm, 4) as ranks:
        optimizer = dpar.create_multi_node_optimizer(sgd(model := mlp()), ranks, model=model)
        data, plain = Samples(noise=0, count=BATCH), copy.deepcopy(model)

        def loss(means, learned):
            return learned.exp() * means[0] + learned + torch.ones(3) @ means / 2

        for x, _ in next(iter(dpar.create_loader(data, ranks, BATCH))):
            loss(dpar.global_mean(model(x).sum(0), len(x), ranks), model[0].bias[0]).backward()
        loss(plain(data.x).mean(0), plain[0].bias[0]).backward()
        assert_close(model, plain, 1e-5)
        optimizer.step()


LATE_LOSSES = {
    "a term beside": (lambda mean, term, _: (mean + term).backward(), "a term outside"),
    "a pass of its own": (lambda mean, term, _: [mean.backward(), term.backward()], "term outside"),
    "two roots": (lambda mean, term, _: torch.autograd.backward([mean, term]), "a term outside"),
    "a function beside": (lambda mean, *_: (mean + mean.sqrt()).backward(), "a weighted sum"),
    "a mean of a mean": (lambda mean, _, again: (mean + again(mean)).backward(), "a weighted sum"),
}


@topic.case(**ONCE, gpu=False)
def a_loss_is_refused_on_all_ranks_in_whichever_step_it_goes_wrong(comm):
    for backward, message in LATE_LOSSES.values():
        with with_logical_ranks(comm, 4) as ranks:
            optimizer = dpar.create_multi_node_optimizer(sgd(model := mlp()), ranks, model=model)
            parts = next(iter(dpar.create_loader(Samples(), ranks, BATCH)))

            def per_token(total, ranks=ranks):
                return dpar.global_mean(total.square().sum(), 50, ranks)

            for _ in range(6):
                for x, _ in parts:
                    per_token(model(x)).backward()
            with pytest.raises(JobError, match=message):
                for x, _ in parts:
                    if comm.rank or "outside" not in message:
                        backward(per_token(model(x)), model[0].bias.square().sum(), per_token)
            optimizer.zero_grad()


@topic.case(**ONCE, gpu=False)
def a_gradient_penalty_may_go_into_a_total_of_tokens(comm):
    def total(model, x):
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return model(x).sum() + slope.square().sum()

    data, plain = Samples(torch.float64, 0, BATCH), copy.deepcopy(model := mlp().double())
    with with_logical_ranks(comm, 4) as ranks:
        optimizer = dpar.create_multi_node_optimizer(sgd(model), ranks, model=model)
        for x, _ in next(iter(dpar.create_loader(data, ranks, BATCH))):
            dpar.global_mean(total(model, x), 3 * len(x), ranks).backward()
        (total(plain, data.x) / (3 * BATCH)).backward()
        assert_close(model, plain)
        del optimizer


@topic.case(**ONCE, gpu=False)
def a_buffer_that_is_not_merged_is_an_error_unless_it_is_local(comm):
    def with_a_sum(persistent):
        model = mlp()
        model.register_buffer("seen", torch.zeros(()), persistent=persistent)
        model.register_forward_hook(lambda self, x, y: y + 0 * self.seen.add_(x[0].sum()))
        return model

    with with_logical_ranks(comm, 4) as ranks:
        with pytest.raises(
            dpar.MismatchError, match=r"(?s)seen has checksum.*logical_ranks merges"
        ):
            train(ranks, with_a_sum(False), Samples())
        model = train(ranks, with_a_sum(True), Samples(), local_buffers=["seen"])[0]
        assert len(set(comm.allgather_object(model.seen.item()))) == 2


def _square_root(comm, model, optimizer, parts, x):
    dpar.global_mean(model(x).square().sum(), len(x), comm).sqrt().backward()


def _term_beside_tokens(comm, model, optimizer, parts, x):
    (dpar.global_mean(model(x).sum(), 3, comm) + model[0].bias.square().sum()).backward()


def _parameter_as_a_loss(comm, model, optimizer, parts, x):
    dpar.global_mean(model(x).sum(), 3, comm).backward()
    model[0].bias.backward(torch.ones_like(model[0].bias))


def _left_early(comm, model, optimizer, parts):
    next(iter(parts))
    optimizer.step()


def _outside_the_loop(comm, model, optimizer, parts):
    for x, _ in list(parts):
        model(x).mean().backward()
    optimizer.step()


def _late_backward(comm, model, optimizer, parts):
    sum([dpar.global_mean(model(x).sum(), 1, comm) for x, _ in parts]).backward()


def _two_counts(comm, model, optimizer, parts):
    for x, _ in parts:
        sum(dpar.global_mean(model(x).sum(), count, comm) for count in (1, 2)).backward()


def _large_buffer(comm, model, optimizer, parts):
    model.register_buffer("queue", torch.zeros(1 << 17))
    for _ in parts:
        model.queue.add_(1)


def _inside(action):
    def loop(comm, model, optimizer, parts):
        for x, _ in parts:
            action(comm, model, optimizer, parts, x)

    return loop


def _synchronised(comm, model, optimizer, parts, x):
    dpar.MultiNodeBatchNormalization(4, comm, device=comm.device)(x)


def _sparse(comm, model, optimizer, parts, x):
    F.embedding(torch.tensor([0]), model[0].weight, sparse=True).sum().backward()


MISUSE = {
    r"call backward\(\) in the loop": _late_backward,
    "a weighted sum of": _inside(_square_root),
    "a term outside global_mean": _inside(_term_beside_tokens),
    "rescales the whole gradient": _inside(_parameter_as_a_loss),
    "run to its end": _left_early,
    "were not summed": _outside_the_loop,
    "must have the same count": _two_counts,
    "changed the buffer queue": _large_buffer,
    "belongs to no part": lambda c, m, *_: dpar.global_mean(m[0].bias.sum(), 1, c),
    r"step\(\) after it": _inside(lambda c, m, optimizer, *_: optimizer.step()),
    r"zero_grad\(\) before": _inside(lambda c, m, optimizer, *_: optimizer.zero_grad()),
    "global_cat cannot run": _inside(lambda c, m, o, p, x: dpar.global_cat(x, c)),
    "barrier cannot run": _inside(lambda comm, *_: comm.barrier()),
    "before you begin another": _inside(lambda c, m, o, parts, x: list(parts)),
    "needs all the parts of a batch at once": _inside(_synchronised),
    "dense gradients": _inside(_sparse),
}


@topic.case(ranks=[1, 2], only=["shm"], gpu=False)
def only_a_missing_inner_loop_gets_the_hint_to_add_one(comm):
    for count in (2, 6):
        with with_logical_ranks(comm, count) as ranks:
            loader, status_record = (
                dpar.create_loader(Samples(), ranks, BATCH),
                group_of(ranks).status_record,
            )
            assert not any(status_record.hint for _ in itertools.islice(next(iter(loader)), 1))
            with pytest.raises(ValueError, match="values to unpack"):
                _, _, _, _ = next(iter(loader))
            assert "for parts in loader" in status_record.hint


@topic.case(ranks=[1, 2], only=["shm"], gpu=False)
def what_cannot_give_the_same_bits_is_refused(comm):
    for message, misuse in MISUSE.items():
        with with_logical_ranks(comm, 4) as ranks:
            optimizer = dpar.create_multi_node_optimizer(sgd(model := mlp()), ranks, model=model)
            parts = next(iter(dpar.create_loader(Samples(), ranks, BATCH)))
            with pytest.raises(JobError, match=message):
                misuse(ranks, model, optimizer, parts)
            optimizer.zero_grad()


@topic.case(**ONCE, gpu=False)
def wrong_settings_are_named(comm):
    model = mlp()
    with with_logical_ranks(comm, 4) as ranks:
        with pytest.raises(JobError, match="gathered rows belong to no part"):
            ranks.allgather(model[0].bias).sum().backward()
        with pytest.raises(ValueError, match="pass model="):
            dpar.create_multi_node_optimizer(sgd(model), ranks)
        with pytest.raises(ValueError, match="leave out wire_dtype"):
            dpar.create_multi_node_optimizer(sgd(model), ranks, model=model, wire_dtype="bf16")
        with pytest.raises(dpar.InputError, match="saved with logical_ranks=2 but now has 4"):
            loader = dpar.create_loader(Samples(), ranks, BATCH)
            loader.load_state_dict({**loader.state_dict(), "logical_ranks": 2})
    with pytest.raises(dpar.InputError, match="1 of the 2 ranks would have no work"):
        dpar.create_communicator(mpi_comm=comm._group.mpi, logical_ranks=1)
    for wrong in (0, True, 2.0):
        with pytest.raises(ValueError, match="must be a positive integer"):
            dpar.create_communicator(logical_ranks=wrong)
