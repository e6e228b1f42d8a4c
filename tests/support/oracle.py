"""Runs one training program twice, in plain PyTorch on the whole batch and in dpar, and compares.

def program(job):
    model = job.place(mlp())
    job.train(model, job.wrap(sgd(model), model))
    return model

assert_exact(comm, program)
"""

import re
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import dpar
from dpar.nn.batch_norm_function import Layers
from dpar.optim.drift import Replicas
from dpar.sync.reducer import Reducer
from tests.support.suite import Suite

TOLERANCE = 1e-9
OVERLAPPING = ["mpi", "two hosts"]
# Streaming through shared memory, and on a GPU, packing into a flat buffer.
FEW = {"ranks": [3], "only": ["shm"]}
EVERYWHERE = {"ranks": [1, 2, 3, 4]}
ONCE = {"ranks": [2], "only": ["shm"]}


class Topic(Suite):
    """Cases that share a launch with other topics, and leave nothing behind for the next case."""

    def __init__(self, path=None):
        super().__init__(path)

    def case(self, function=None, **options):
        if function is None:
            return lambda function: self.case(function, **options)

        def isolated(comm, *values):
            comm._group._shared.pop(Reducer, None)
            comm._group.shared(Layers).may_get_gathered_rows = False
            comm._group._early_buckets = comm._group._step_key = None
            comm._group.schedule.forget()
            comm._group.shared(Replicas).checks.clear()
            function(comm, *values)

        isolated.__name__ = function.__name__
        if "ranks" not in options and "only" not in options:
            # Every rank count and both back ends, at half the cost of all their combinations.
            isolated.__name__ += " over mpi and nccl"
            super().case(isolated, ranks=[3], only=["mpi"], **options)
            isolated.__name__ = function.__name__
            options.update(ranks=[1, 2, 4], only=["shm"])
        super().case(isolated, **options)
        return function


def suite_of(path, *modules):
    suite = Suite(path)
    for module in modules:
        topic = module.__name__.rpartition(".")[2]
        suite.cases.update({f"{topic}.{name}": case for name, case in module.topic.cases.items()})
    return suite


class Plain:
    """One process with the whole batch. Nothing here calls dpar."""

    rank, size = 0, 1

    def __init__(self, device):
        self.device = device

    def place(self, model, dtype=torch.float64):
        return model.to(self.device, dtype)

    def wrap(self, optimizer, model=None):
        optimizer.no_sync = nullcontext
        return optimizer

    def mean(self, total, count):
        return total / count

    def cat(self, rows):
        return rows

    def counts(self, samples, step):
        """In turn: one sample on each rank but the first, an empty first rank, and even shares."""
        if step % 3 == 0 or self.size == 1:
            return [samples - self.size + 1] + [1] * (self.size - 1)
        ranks = self.size - (step % 3 == 1)
        even = [len(part) for part in torch.arange(samples).tensor_split(ranks)]
        return [0] * (self.size - ranks) + even

    def mine(self, tensor, step=0):
        return tensor.split(self.counts(len(tensor), step))[self.rank].to(self.device)

    def batches(self, steps=3, shape=(4,), dtype=torch.float64, samples=8):
        """Inputs, and labels of which only the first sample's is 0."""
        generator = torch.Generator().manual_seed(1)
        for step in range(steps):
            x = torch.randn(samples, *shape, generator=generator).to(dtype)
            y = torch.randint(1, 3, (samples,), generator=generator)
            y[0] = 0
            yield self.mine(x, step), self.mine(y, step)

    def loss(self, logits, y):
        return self.mean(F.cross_entropy(logits, y, reduction="sum"), len(y))

    def train(self, model, optimizer, steps=3, **options):
        for x, y in self.batches(steps, **options):
            optimizer.zero_grad()
            self.loss(model(x), y).backward()
            optimizer.step()


