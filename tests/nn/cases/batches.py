"""However the samples are spread over ranks and passes, the mean is that of the whole batch."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dpar
from dpar import JobError
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()


@topic.case(**oracle.EVERYWHERE)
@exact
def uneven_and_empty_batches(job):
    model = job.place(normed_mlp())
    job.train(model, job.wrap(sgd(model), model))
    return model


@topic.case
@exact
def an_empty_rank_may_skip_the_model_and_pass_zeros(job):
    model = job.place(mlp())
    optimizer, losses = job.wrap(sgd(model)), []
    for x, y in job.batches():
        optimizer.zero_grad()
        losses.append(job.loss(model(x), y) if len(y) else job.mean(0, 0))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model, losses


@topic.case
@exact
def a_plain_mean_is_exact_on_even_batches(job):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model))
    for x in torch.randn(2, 12, 4, dtype=torch.float64):
        optimizer.zero_grad()
        model(job.mine(x, step=2)).square().mean().backward()
        optimizer.step()
    return model


@topic.case
@exact
def one_token_against_ninety_nine(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    x, y = torch.randn(4, 99, 4, dtype=torch.float64), torch.randint(3, (4, 99))
    y[1:3], y[3, 1:] = -100, -100
    x, y = job.mine(x, step=2), job.mine(y, step=2)
    loss = job.mean(F.cross_entropy(model(x).mT, y, reduction="sum"), (y != -100).sum())
    loss.backward()
    optimizer.step()
    return model, loss


@topic.case(each=["every pass", "no_sync", "no_sync to the end"])
@exact
def accumulation_with_a_short_last_window(job, style):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model))
    for number, (x, y) in enumerate(job.batches(5), 1):
        closes = number in (3, 5)
        quiet = {"every pass": False, "no_sync": not closes, "no_sync to the end": number != 3}
        with optimizer.no_sync() if quiet[style] else nullcontext():
            job.loss(model(x), y).backward()
        if closes:
            optimizer.step()
            optimizer.zero_grad()
    return model


@topic.case(**FEW)
def no_sync_exchanges_no_gradients(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    job.train(model, optimizer, 2)
    with oracle.collectives_of(comm) as labels, optimizer.no_sync():
        model(next(job.batches())[0]).sum().backward()
    assert labels == []


@topic.case(**ONCE)
def clipping_gradients_that_are_still_local_is_refused(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model), model)
    x, y = next(job.batches())
    with optimizer.no_sync():
        job.loss(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(JobError, match=r"0\.weight was clipped or scaled before it was global"):
        optimizer.step()


@topic.case(each=[1, 3, 11])
def evaluation_counts_each_sample_once(comm, samples):
    values = 2.0 ** torch.arange(samples, dtype=torch.float64)
    total = count = 0
    with torch.no_grad():
        for (batch,) in dpar.create_loader(TensorDataset(values), comm, batch_size=5):
            total, count = total + batch.sum(), count + len(batch)
    # CUDA divides by a number by multiplying with its reciprocal, which can move the last bit.
    expected = (2**samples - 1) / samples
    limit = 0 if comm.device == "cpu" else math.ulp(expected)
    assert abs(dpar.global_mean(total, count, comm).item() - expected) <= limit


@topic.case
def global_mean_takes_numbers_vectors_and_nothing(comm):
    assert dpar.global_mean(comm.rank, 1, comm).item() == (comm.size - 1) / 2
    assert dpar.global_mean(0, 0, comm).item() == 0
    correct = torch.tensor([1, 3], device=comm.device)
    assert dpar.global_mean(correct, torch.tensor(4), comm).tolist() == [0.25, 0.75]
    for total, count, text in [
        (1.0, -1, "count must be 0 or more"),
        (1.0, torch.ones(2), "count must be one number"),
        (torch.tensor(1j), 1, "takes a real total"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            dpar.global_mean(total, count, comm)


@topic.case
@exact
def a_loss_may_be_any_function_of_global_means(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    for x, _ in job.batches():
        optimizer.zero_grad()
        output = model(x)
        centre = job.mean(output.sum(0), len(x))
        variance = job.mean((output - centre).square().sum(), len(x))
        (variance.sqrt() + centre.prod() + model[0].weight.abs().sum() / 10).backward()
        optimizer.step()
    return model


@topic.case(ranks=[2, 3, 4])
def dropout_differs_between_ranks_and_the_weights_do_not(comm):
    job = Parallel(comm)
    torch.manual_seed(comm.rank)
    model = job.place(mlp(nn.Dropout()))
    job.train(model, job.wrap(sgd(model), model))
    masks = comm.allgather_object(model[1](torch.ones(64, device=comm.device)).tolist())
    assert len(set(map(tuple, masks))) == comm.size
    oracle.assert_identical_on_all_ranks(comm, model)
