"""Each rank draws its own random numbers once training starts, and only then."""

import random
import tempfile

import numpy as np
import torch
from torch import nn

import dpar
from tests.support.oracle import FEW, ONCE, Topic, assert_identical_on_all_ranks, sgd

topic = Topic()


def job(comm, seed=0, optimizer=sgd):
    torch.manual_seed(seed)
    model = nn.Linear(2, 2).to(comm.device)
    wrapped = dpar.create_multi_node_optimizer(optimizer(model), comm, model=model)
    return model, wrapped, dpar.create_loader(torch.ones(12, 2), comm, 4)


def draw(comm):
    return *torch.rand(2).tolist(), *torch.rand(2, device=comm.device).tolist()


def train(comm, model, optimizer, batches):
    """What each step drew before its forward pass."""
    draws = []
    for x in batches:
        draws.append(draw(comm))
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return draws


def are_all_different(comm, draws):
    values = np.ravel(comm.allgather_object(draws))
    return len(set(values)) == len(values)


def are_alike(comm, value):
    return len(set(comm.allgather_object(value))) == 1


@topic.case(**FEW)
def streams_part_with_the_first_batch_and_follow_from_the_seed(comm):
    def run(seed):
        model, optimizer, loader = job(comm, seed)
        np.random.seed(0), random.seed(0)
        if comm.rank == 1:
            next(iter(loader))
        next(iter(loader))
        with torch.no_grad():
            list(loader)
        assert are_alike(comm, draw(comm))
        draws = train(comm, model, optimizer, loader)
        assert are_alike(comm, (np.random.rand(), random.random()))
        torch.manual_seed(seed + 100)  # As for each epoch.
        return draws + train(comm, model, optimizer, loader)

    assert run(0) == run(0)
    assert are_all_different(comm, run(0) + run(1))


@topic.case(**ONCE)
def streams_part_without_dpars_loader(comm):
    model, optimizer, _ = job(comm)
    batches = torch.ones(3, 1, 2, device=comm.device)
    optimizer.zero_grad()
    assert are_all_different(comm, train(comm, model, optimizer, batches))
    torch.manual_seed(1)
    assert are_all_different(comm, train(comm, model, optimizer, batches)[1:])


@topic.case(**ONCE)
def seeds_of_the_ranks_own_are_kept(comm):
    model, optimizer, loader = job(comm, comm.rank)
    with torch.random.fork_rng([] if comm.device == "cpu" else [comm.device]):
        expected = [draw(comm) for _ in range(3)]
    assert train(comm, model, optimizer, loader) == expected


@topic.case(**ONCE, each=["alike", "unseeded"])
def streams_go_on_after_a_resume_if_they_began(comm, how):
    def seed(attempt):
        return 0 if how == "alike" else 10 * attempt + comm.rank

    with tempfile.TemporaryDirectory() as own:
        with dpar.Checkpointer(comm.broadcast_object(own), comm) as checkpointer:
            model, optimizer, loader = job(comm, seed(0))
            train(comm, model, optimizer, loader)
            checkpointer.save(3, loader=loader)
            expected = train(comm, model, optimizer, loader)
            model, optimizer, loader = job(comm, seed(1))
            checkpointer.restore(loader=loader)
            assert train(comm, model, optimizer, loader) == expected
        comm.barrier()


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.noise = torch.randn_like(parameter)
            parameter.add_(self.noise)


@topic.case(**ONCE)
def an_optimizer_that_draws_gets_the_same_numbers_on_every_rank(comm):
    def build():
        return job(comm, optimizer=lambda model: Langevin(model.parameters(), 0.1))

    model, optimizer, loader = build()
    assert are_all_different(comm, train(comm, model, optimizer, loader))
    state, earlier = optimizer.state_dict(), optimizer.noise
    train(comm, model, optimizer, loader)
    assert_identical_on_all_ranks(comm, model)
    assert not torch.equal(optimizer.noise, earlier)
    model, resumed, loader = build()
    resumed.load_state_dict(state)
    train(comm, model, resumed, loader)
    assert torch.equal(resumed.noise, optimizer.noise)
