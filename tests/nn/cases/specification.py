"""The fast reducers against the naive one, on random passes that differ between the ranks."""

import copy
import random
from contextlib import nullcontext

import torch
from torch import nn

import dpar
from dpar.sync.naive import NaiveReducer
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