class Parallel(Plain):
    def __init__(self, comm, **options):
        self.comm, self.options = comm, options
        self.rank, self.size, self.device = comm.rank, comm.size, comm.device

    def place(self, model, dtype=torch.float64):
        return dpar.convert_batchnorm(super().place(model, dtype), self.comm)

    def wrap(self, optimizer, model=None):
        return dpar.create_multi_node_optimizer(optimizer, self.comm, model=model, **self.options)

    def mean(self, total, count):
        return dpar.global_mean(total, count, self.comm)

    def cat(self, rows):
        return dpar.global_cat(rows, self.comm)


def mlp(*middle, bias=True):
    return nn.Sequential(nn.Linear(4, 6, bias), *middle, nn.Tanh(), nn.Linear(6, 3, bias))


def normed_mlp():
    return mlp(nn.BatchNorm1d(6), bias=False)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def values_of(result, path="result"):
    """Every tensor in a program's result by name. A model gives its state and its gradients."""
    if isinstance(result, nn.Module):
        gradients = {f"{name}.grad": each.grad for name, each in result.named_parameters()}
        result = {**result.state_dict(), **gradients}
    if isinstance(result, list | tuple):
        result = dict(enumerate(result))
    if isinstance(result, dict):
        parts = (values_of(value, f"{path}.{key}") for key, value in result.items())
        return {name: value for part in parts for name, value in part.items()}
    if result is None:
        return {path: None}
    if not isinstance(result, torch.Tensor):
        result = torch.tensor(result, dtype=torch.float64)
    return {path: result.detach().to_dense().cpu()}


def bits_of(result):
    return {
        name: None if value is None else bytes(value.flatten().clone().view(torch.uint8).numpy())
        for name, value in values_of(result).items()
    }


def assert_close(actual, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(values_of(actual), values_of(expected), rtol=0, atol=tolerance)


def assert_identical_on_all_ranks(comm, result):
    first, *others = comm.allgather_object(bits_of(result))
    drifted = [name for name in first if any(other[name] != first[name] for other in others)]
    assert not drifted, f"the ranks differ in {drifted}"


def run_both(comm, program, **options):
    results = []
    for job in (Parallel(comm, **options), Plain(comm.device)):
        torch.manual_seed(0)
        results.append(program(job))
    return results


def assert_exact(comm, program, **options):
    actual, expected = run_both(comm, program, **options)
    assert_identical_on_all_ranks(comm, actual)
    assert_close(actual, expected)
    return actual


def exact(program):
    """Turns a program into a case."""

    def case(comm, *values):
        assert_exact(comm, lambda job: program(job, *values))

    case.__name__, case.program = program.__name__, program
    return case


@contextmanager
def collectives_of(comm):
    """Yields a list that collects the label of each collective."""
    labels, begin = [], comm._group.begin

    def record(label, note=0):
        labels.append(label)
        return begin(label, note)

    with mock.patch.object(comm._group, "begin", record):
        yield labels


@contextmanager
def warnings_of(*patterns):
    """Fails unless this rank's UserWarnings match `patterns`, one each and in order."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught
    texts = [str(each.message) for each in caught if each.category is UserWarning]
    assert len(texts) == len(patterns) and all(map(re.search, patterns, texts)), texts


def a_bucket_for_each_tensor(spare_bytes=1024, **others):
    """Treats a small model as a large one. On a GPU, two buckets then fit into the flat buffer."""
    sizes = {"HOST_BUCKET_BYTES": 8, "GPU_BUCKET_BYTES": 8, "SPARE_BYTES": spare_bytes}
    return mock.patch.multiple("dpar.sync.sizes", **sizes | others)


@contextmanager
def with_logical_ranks(comm, count):
    """The same ranks, as `create_communicator(logical_ranks=count)` would give them."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        with mock.patch.object(comm._group, "logical_ranks", count):
            twin = comm.split(0)
        yield twin
        twin.close()
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
