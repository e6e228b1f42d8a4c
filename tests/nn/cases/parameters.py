"""Parameters that come and go, are shared, or lie oddly in memory."""

import pytest
import torch
from torch import nn

from tests.support.oracle import ONCE, Parallel, Topic, collectives_of, exact, mlp, sgd

topic = Topic()


class Branching(nn.Module):
    """`rare` serves only the samples it is told to, and `never` serves none."""

    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.never = mlp(), nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x, chosen):
        output = self.trunk(x)
        return output + self.rare(x) * chosen[:, None] if chosen.any() else output


@topic.case
@exact
def unused_on_some_ranks_or_on_all(job, set_to_none=True):
    model = job.place(Branching())
    optimizer = job.wrap(torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5))
    untouched = model.never.weight.clone()
    for step, (x, y) in enumerate(job.batches(4)):
        optimizer.zero_grad(set_to_none)
        job.loss(model(x, (y == 0) & (step != 2)), y).backward()
        assert (model.rare.weight.grad is None) == (step == 2 and set_to_none)
        optimizer.step()
    assert model.never.weight.grad is None
    assert torch.equal(model.never.weight, untouched)
    return model


@topic.case
@exact
def frozen_and_unfrozen_mid_run(job):
    model = job.place(mlp())
    model[0].requires_grad_(False)
    optimizer = job.wrap(sgd(model))
    assert not model[0].weight.requires_grad
    job.train(model, optimizer, 2)
    model[0].requires_grad_(True)
    job.train(model, optimizer, 2)
    model[2].requires_grad_(False)
    job.train(model, optimizer, 2)
    return model


@topic.case
@exact
def added_mid_run(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    job.train(model, optimizer, 2)
    torch.manual_seed(job.rank)
    model.append(job.place(nn.Linear(3, 3)))
    optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.3})
    job.train(model, optimizer, 2)
    return model


@topic.case
@exact
def tied(job):
    twice = nn.Linear(6, 6)
    model = job.place(mlp(twice, nn.Tanh(), twice, nn.Linear(6, 6)))
    model[4].weight = twice.weight
    job.train(model, job.wrap(sgd(model), model))
    return model


@topic.case
@exact
def moved_and_cast_after_wrapping(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    job.train(job.place(model), optimizer)
    return model


@topic.case
@exact
def cast_and_laid_out_again_mid_run(job):
    model = job.place(convolutions(), torch.float32)
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0))
    job.train(model, optimizer, 2, shape=(2, 3, 3), dtype=torch.float32)
    optimizer.param_groups[0]["lr"] = 0.1
    job.train(model.double(), optimizer, 2, shape=(2, 3, 3))
    job.train(model.to(memory_format=torch.channels_last), optimizer, 2, shape=(2, 3, 3))
    return model


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 3, 2), nn.Flatten())


@topic.case
@exact
def channels_last(job):
    model = job.place(convolutions()).to(memory_format=torch.channels_last)
    job.train(model, job.wrap(sgd(model)), shape=(2, 3, 3))
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    return model


@topic.case
@exact
def transposed_strided_scalar_and_empty(job):
    model = job.place(mlp())
    like = {"dtype": torch.float64, "device": job.device}
    model[0].weight = nn.Parameter(torch.randn(4, 6, **like).T)
    model[2].weight = nn.Parameter(torch.randn(3, 12, **like)[:, ::2])
    model.scale = nn.Parameter(torch.tensor(2.0, **like))
    model.nothing = nn.Parameter(torch.empty(0, 2, **like))
    job.train(lambda x: model(x) * model.scale + model.nothing.sum(), job.wrap(sgd(model)))
    return model


@topic.case
@exact
def complex_parameters(job):
    model = nn.Linear(4, 3, dtype=torch.complex128, device=job.device)
    optimizer = job.wrap(torch.optim.Adam(model.parameters(), lr=0.01))
    job.train(lambda x: model(x * (1 + 2j)).conj().abs(), optimizer)
    return model


@topic.case(each=["SparseAdam", "SGD", "Adagrad"])
@exact
def sparse_embedding_gradients(job, name):
    model = job.place(nn.Embedding(12, 3, sparse=True))
    optimizer = job.wrap(getattr(torch.optim, name)(model.parameters(), lr=0.1))
    for number, (x, y) in enumerate(job.batches(4)):
        if number != 2:  # One step adds up two passes.
            optimizer.zero_grad()
        tokens = (x.abs() * 4).long().clamp(max=11)
        (job.loss(model(tokens).sum(1), y) if len(y) else job.mean(0, 0)).backward()
        assert model.weight.grad.is_sparse
        if number != 1:
            optimizer.step()
    return model


@topic.case
@exact
def a_gradient_that_is_sparse_on_some_ranks_and_dense_on_others(job):
    model = job.place(nn.Embedding(5, 3, sparse=True))
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.1))
    for _, y in job.batches():
        optimizer.zero_grad()
        logits = model(y)
        if (y == 0).any():
            logits = logits + (y == 0)[:, None] * model.weight.sum(0)
        job.loss(logits, y).backward()
        optimizer.step()
    return model


@topic.case(each=["float16", "bfloat16"])
def half_gradients_at_both_ends_of_their_range_survive(comm, name):
    dtype = getattr(torch, name)
    limits = torch.finfo(dtype)
    extremes = [limits.max, -limits.max, limits.smallest_normal * limits.eps]
    parameter = torch.zeros(3, dtype=dtype, device=comm.device, requires_grad=True)
    optimizer = Parallel(comm).wrap(torch.optim.SGD([parameter]))
    for _ in range(2):
        optimizer.zero_grad()
        parameter.backward(parameter.new_tensor(extremes))
        assert parameter.grad.tolist() == extremes


@topic.case(**ONCE)
def lazy_parameters_are_refused(comm):
    model = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="weight is lazy; run the model once"):
        Parallel(comm).wrap(sgd(model), model)


@topic.case(**ONCE)
def a_parameter_with_no_elements_costs_no_extra_exchange(comm):
    parameters = nn.ParameterList(torch.ones(size, device=comm.device) for size in (3, 0))
    optimizer = Parallel(comm, drift_every_steps=0).wrap(sgd(parameters))
    for _ in range(5):
        optimizer.zero_grad()
        sum(each.sum() for each in parameters).backward()
        with collectives_of(comm) as labels:
            optimizer.step()
        assert not labels
