"""Training loops, run with Horovod's calls on the ranks and in plain PyTorch on all their data."""

import copy
import dataclasses
import io
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import dpar
import dpar.horovod as hvd
from tests.horovod.cases import Topic

topic = Topic()

TOLERANCE = 1e-9
STEPS = range(4)
MADE_BEFORE_INIT = hvd.SyncBatchNorm(5, momentum=None)


class Plain:
    """One process that does the work of all the ranks."""

    def __init__(self, comm):
        self.device, self.size, self.ranks = comm.device, comm.size, range(comm.size)

    def wrap(self, optimizer, op=hvd.Average, **options):
        self._divisor = self.size if op is hvd.Average else 1
        optimizer.synchronize, optimizer.skip_synchronize = lambda: None, nullcontext
        return optimizer

    def loss(self, of_rank):
        return sum(map(of_rank, self.ranks)) / self._divisor

    def batch(self, step, rank):
        generator = torch.Generator().manual_seed(10 * step + rank)
        return torch.randn(2 + rank, 4, dtype=torch.float64, generator=generator).to(self.device)

    def error(self, model, step):
        return self.loss(lambda rank: (model(self.batch(step, rank)) - rank).square().mean())

    def mlp(self):
        layers = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)
        return nn.Sequential(*layers).double().to(self.device)

    def train(self, model, optimizer, steps=STEPS):
        for step in steps:
            optimizer.zero_grad()
            self.error(model, step).backward()
            optimizer.step()
        return model


class Distributed(Plain):
    def __init__(self, comm):
        super().__init__(comm)
        self.ranks = [comm.rank]

    def wrap(self, optimizer, **options):
        self._divisor = 1
        return hvd.DistributedOptimizer(optimizer, **options)


def exact(program=None, **options):
    """A case in which `program(job)` must return the same model or tensors for both jobs."""
    if program is None:
        return partial(exact, **options)

    def case(comm, *values):
        results = []
        for job in (Distributed(comm), Plain(comm)):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="error"):
                result = program(job, *values)
            results.append(result.state_dict() if isinstance(result, nn.Module) else result)
        torch.testing.assert_close(*results, rtol=0, atol=TOLERANCE)

    case.__name__ = program.__name__
    return topic.case(case, **options)


def sgd(model, kind=torch.optim.SGD):
    return kind(model.parameters(), lr=0.05, momentum=0.9)


@dataclasses.dataclass
class Stretching:
    """A compression without loss, whose objects cannot be hashed."""

    factor: float = 4

    def compress(self, tensor):
        return tensor.flatten() * self.factor, tensor.shape

    def decompress(self, tensor, shape):
        return tensor.view(shape) / self.factor


OPTIONS = {
    "default": {},
    "sum": {"op": hvd.Sum},
    "predivide": {"gradient_predivide_factor": 2.0, "num_groups": 2},
    "two passes": {"backward_passes_per_step": 2},
    "custom": {"compression": Stretching()},
    "custom sum": {"compression": Stretching(), "op": hvd.Sum},
}


@exact(each=OPTIONS)
def accumulating_and_clipping(job, name):
    model = job.mlp()
    optimizer = job.wrap(sgd(model), named_parameters=model.named_parameters(), **OPTIONS[name])
    norms = []
    for step in STEPS:
        optimizer.zero_grad(set_to_none=step == 1)
        for part in range(OPTIONS[name].get("backward_passes_per_step", 1)):
            job.error(model, 2 * step + part).backward()
        optimizer.synchronize()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        with optimizer.skip_synchronize():
            optimizer.step()
    return norms, job.train(model, optimizer).state_dict()


@exact(each=["sum", "custom sum"])
def a_batch_may_be_skipped_after_synchronize(job, name):
    model = job.mlp()
    optimizer = job.wrap(sgd(model), **OPTIONS[name])
    for step in range(6):
        (model if step < 4 else optimizer).zero_grad(set_to_none=step < 2)
        if step == 5:
            weight = model[0].weight
            [weight.grad] = torch.autograd.grad(job.error(model, step), weight)
        elif step != 1:
            job.error(model, step).backward()
        elif 0 in job.ranks:  # The other ranks have no samples.
            model(job.batch(step, 0)).sum().backward()
        optimizer.step() if step % 2 else optimizer.synchronize()
    return model


@exact(each=["default", "sum", "two passes", "custom"])
def closures(job, name):
    model = job.mlp()
    optimizer = job.wrap(sgd(model), **OPTIONS[name])

    def closure(step):
        optimizer.zero_grad()
        job.error(model, step).backward()
        if step % 2:
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return "the closure's result"

    for step in STEPS:
        assert optimizer.step(partial(closure, step)) == "the closure's result"
        optimizer.step(closure=partial(closure, step))
    return model


