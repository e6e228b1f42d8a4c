"""Wrapping makes the ranks equal to rank 0, or says how they differ."""

import pytest
import torch
from torch import nn

import dpar
from dpar import MismatchError
from tests.nn.cases import loops
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Plain, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()


@topic.case
@exact
def ranks_start_from_rank_0s_parameters_and_buffers(job):
    torch.manual_seed(job.rank)
    model = job.place(normed_mlp())
    model[1].running_mean.normal_()
    model[1].num_batches_tracked += job.rank
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.rand(9, device=job.device) > 0.5)
    model.register_buffer("expanded", torch.randn(1, 3, device=job.device).expand(2, 3))
    job.train(model, job.wrap(sgd(model[1:]), model), 1)
    return model


@topic.case(**ONCE, each=loops.OPTIMIZERS)
@exact
def existing_optimizer_state_is_kept(job, name):
    model = job.place(mlp(bias=False))
    optimizer = loops.make_optimizer(name, model)
    loops.train_by_closure(Plain(job.device), model, optimizer, 2)
    assert job.wrap(optimizer) is optimizer
    loops.train_by_closure(job, model, optimizer, 2)
    return model


@topic.case
@exact
def state_that_only_rank_0_has_reaches_the_others(job):
    model = job.place(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    if job.rank == 0:
        optimizer.param_groups[0]["lr"] = 0.05
        Plain(job.device).train(model, optimizer, 2)
    job.train(model, job.wrap(optimizer), 2)
    return model


@topic.case(**FEW)
def wrapping_leaves_the_random_generators_alone(comm):
    model, job = normed_mlp(), Parallel(comm, shard=True)
    before = torch.manual_seed(comm.rank).get_state()
    job.train(job.place(model), job.wrap(sgd(model), model))
    assert torch.equal(torch.get_rng_state(), before)


DIFFERENCES = {
    "shape": (lambda: nn.Linear(4, 2), r"weight is torch.float32\[3, 4\]", r"float32\[2, 4\]"),
    "dtype": (lambda: nn.Linear(4, 3).double(), "weight is torch.float32", "torch.float64"),
    "length": (lambda: nn.Linear(4, 3, bias=False), "bias is", "nothing more"),
    "name": (lambda: nn.Sequential(nn.Linear(4, 3)), "weight is", r"0\.weight is"),
}


def both_sides(subject, first, second):
    return rf"disagree on {subject}:\n  rank 0 on .*: {first}.*\n  rank 1 on [^,]*: .*{second}"


@topic.case(**FEW, each=DIFFERENCES)
def different_models_show_both_sides(comm, kind):
    odd_model, *sides = DIFFERENCES[kind]
    model = (odd_model() if comm.rank == 1 else nn.Linear(4, 3)).to(comm.device)
    with pytest.raises(MismatchError, match=both_sides("the model", *sides)):
        Parallel(comm).wrap(sgd(model), model)


@topic.case(**FEW)
def different_settings_show_both_sides(comm):
    optimizer = torch.optim.SGD(mlp().parameters(), lr=0.2 if comm.rank == 1 else 0.1)
    with pytest.raises(MismatchError, match=both_sides("the optimizer", "lr is 0.1", "lr is 0.2")):
        Parallel(comm).wrap(optimizer)


@topic.case(**FEW)
def a_cast_on_one_rank_after_wrapping_shows_both_sides(comm):
    model = nn.Linear(4, 3, device=comm.device)
    Parallel(comm).wrap(sgd(model), model)
    model.to(torch.float64 if comm.rank == 1 else torch.float32)
    sides = both_sides("the model", "weight is torch.float32", "weight is torch.float64")
    with pytest.raises(MismatchError, match=sides):
        model.weight.sum().backward()


@topic.case(ranks=[1, 2], only=["shm"])
def misuse_is_named(comm):
    wrapped = Parallel(comm).wrap(sgd(mlp()))
    for optimizer, options, text in [
        (mlp(), {}, "expected a torch.optim.Optimizer, not Sequential"),
        (wrapped, {}, "already wrapped"),
        (sgd(mlp()), {"shard": "rows"}, "shard must be"),
        (sgd(mlp()), {"wire_dtype": "int8"}, "wire_dtype must be"),
        (torch.optim.LBFGS(mlp().parameters()), {"double_buffering": True}, "LBFGS needs current"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            dpar.create_multi_node_optimizer(optimizer, comm, **options)


@topic.case(**ONCE)
def the_oracle_notices_an_unwrapped_optimizer(comm):
    def program(job):
        model = job.place(mlp())
        job.train(model, sgd(model))
        return model

    with pytest.raises(AssertionError, match="the ranks differ"):
        oracle.assert_exact(comm, program)
    with pytest.raises(AssertionError, match="not close"):
        oracle.assert_close(*oracle.run_both(comm, program))
