"""Stock optimizers, schedulers, scalers and autograd features, used as in one process."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from dpar import JobError
from tests.nn.cases import parameters
from tests.support import oracle
from tests.support.oracle import ONCE, Parallel, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()

# SparseAdam takes only sparse gradients, and is with the parameter cases.
OPTIMIZERS = sorted(
    name
    for name, value in vars(optim).items()
    if isinstance(value, type) and issubclass(value, optim.Optimizer)
    if name not in ("Optimizer", "SparseAdam")
)


def make_optimizer(name, model, **options):
    special = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}, "RMSprop": {"centered": True}}
    return getattr(optim, name)(model.parameters(), lr=0.02, **special.get(name, {}), **options)


def train_by_closure(job, model, optimizer, steps=3):
    def closure(x, y):
        optimizer.zero_grad()
        loss = job.loss(model(x), y)
        loss.backward()
        return loss

    return [optimizer.step(partial(closure, x, y)) for x, y in job.batches(steps)]


@topic.case(each=OPTIMIZERS)
@exact
def every_optimizer(job, name, **options):
    model = job.place(mlp(bias=False))  # Muon takes only matrices.
    optimizer = job.wrap(make_optimizer(name, model, **options))
    if name == "LBFGS":
        return model, train_by_closure(job, model, optimizer, 2)
    job.train(model, optimizer)
    return model


@topic.case
@exact
def lbfgs_line_search_on_local_losses(job):
    model = job.place(mlp())
    optimizer = job.wrap(optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"))
    x = job.mine(torch.randn(12, 4, dtype=torch.float64), step=2)

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x[:, :3]).square().mean()
        loss.backward()
        return loss

    return model, optimizer.step(closure=closure)


@topic.case
@exact
def closures_of_first_order_optimizers(job):
    model = job.place(mlp())
    return model, train_by_closure(job, model, job.wrap(optim.Adam(model.parameters(), lr=0.01)))


@topic.case(each=["before", "after"])
@exact
def schedulers(job, when):
    model = job.place(mlp())
    optimizer = sgd(model) if when == "before" else job.wrap(sgd(model))
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=5)
    if when == "before":
        optimizer = job.wrap(optimizer)
    with warnings.catch_warnings(action="error"):  # torch warns if it misses a step().
        for _ in range(3):
            job.train(model, optimizer, 1)
            scheduler.step()
    return model, scheduler.get_last_lr()


@topic.case
@exact
def stock_clipping(job):
    model = job.place(mlp())
    optimizer, norms = job.wrap(sgd(model)), []
    for x, y in job.batches():
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        optimizer.step()
    assert min(norms) > 0.05
    return model, norms


@topic.case(each=["unfused", "fused"])
@exact
def grad_scaler_with_an_overflow_on_one_rank(job, kind):
    model = job.place(mlp())
    optimizer = job.wrap(optim.Adam(model.parameters(), lr=0.01, fused=kind == "fused"))
    scaler = torch.amp.GradScaler(torch.device(job.device).type, init_scale=1024)
    for step, (x, y) in enumerate(job.batches(4)):
        optimizer.zero_grad()
        logits = model(x)
        if step == 2 and job.rank == job.size - 1:
            logits.register_hook(lambda gradient: gradient * torch.inf)
        scaler.scale(job.loss(logits, y)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    return model


@topic.case
@exact
def zero_grad_that_keeps_the_tensors(job):
    return parameters.unused_on_some_ranks_or_on_all.program(job, set_to_none=False)


@topic.case(each=["to none", "to zero"])
@exact
def the_models_own_zero_grad(job, kind):
    model = job.place(parameters.Branching())
    optimizer = job.wrap(sgd(model))
    for step, (x, y) in enumerate(job.batches()):
        job.loss(model(x, (y == 0) & (step != 1)), y).backward()
        optimizer.step()
        model.zero_grad(set_to_none=kind == "to none")
    return model


@topic.case
@exact
def gan(job):
    generator = job.place(nn.Sequential(normed_mlp(), nn.Linear(3, 4)))
    critic = job.place(normed_mlp())
    for_generator, for_critic = job.wrap(sgd(generator), generator), job.wrap(sgd(critic), critic)
    for x, y in job.batches():
        fake = generator(x.flip(1))
        for_critic.zero_grad()
        job.loss(critic(x), y * 0).backward()
        job.loss(critic(fake.detach()), y * 0 + 1).backward()
        for_critic.step()
        for_generator.zero_grad()
        job.loss(critic(fake), y * 0).backward()
        for_generator.step()
    return generator, critic


@topic.case
@exact
def actor_critic_with_target_networks(job):
    actor, critic = job.place(mlp()), job.place(nn.Bilinear(4, 3, 1))
    for_actor, for_critic = job.wrap(sgd(actor)), job.wrap(sgd(critic))
    targets = copy.deepcopy(nn.ModuleList([actor, critic])).requires_grad_(False)
    for step, (state, reward) in enumerate(job.batches(4)):
        goal = reward[:, None] + 0.9 * targets[1](-state, targets[0](-state))
        for_critic.zero_grad()
        job.mean((critic(state, state[:, :3]) - goal).square().sum(), len(state)).backward()
        for_critic.step()
        if step % 2:
            critic.requires_grad_(False)
            for_actor.zero_grad()
            job.mean(-critic(state, actor(state)).sum(), len(state)).backward()
            for_actor.step()
            critic.requires_grad_(True)
            online = [*actor.parameters(), *critic.parameters()]
            for target, source in zip(targets.parameters(), online, strict=True):
                target.lerp_(source.detach(), 0.1)
    return actor, critic, targets


@topic.case(each=["reentrant", "non-reentrant"])
@exact
def checkpoints_that_share_parameters(job, kind):
    block = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh())
    model = job.place(nn.ModuleList([nn.Linear(4, 6), block, nn.Linear(6, 3)]))
    run = partial(checkpoint, use_reentrant=kind == "reentrant")

    def forward(x):
        hidden = run(block, run(block, model[0](x)))
        return run(lambda inner: model[2](run(block, inner * 2)), hidden)

    with warnings.catch_warnings(action="ignore"):  # Of the inner checkpoint's first run.
        job.train(forward, job.wrap(sgd(model)))
    return model


class SignOfWeights(torch.autograd.Function):
    """A straight-through estimator, which gives the bias no gradient."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x @ weight.sign().T + bias

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.sign(), (x.T @ gradient).T, None