@exact(each=["default", "sum"])
def lbfgs(job, name):
    model = job.mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    optimizer = job.wrap(optimizer, **OPTIONS[name])

    def closure():
        optimizer.zero_grad()
        loss = job.error(model, 0)
        loss.backward()
        return loss

    return optimizer.step(closure).detach(), model.state_dict()


@exact
def a_subclass_that_calls_its_parents_step(job):
    class Clipping(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            super().step()

    model = job.mlp()
    sgd(model)  # From here on, the parent's step runs the hooks too.
    return job.train(model, job.wrap(sgd(model, Clipping), op=hvd.Sum))


@exact(each=["before", "after"])
def a_scheduler_made(job, when):
    model = job.mlp()
    optimizer = sgd(model) if when == "before" else job.wrap(sgd(model))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    optimizer = job.wrap(optimizer) if when == "before" else optimizer
    assert isinstance(optimizer, torch.optim.SGD)
    for step in STEPS:
        job.train(model, optimizer, [step])
        scheduler.step()
    return model


@exact(each=["default", "two passes"])
def a_scaler_skips_steps_on_every_rank(job, name):
    model = job.mlp().float()
    optimizer = job.wrap(sgd(model), **OPTIONS[name])
    scaler, skipped = torch.amp.GradScaler(torch.device(job.device).type), []
    for step in STEPS:

        def loss(rank, step=step):
            # These gradients, and their means, are exact in float32.
            factor = torch.inf if rank == 1 and step % 2 == 0 else 3.0 * rank
            return sum(each.sum() for each in model.parameters()) * factor

        optimizer.zero_grad()
        scaler.scale(job.loss(loss)).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        skipped.append(scaler.get_scale())
    assert skipped == [2**15, 2**15, 2**14, 2**14]
    return model


@topic.case
def fp16_compression_rounds_the_gradients(comm):
    for dtype in (torch.float32, torch.float64):
        weight = nn.Parameter(torch.zeros(3, dtype=dtype, device=comm.device))
        optimizer = torch.optim.SGD([weight], lr=1)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.fp16)
        for step in STEPS:
            optimizer.zero_grad()
            (weight.sum() * 3 * comm.rank * (1 + 2**-14)).backward()
            optimizer.step()
            assert weight.tolist() == [-3 * (step + 1)] * 3


@exact(each=["default", "sum", "two passes", "custom"])
def unused_and_frozen_parameters(job, name):
    model = nn.ModuleList(job.mlp() for _ in range(4))
    model[2].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    optimizer = job.wrap(optimizer, **OPTIONS[name])
    for step in STEPS:

        def loss(rank, step=step):
            branch = model[int(rank == step)]  # The last step has no use for the second.
            return branch(model[2](job.batch(step, rank))).square().mean()

        optimizer.zero_grad(set_to_none=step != 2)
        job.loss(loss).backward()
        for each in model.parameters() if type(job) is Plain else ():
            if each.requires_grad and each.grad is None:  # Horovod gives it zeros.
                each.grad = torch.zeros_like(each)
        optimizer.step()
    return model


@exact
def a_rank_that_runs_no_backward(job):
    model = job.mlp()
    optimizer = job.wrap(sgd(model))
    for step in STEPS:
        optimizer.zero_grad()
        for rank in set(job.ranks) - {step}:
            job.loss(lambda _, r=rank: model(job.batch(0, r)).sum() / len(job.ranks)).backward()
        optimizer.step()
    return model


@exact(each=["default", "two passes"])
def parameters_that_join_later(job, name):
    model = nn.Sequential(job.mlp(), job.mlp().requires_grad_(False), job.mlp())
    optimizer = job.wrap(sgd(model[:2]), **OPTIONS[name])
    job.train(model, optimizer, range(2))
    model[1].requires_grad_(True)
    job.train(model, optimizer, range(2))
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.01})
    return job.train(model, optimizer, range(2))


@exact(each=["sum", "two passes"])
def a_gan(job, name):
    maker, critic = job.mlp(), job.mlp()
    for_maker, for_critic = (job.wrap(sgd(each), **OPTIONS[name]) for each in (maker, critic))
    for step in STEPS:
        for_critic.zero_grad(set_to_none=False)
        job.error(critic, step).backward()
        job.error(lambda noise: -critic(maker(noise).detach()), step + 9).backward()
        for_critic.step()
        job.train(lambda noise: critic(maker(noise)).tanh(), for_maker, [step])
    return nn.ModuleList([maker, critic])


@exact
def collectives_inside_the_model(job):
    model = nn.Sequential(job.mlp(), job.mlp())
    optimizer = job.wrap(sgd(model))
    for step in STEPS:
        optimizer.zero_grad()
        parts = {rank: model[0](job.batch(step, rank)) for rank in job.ranks}
        mean = sum(each.mean(0) for each in parts.values()) / len(parts)
        mean = mean if type(job) is Plain else hvd.allreduce(mean)
        centred = {rank: part - mean for rank, part in parts.items()}
        job.loss(lambda rank, centred=centred: model[1](centred[rank]).sin().mean()).backward()
        optimizer.step()
    return model


