"""global_cat: losses in which each sample's term depends on the other samples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpar
from dpar import JobError, MismatchError
from tests.nn.cases import sharded_gradients
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()


class Towers(nn.Module):
    """The towers see this rank's samples. The head and the temperature see everyone's."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = normed_mlp(), mlp(), nn.Linear(3, 3)
        self.log_scale = nn.Parameter(torch.tensor(0.5))

    def similarities(self, rows, columns):
        return self.log_scale.exp() * F.normalize(self.head(rows)) @ F.normalize(columns).T


def clip(job, model, x, y):
    logits = model.similarities(job.cat(model.left(x)), job.cat(model.right(x.flip(1))))
    pairs = torch.arange(len(logits), device=job.device)
    return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)


def simclr(job, model, x, y):
    """Both views travel in one call, as rows that are not contiguous."""
    views = model.left(torch.cat([x, x.sin()])).unflatten(0, (2, len(x)))
    z = job.cat(views.transpose(0, 1)).flatten(0, 1)
    itself = torch.eye(len(z), dtype=torch.bool, device=job.device)
    logits = model.similarities(z, z).masked_fill(itself, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z), device=job.device) ^ 1)


def ranking(job, model, x, y):
    """A rank without samples runs no model, so only global_cat brings it into backward."""
    scores = job.cat(model.right(x)[:, 0] if len(x) else torch.empty(0))
    labels = job.cat(y)
    return (F.softplus(scores - scores[:, None]) * (labels[:, None] > labels)).mean()


def own_rows(job, model, x, y):
    """Each rank scores only its own samples, against everyone's."""
    logits = model.similarities(model.left(x), job.cat(model.right(x)))
    matches = y[:, None] == job.cat(y)
    return job.mean(-(logits.log_softmax(1) * matches).sum(), len(y))


def train(job, *losses):
    """Each loss gets every kind of split, and they take turns."""
    model, values = job.place(Towers()), []
    optimizer = job.wrap(sgd(model), model)
    for x, y in job.batches():
        for loss in losses:
            optimizer.zero_grad()
            values.append(loss(job, model, x, y))
            values[-1].backward()
            nn.utils.clip_grad_value_(model.parameters(), 1)  # No rank may put off its exchange.
            optimizer.step()
    return model, values


@topic.case
@exact
def clip_then_own_rows_against_all_columns(job):
    return train(job, clip, own_rows)


@topic.case(**FEW, each=[simclr, ranking])
@exact
def other_losses(job, loss):
    return train(job, loss)


@topic.case(**FEW)
def with_a_sharded_optimizer(comm):
    oracle.assert_exact(comm, lambda job: train(job, clip), shard=True)


@topic.case(ranks=[3], only=["mpi"])
def with_sharded_gradients(comm):
    sharded_gradients.assert_exact(comm, lambda job: train(job, clip, ranking))


@topic.case(**ONCE, gpu=False)
@exact
def compiled(job):
    torch.compiler.reset()
    return train(job, torch.compile(clip, backend="aot_eager") if job.size > 1 else clip)


@topic.case(**FEW)
def rows_of_any_kind_come_in_the_order_of_the_batch(comm):
    job, whole = Parallel(comm), torch.arange(48).view(8, 3, 2)
    for step, dtype in enumerate([torch.int64, torch.bool, torch.bfloat16, torch.complex64]):
        assert torch.equal(job.cat(job.mine(whole.to(dtype), step)).cpu(), whole.to(dtype))
    on_host = job.cat(job.mine(whole, 1).cpu())
    assert on_host.is_cpu and torch.equal(on_host, whole)
    assert job.cat(job.mine(whole)[:0]).shape == (0, 3, 2)
    assert job.cat(job.mine(whole)[:, :0]).shape == (8, 0, 2)

    mine = job.mine(whole.bfloat16()).requires_grad_()
    with torch.no_grad():
        assert not job.cat(mine).requires_grad
    # Summed in bf16, 256 + 1 + 1 would be 256.
    (job.cat(mine).sum() * (1 if comm.rank else 256)).backward()
    assert mine.grad.dtype == torch.bfloat16 and mine.grad.eq(258).all()


@topic.case(**FEW)
@exact
def a_penalty_on_the_gradient_of_own_rows(job):
    def penalised(job, model, x, y):
        x = x.clone().requires_grad_()
        z = model.right(x)
        energy = (z @ job.cat(z).T).logsumexp(1).sum()
        [slope] = torch.autograd.grad(energy, x, create_graph=True)
        return job.mean(energy + slope.square().sum(), len(x))

    return train(job, penalised)


@topic.case(**ONCE)
def misuse_is_named(comm):
    job, x = Parallel(comm), torch.ones(2, 3, device=comm.device, requires_grad=True)
    for value in (x.sum(), [1.0], torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="dense tensor with a row for each sample"):
            dpar.global_cat(value, comm)
    with pytest.raises(MismatchError, match=r"float32\[3\].*\n.*float32\[2\].*\n.*pad or pool"):
        job.cat(x[:, comm.rank :])
    with pytest.raises(MismatchError, match=r"float32\[3\].*\n.*float64\[3\]"):
        job.cat(x.double() if comm.rank else x)
    with pytest.raises(MismatchError, match="reach different calls of global_cat"):
        [job.cat(x), job.cat(x)][comm.rank].sum().backward()
    with pytest.raises(JobError, match=r"would give comm\.size times its gradient"):
        torch.autograd.grad(job.cat(x).square().sum(), x, create_graph=True)