@topic.case
@exact
def custom_autograd_functions(job):
    model = job.place(mlp())
    job.train(
        lambda x: SignOfWeights.apply(model[:2](x), model[2].weight, model[2].bias),
        job.wrap(sgd(model)),
    )
    return model


def compiled(job, backend):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model), model)

    def loss(x, y):
        return job.loss(model(x), y)

    if isinstance(job, Parallel):
        torch.compiler.reset()
        loss = torch.compile(loss, backend=backend)
    for x, y in job.batches():
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()
    return model


@topic.case(**ONCE)
@exact
def torch_compile(job):
    return compiled(job, "aot_eager")


@topic.case(ranks=[2], only=["shm", "mpi"])
@exact
def a_whole_step_may_be_compiled(job):
    width = 1100  # Too wide for the statistics to travel with the header.
    model = job.place(nn.Sequential(nn.Linear(4, width, False), nn.BatchNorm1d(width)))
    optimizer = job.wrap(sgd(model), model)

    def step(x, y):
        optimizer.zero_grad()
        with optimizer.no_sync():
            job.loss(model(x), y).backward()
        job.loss(model(x).tanh(), y).backward()
        optimizer.step()
        total = x.sum(0)
        return 2 * (job.comm.allreduce(total) if isinstance(job, Parallel) else total)

    if isinstance(job, Parallel):
        torch.compiler.reset()
        step = torch.compile(step, backend="aot_eager")
    return model, [step(x, y) for x, y in job.batches()]


@topic.case(ranks=[1], each=OPTIMIZERS)
def on_one_rank_the_wrapper_changes_no_bit(comm, name):
    for shard in (False, True):
        results = oracle.run_both(comm, partial(every_optimizer.program, name=name), shard=shard)
        assert oracle.bits_of(results[0]) == oracle.bits_of(results[1])


@topic.case(**ONCE)
def backward_with_create_graph_is_refused(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    job.wrap(sgd(model), model)
    x, y = next(job.batches())
    with pytest.raises(JobError, match=r"does not support .*create_graph=True"):
        job.loss(model(x), y).backward(create_graph=True)