@exact(each=["sparse", "dense"], gpu=False)
def sparse_gradients(job, kind):
    table = nn.Embedding(9, 2, sparse=True).double()
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    optimizer = job.wrap(optimizer, op=hvd.Sum, sparse_as_dense=kind == "dense")
    job.train(lambda batch: table(batch.argmax(1)), optimizer)
    assert type(job) is Plain or table.weight.grad.is_sparse == (kind == "sparse")
    return table


@exact(only=[])
def a_model_that_moves_to_its_device_after_wrapping(job):
    model = job.mlp().cpu()
    optimizer = job.wrap(sgd(model))
    return job.train(model.to(job.device), optimizer)


@exact(each=["copied", "pickled", "bare"])
def sync_batch_norm_on_uneven_batches(job, kind):
    options = {"affine": False, "track_running_stats": False} if kind == "bare" else {}
    if type(job) is Plain:
        norm = nn.BatchNorm1d(5, momentum=None, **options)
    else:
        norm = hvd.SyncBatchNorm(5, **options) if options else copy.deepcopy(MADE_BEFORE_INIT)
    model = nn.Sequential(nn.Linear(4, 5, bias=False), norm, nn.Linear(5, 2)).double()

    def outputs(step):
        batches = [job.batch(step, rank).to(model[0].weight.device) for rank in job.ranks]
        parts = model(torch.cat(batches)).split(list(map(len, batches)))
        return dict(zip(job.ranks, parts, strict=True))

    outputs(0)  # Still on the CPU, as when a script prints the shapes.
    if kind == "pickled":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model = (copy.deepcopy(model) if kind == "copied" else model).to(job.device)
    optimizer = job.wrap(sgd(model))
    for step in STEPS:
        optimizer.zero_grad()
        parts = outputs(step)
        job.loss(lambda rank, parts=parts: (parts[rank] - rank).sin().mean()).backward()
        optimizer.step()
    return model.state_dict(), model.eval()(job.batch(0, 0))


@topic.case
def one_rank_resumes_for_all(comm):
    def trained(seed, steps):
        torch.manual_seed(seed)
        job = Plain(comm)
        model = nn.Sequential(job.mlp(), nn.BatchNorm1d(4).double().to(comm.device))
        optimizer = job.wrap(torch.optim.NAdam(model.parameters(), lr=0.01 * (1 + seed)))
        job.train(model, optimizer, range(steps))
        del optimizer.synchronize, optimizer.skip_synchronize
        return model, optimizer

    model, optimizer = trained(comm.rank, steps=2 * (comm.rank == 2))
    optimizer = hvd.DistributedOptimizer(optimizer)
    hvd.broadcast_parameters(model.state_dict(), root_rank=2)
    hvd.broadcast_optimizer_state(optimizer, root_rank=2)
    other, _ = trained(comm.rank, steps=0)
    hvd.broadcast_parameters(other.named_parameters(), root_rank=1)

    its_model, its_optimizer = trained(2, steps=2)
    mine, its = optimizer.state_dict(), its_optimizer.state_dict()
    assert mine["param_groups"] == its["param_groups"]
    got = mine["state"], model.state_dict(), other.state_dict()
    expected = its["state"], its_model.state_dict(), trained(1, steps=0)[0].state_dict()
    # Loading a state, torch moves NAdam's scalars to their parameter's device.
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


@topic.case(gpu=False)
def misuse_of_the_optimizer_is_named(comm):
    model = Plain(comm).mlp()
    for options, text in [
        ({"op": hvd.Max}, "hvd.Average or hvd.Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=hvd.Average"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"named_parameters": model.parameters()}, "must be pairs"),
    ]:
        with pytest.raises(ValueError, match=text):
            hvd.DistributedOptimizer(sgd(model), **options)
    optimizer = hvd.DistributedOptimizer(sgd(model))
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedOptimizer(optimizer)
    optimizer.synchronize()
    optimizer.step()  # A second average changes nothing.
    optimizer = hvd.DistributedOptimizer(sgd(Plain(comm).mlp()), op=hvd.Sum)
    optimizer.synchronize()
    with pytest.raises(dpar.JobError, match="sum the gradients a second time"):
        optimizer.step()


@topic.case
def global_mean_makes_uneven_batches_exact(comm):
    job = Plain(comm)
    torch.manual_seed(0)
    reference = copy.deepcopy(model := job.mlp())
    optimizer, plain = hvd.DistributedOptimizer(sgd(model)), sgd(reference)
    with dpar.create_communicator(mpi_comm=comm._group.mpi, device="cpu") as counter:
        for step in STEPS:
            x = job.batch(step, comm.rank)
            dpar.global_mean(model(x).square().sum(), 4 * len(x), counter).backward()
            reference(torch.cat([job.batch(step, r) for r in job.ranks])).square().mean().backward()
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=TOLERANCE)