def allgathered(job, rows):
    """It takes equal shares."""
    return job.comm.allgather(rows).flatten(0, 1) if isinstance(job, Parallel) else rows


@topic.case
@exact
def allgather_is_differentiable(job):
    model = job.place(Towers())
    optimizer = job.wrap(sgd(model), model)
    for step, whole in enumerate(torch.randn(3, 12, 4, dtype=torch.float64).to(job.device)):
        x, pairs = (t.chunk(job.size)[job.rank] for t in (whole, torch.arange(12).to(job.device)))
        optimizer.zero_grad()
        columns = allgathered(job, model.right(x).T.contiguous().T)
        if step % 2:
            loss = model.similarities(allgathered(job, model.left(x)), columns).logsumexp(1).mean()
        else:
            logits = model.similarities(model.left(x), columns)
            loss = job.mean(F.cross_entropy(logits, pairs, reduction="sum"), len(x))
        loss.backward()
        optimizer.step()
    return model


@topic.case(**FEW)
def a_rank_whose_tensor_is_a_constant_joins_the_backward_of_allgather(comm):
    x = torch.tensor(3.0, device=comm.device, requires_grad=comm.rank == 1)
    (comm.allgather(x).square().sum() * (1 + comm.rank)).backward()
    assert comm.rank != 1 or x.grad == 6 * sum(range(1, comm.size + 1))


def into_chunks(comm, x):
    result = torch.empty_like(x)
    comm.all_to_all(x.chunk(comm.size), result.chunk(comm.size))
    return result


WITHOUT_GRADIENT = [
    ("allreduce", lambda comm, x: comm.allreduce(x)),
    ("allreduce", lambda comm, x: (comm.allreduce(x.view(2, -1).T), x)[1]),
    ("allreduce", lambda comm, x: comm.allreduce(x.chunk(2)[1])),
    ("allreduce", lambda comm, x: (comm.allreduce(x[4:]), x)[1]),
    ("broadcast", lambda comm, x: comm.broadcast(x.detach() if comm.rank else x)),
    ("reduce_scatter", lambda comm, x: comm.reduce_scatter(x)),
    ("allgather", lambda comm, x: comm.allgather(x, out=x.new_empty(comm.size, *x.shape))),
    ("all_to_all", into_chunks),
    ("mean_gradients", lambda comm, x: comm.mean_gradients([x]) or x),
    ("allgather_object", lambda comm, x: comm.allgather_object({"x": [x.cpu()]})[0]["x"][0]),
]


@topic.case(**ONCE)
def other_collectives_can_be_logged_but_refuse_backward(comm):
    weight = nn.Parameter(torch.arange(6.0, device=comm.device) + comm.rank)
    for name, call in WITHOUT_GRADIENT:
        weight.grad, hidden = None, 2 * weight
        loss, result = hidden.sum(), call(comm, hidden)
        assert torch.equal(result.detach(), call(comm, 2 * weight.detach()))
        with pytest.raises(JobError, match=rf"result of comm\.{name}.*global_cat"):
            (result.sum().cpu() + weight.sum().cpu()).backward(retain_graph=True)
        weight.grad = None
        loss.backward()
        assert weight.grad.eq(2).all()

    comm.allreduce(weight[:3])
    comm.allgather(2 * weight[:3], out=comm.broadcast(weight))
    assert weight.is_leaf and weight.tolist() == [2, 6, 10] * 2


@topic.case(**ONCE)
def a_collective_on_a_view_leaves_the_rest_usable(comm):
    weight = nn.Parameter(torch.arange(4.0, device=comm.device) + comm.rank)
    assert [(comm.allreduce(each) / 2).item() for each in 2 * weight] == [1, 3, 5, 7]

    trained, logged = (whole := 2 * weight).chunk(2)
    comm.allreduce(comm.allreduce(logged), "max")
    assert logged.mean() == 12
    (trained.sum() + whole[0]).backward()
    assert weight.grad.tolist() == [4, 2, 0, 0]

    incoming = torch.empty(4, device=comm.device).chunk(2)
    for _ in range(2):
        comm.all_to_all((2 * weight).chunk(2), incoming)
        assert [each.sum() - 8 * comm.rank for each in incoming] == [2, 6]


@topic.case(**FEW, each=["momentum", "average"])
@exact
def batch_norm_may_come_after_the_gather(job, kind):
    """The first layer's input is the same on all ranks too, but is not the whole batch."""
    norms = [nn.BatchNorm1d(4, momentum=0.1 if kind == "momentum" else None) for _ in range(3)]
    model = job.place(nn.ModuleList([nn.Linear(4, 4, bias=False), *norms]))
    optimizer, constant = job.wrap(sgd(model), model), torch.randn(1, 4, 2).double()
    for whole in torch.randn(3, 12, 4, dtype=torch.float64).to(job.device):
        x = whole.chunk(job.size)[job.rank]
        optimizer.zero_grad()
        x = x + model[1](constant.to(job.device).repeat(len(x), 1, 1))[..., 0]
        model[3](job.cat(model[2](model[0](x).sin()).cos())).sin().mean().backward()
        optimizer.step()
    return model
