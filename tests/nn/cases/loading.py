"""The loader and the optimizer together."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

import dpar
from dpar import MismatchError
from tests.support import oracle
from tests.support.oracle import ONCE, Parallel, Topic, mlp, normed_mlp, sgd

topic = Topic()


@topic.case(only=["shm", "mpi"])
def training_on_a_loader_equals_plain_pytorch(comm):
    def program(job):
        x, y = torch.randn(10, 4, dtype=torch.float64), torch.randint(3, (10,))
        model = job.place(normed_mlp())
        optimizer = job.wrap(sgd(model), model)
        batches = list(zip(x.to(job.device).split(4), y.to(job.device).split(4), strict=True))
        if isinstance(job, Parallel):
            batches = dpar.create_loader(list(zip(x, y, strict=True)), comm, 4)
        for _ in range(2):
            for inputs, labels in batches:
                optimizer.zero_grad()
                job.loss(model(inputs), labels).backward()
                optimizer.step()
        return model

    oracle.assert_exact(comm, program)


@topic.case(**oracle.EVERYWHERE)
def a_borrowed_sample_counts_for_nothing(comm):
    """The loop in docs/api.md. The last batch has two samples."""

    def program(job):
        x, y = torch.randn(10, 4, dtype=torch.float64), torch.randint(3, (10,))
        model = job.place(normed_mlp())
        optimizer = job.wrap(sgd(model), model)
        pairs = zip(x.to(job.device).split(4), y.to(job.device).split(4), strict=True)
        steps = [[(pair, len(pair[1]))] for pair in pairs]
        if isinstance(job, Parallel):
            steps = dpar.create_loader(TensorDataset(x, y), comm, 4).steps()
        for [((inputs, labels), samples)] in steps:
            assert len(labels) == max(1, samples)
            optimizer.zero_grad()
            with dpar.excluded_from_batchnorm(comm, samples == 0):
                total = torch.nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
            job.mean(total * (samples > 0), samples).backward()
            optimizer.step()
        return model

    oracle.assert_exact(comm, program)


def train_on(comm, loader, before_backward=lambda: None):
    job = Parallel(comm)
    model = job.place(mlp(), torch.float32)
    optimizer = job.wrap(sgd(model))
    for (x,) in loader:
        before_backward()
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    return model


@topic.case(**ONCE)
def ranks_with_different_shuffles_show_both_sides(comm):
    dataset = TensorDataset(torch.randn(8, 4))
    with pytest.raises(MismatchError, match=r"rank 0 on .*seed 0.*\n  rank 1 on .*seed 1"):
        train_on(comm, dpar.create_loader(dataset, comm, 4, shuffle=True, seed=comm.rank))


@topic.case(**ONCE)
def ranks_with_different_random_splits_are_stopped(comm):
    dataset = TensorDataset(torch.randn(20, 4))
    torch.manual_seed(comm.rank)
    with pytest.raises(MismatchError):
        train_on(comm, dpar.create_loader(random_split(dataset, [16, 4])[0], comm, 4))


@topic.case(**ONCE)
def ranks_with_other_values_are_stopped_before_their_first_update(comm):
    model = nn.Linear(4, 2).to(comm.device)
    optimizer = dpar.create_multi_node_optimizer(sgd(model), comm, drift_every_steps=0)
    before = model.weight.detach().clone()
    with pytest.raises(MismatchError, match="sort files and classes"):
        for (x,) in dpar.create_loader(TensorDataset(torch.ones(8, 4) * comm.rank), comm, 4):
            model(x).sum().backward()
            optimizer.step()
    assert torch.equal(model.weight, before)


@topic.case(**ONCE)
def one_rank_may_read_another_loader_in_mid_step(comm):
    training, other = (dpar.create_loader(TensorDataset(torch.ones(8, 4)), comm, 4) for _ in "ab")

    @torch.no_grad()
    def preview():
        if comm.rank == 0:
            list(other)

    oracle.assert_identical_on_all_ranks(comm, train_on(comm, training, preview))
