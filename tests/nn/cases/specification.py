"""The fast reducers against the naive one, on random passes that differ between the ranks."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpar
from dpar.sync.naive import NaiveReducer
from tests.nn.cases import sharded_gradients
from tests.support import oracle
from tests.support.oracle import Topic

topic = Topic()

_STEPS = 12
# How far two orders of one sum can round apart.
_TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.bfloat16: 2**-6}


def random_parameters(comm):
    shapes = [(), (0,), (3,), (5, 2), (2, 3, 2, 2), (70,)]
    tensors = [
        torch.randn(shape).to(comm.device, dtype) for dtype in _TOLERANCES for shape in shapes
    ]
    tensors[3] = tensors[3].T
    return nn.ParameterList(tensors)


def backward(parameters, rank, step, number):
    """Reaches all the parameters in some steps, and in the others a choice of this rank's own."""
    choose = random.Random(f"{rank} {step} {number}")
    reached = list(parameters)
    if step % 6 > 2:
        reached = choose.sample(reached, choose.randint(1, len(reached)))
    sum((each * choose.uniform(-1, 1)).square().sum().double() for each in reached).backward()


def assert_same_gradients(fast, naive):
    for actual, expected in zip(fast, naive, strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            tolerance = _TOLERANCES[expected.dtype]
            torch.testing.assert_close(actual.grad, expected.grad, rtol=tolerance, atol=0)


def compare(comm, stale):
    torch.manual_seed(0)
    fast = random_parameters(comm)
    naive = copy.deepcopy(fast)
    specification = NaiveReducer(naive, comm)
    optimizer = dpar.create_multi_node_optimizer(
        torch.optim.SGD(fast, lr=0), comm, double_buffering=stale
    )
    for step in range(_STEPS):
        passes = 2 if step in (7, 10) else 1
        for number in range(passes):
            with optimizer.no_sync() if number < passes - 1 else nullcontext():
                backward(fast, comm.rank, step, number)
            backward(naive, comm.rank, step, number)
        if stale:
            optimizer.prepare_gradients()
            specification.average_one_step_late()
        else:
            specification.average()
        assert_same_gradients(fast, naive)
        optimizer.step()
        optimizer.zero_grad()
        naive.zero_grad()
    optimizer.state_dict()  # Waits for what is still in flight.


@topic.case(only=["shm", "mpi", "two hosts"], ranks=[2, 3], each=["fresh", "stale"])
def the_fast_reducer_gives_the_naive_ones_gradients(comm, kind):
    compare(comm, kind == "stale")
    with oracle.a_bucket_for_each_tensor():
        compare(comm, kind == "stale")


SURPRISES = ["skip", "twice", "reorder", "sparse", "late", "fail", "unsynced", "by hand"]


class Script:
    """Passes through a chain of layers that mostly repeat, with a surprise on some ranks."""

    def __init__(self, comm, seed):
        self.comm, self.choose, self.has_norms = comm, random.Random(seed), seed % 2
        self.period = 3 + seed % 3  # So surprises meet plans that are new, half learned and known.

    def model(self):
        torch.manual_seed(0)
        layers = [nn.Linear(3, 3) for _ in range(4)] + [nn.Embedding(2, 3)]
        norms = [dpar.MultiNodeBatchNormalization(3, self.comm, eps=1.0) for _ in range(2)]
        return nn.ModuleList(layers + norms).to(self.comm.device, torch.float64)

    def draw(self, step):
        """This rank's surprise in this step, if it has one."""
        kind, ranks = self.choose.choice(SURPRISES), range(self.comm.size)
        chosen = self.choose.sample(ranks, self.choose.randint(1, len(ranks)))
        self.place, self.keeps_tensors = self.choose.randrange(4), self.choose.random() < 0.3
        if step % self.period or (self.has_norms and kind == "late"):
            kind = None
        is_everyones = kind in ("fail", "unsynced", "by hand")
        return kind if is_everyones or self.comm.rank in chosen else None

    def backward(self, model, step, surprise):
        generator = torch.Generator().manual_seed(100 * step + self.comm.rank)
        x = torch.randn(2, 3, generator=generator, dtype=torch.float64).to(self.comm.device)
        x, order = x.requires_grad_(), list(range(4))
        tokens = torch.tensor([0, 1], device=x.device)
        x = x + F.embedding(tokens, model[4].weight, sparse=surprise == "sparse")
        if surprise == "fail":
            x.register_hook(lambda _: 1 / 0)
        if surprise == "twice":  # Its second gradient comes long after its first.
            x = x + checkpoint(model[self.place], x, use_reentrant=True).tanh()
        for position, index in enumerate(order[::-1] if surprise == "reorder" else order):
            if not (surprise == "skip" and index == self.place):
                x = x + model[index](x).tanh()
            if self.has_norms and position % 2:
                x = model[5 + position // 2](x)
        if surprise != "late":
            x.sin().sum().backward()


def compare_surprises(comm, seed, **options):
    script = Script(comm, seed)
    fast, naive = script.model(), script.model()
    specification = NaiveReducer(naive.parameters(), comm)
    plain = torch.optim.SGD(naive.parameters(), lr=0.05)
    optimizer = torch.optim.SGD(fast.parameters(), lr=0.05)
    dpar.create_multi_node_optimizer(optimizer, comm, drift_every_steps=0, **options)
    for step in range(1, 26):
        surprise = script.draw(step)
        for model, its_optimizer in ((naive, plain), (fast, optimizer)):
            its_optimizer.zero_grad(set_to_none=not script.keeps_tensors)
            if surprise == "fail":
                with pytest.raises(ZeroDivisionError):
                    script.backward(model, step, surprise)
                its_optimizer.zero_grad()
            if surprise == "unsynced":
                with optimizer.no_sync():
                    script.backward(model, -step, None)
            script.backward(model, step, None if surprise == "fail" else surprise)
            if surprise == "by hand" and not options:
                model[script.place].bias.grad = model[script.place].bias.grad + comm.rank
            if model is naive:
                for each in model.parameters():
                    each.grad = None if each.grad is None else each.grad.to_dense()
                specification.average()
            its_optimizer.step()
        oracle.assert_close(list(fast.parameters()), list(naive.parameters()), 1e-12)
        assert [p.grad is None for p in fast.parameters()] == [
            p.grad is None for p in naive.parameters()
        ]


@topic.case(only=["mpi"], ranks=[3], each=range(8))
def a_surprise_after_repeated_passes_changes_no_result(comm, seed):
    options = {"shard": True, "shard_gradients": True} if seed % 4 > 1 else {}
    with (
        sharded_gradients.as_a_large_model(),
        oracle.a_bucket_for_each_tensor(2048 << seed // 4 % 2 * 9),
    ):
        compare_surprises(comm, seed, **options)
