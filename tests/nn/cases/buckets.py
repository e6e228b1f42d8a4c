"""The order, size and memory of the buckets. The counts are those of the simulated GPU."""

import copy
import gc
from contextlib import suppress
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func, nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from dpar import JobError
from dpar.sync import sizes
from dpar.sync.reducer import Reducer
from tests import simulated_gpu
from tests.nn.cases import overlap
from tests.simulated_gpu import counts
from tests.support import oracle
from tests.support.oracle import OVERLAPPING, Parallel, Plain, Topic, mlp, sgd

topic = Topic()
ON_NCCL = {"only": ["nccl"], "ranks": [2]}


def deep(width, layers):
    middle = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(4, width), *middle, nn.LayerNorm(width), nn.Linear(width, 3))


def with_decay_groups(model):
    decayed = [each for each in model.parameters() if each.ndim > 1]
    others = [each for each in model.parameters() if each.ndim < 2]
    groups = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, weight_decay=0.1)


def buckets_of(comm):
    return comm._group.shared(Reducer)._layout.buckets


def started_before_the_last_gradient(comm, model, train):
    """In the last pass that `train` runs."""
    started = []
    for parameter in model.parameters():
        parameter.register_hook(lambda _: started.append(comm._group._early_buckets.started))
    train()
    return started[-1]


@topic.case(only=OVERLAPPING, ranks=[2, 3])
def all_but_the_last_leave_early_with_decay_groups(comm):
    sizes = dict.fromkeys(["HOST_BUCKET_BYTES", "GPU_BUCKET_BYTES"], 4000)
    sizes |= dict.fromkeys(["_HOST_END_BUCKET_BYTES", "_END_BUCKET_BYTES"], 700)

    def program(job):
        model = job.place(deep(16, 10))
        optimizer = job.wrap(with_decay_groups(model))
        if not isinstance(job, Parallel):
            job.train(model, optimizer)
            return model
        early = started_before_the_last_gradient(comm, model, lambda: job.train(model, optimizer))
        first, *middle, last = (each.table.counts.sum() * 8 for each in buckets_of(comm))
        assert early == len(middle) + 1 >= 5
        assert first < 1000 and last < 1000 and min(middle[:-1]) >= 4000
        if comm.device != "cpu" and simulated_gpu.is_on():
            assert counts.steps[-1].buckets - 1 == counts.steps[-1].early_buckets == early
        return model

    with mock.patch.multiple("dpar.sync.sizes", **sizes):
        oracle.assert_exact(comm, program)


@topic.case(only=["mpi"], ranks=[2])
def buckets_leave_during_a_compiled_backward(comm):
    started = []  # As each compiled backward graph begins.

    def watch(graph, inputs):
        def run(*arguments):
            started.append(comm._group._early_buckets.started)
            return graph(*arguments)

        return make_boxed_func(run)

    def program(job):
        forward = model = job.place(deep(384, 4))
        optimizer = job.wrap(with_decay_groups(model))
        if isinstance(job, Parallel):
            torch.compiler.reset()
            forward = torch.compile(model, backend=aot_autograd(fw_compiler=nop, bw_compiler=watch))
        job.train(forward, optimizer, samples=6 * comm.size, steps=2)
        return model

    sizes = dict.fromkeys(["HOST_BUCKET_BYTES", "GPU_BUCKET_BYTES"], 1 << 20)
    with mock.patch.multiple("dpar.sync.sizes", **sizes):
        oracle.assert_exact(comm, program)
    second_pass = started[len(started) // 2 :]
    assert len(second_pass) >= 4 and second_pass[-1] >= len(buckets_of(comm)) - 2, started
    assert len(set(second_pass)) >= 4, started


def peak_of_a_step(job, model):
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.1, foreach=False))
    job.train(model, optimizer, 1, dtype=torch.float32)
    torch.cuda.synchronize()
    gc.collect()
    if simulated_gpu.is_on():
        counts.end_step()
    else:
        torch.cuda.reset_peak_memory_stats()
    job.train(model, optimizer, 1, dtype=torch.float32)
    on_simulator = simulated_gpu.is_on()
    return counts.steps[-1].peak_memory if on_simulator else torch.cuda.max_memory_allocated()


@topic.case(**ON_NCCL, each=["whole", "sharded"])
def a_large_model_needs_under_15_percent_of_its_gradients_more(comm, kind):
    """A model of 700 MiB, and the sizes that decide its buckets, all scaled down 64 times."""
    is_sharded = kind == "sharded"
    job = Parallel(comm, shard=is_sharded, shard_gradients=is_sharded, drift_every_steps=0)
    scaled = {name: getattr(sizes, name) // 64 for name in ("GPU_BUCKET_BYTES", "SPARE_BYTES")}
    with mock.patch.multiple(sizes, **scaled):
        # A first run frees what earlier cases have left, which must not go between measurements.
        peak_of_a_step(job, mlp().to(comm.device))
        comm._group._shared.pop(Reducer)
        model = deep(256, 44).to(comm.device)
        gradients = sum(each.nbytes for each in model.parameters())
        plain, parallel = (peak_of_a_step(each, model) for each in (Plain(comm.device), job))
    assert plain >= 2 * gradients > 20 << 20
    # Much less would be a fault of the measurement.
    assert 0.05 < (parallel - plain) / gradients < 0.15, (parallel - plain) / gradients


@topic.case(only=["nccl"], ranks=[3], each=["steps", "ranks"])
def buckets_with_memory_of_their_own_when_the_pass_changes_between(comm, kind):
    with oracle.a_bucket_for_each_tensor(spare_bytes=1 << 30):
        oracle.assert_exact(comm, lambda job: overlap.wandering(job, 5, kind == "ranks"))


@topic.case(only=["mpi"], ranks=[3])
def a_resumed_optimizer_keeps_the_order_of_the_buckets(comm):
    """The order decides how sums are rounded, and the first pass after a resume may be unusual."""
    job, orders, saved = Parallel(comm), [], None
    for first, second in [(0, 1), (1, 0)]:
        comm._group._shared.pop(Reducer, None)
        model = job.place(nn.ModuleList([mlp(), mlp()]))
        optimizer = job.wrap(sgd(model))
        if saved is not None:
            optimizer.load_state_dict(saved)
        job.train(lambda x, m=model, a=first, b=second: m[a](x) + m[b](x), optimizer, 1)
        saved = copy.deepcopy(optimizer.state_dict())
        orders.append([index for bucket in buckets_of(comm) for index in bucket.indices])
    assert orders[0] == orders[1] and orders[0][0] >= 4


def when_backward_reaches(layer, action):
    """By a hook on an activation, which dpar cannot know of."""
    layer.register_forward_hook(lambda *output: output[-1].register_hook(action) and None)


@topic.case(**ON_NCCL, each=["a parameter", "an activation"])
def a_hook_may_read_any_gradient_of_a_large_model(comm, place):
    """The simulator reports a race. A parameter's hook also finds this rank's own gradient."""
    job, seen = Parallel(comm), []
    model = job.place(deep(4, 3))
    x = torch.full((1, 4), 1.0 + comm.rank, dtype=torch.float64, device=comm.device)
    own = torch.autograd.grad(model(x).square().sum(), list(model[1:].parameters()))

    def read(_):
        seen.append([each.grad.clone() for each in model[1:].parameters()])

    if place == "a parameter":
        model[0].weight.register_hook(read)
    else:
        when_backward_reaches(model[0], read)
    with oracle.a_bucket_for_each_tensor():
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0))
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    means = [each.grad for each in model[1:].parameters()]
    for gradients in seen:
        is_own = list(map(torch.equal, gradients, own))
        assert all(a or torch.equal(b, c) for a, b, c in zip(is_own, gradients, means, strict=True))
        assert all(is_own) == (place == "a parameter" or gradients is seen[0])


@topic.case(**ON_NCCL, each=["every rank", "one rank"])
def a_gradient_may_change_while_it_is_on_the_way_on(comm, where):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model), model)
        job.train(model, optimizer, 2)
        if where == "every rank" or job.rank:
            when_backward_reaches(model[0], lambda _: model[-1].weight.grad.mul_(0.5).sum() * 0 + _)
        job.train(model, optimizer, 2)
        return model

    if where == "every rank":
        overlap.assert_exact_in_buckets(comm, program)
    else:  # The other rank's own gradient has been overwritten.
        with pytest.raises(JobError, match=r"2\.weight was zeroed or changed on some ranks"):
            overlap.assert_exact_in_buckets(comm, program)


@topic.case(**ON_NCCL)
def backward_may_wait_for_the_gpu_while_another_rank_skips_it(comm):
    """It then waits for buckets that the idle rank must start before it meets the other."""

    def program(job):
        model = job.place(deep(4, 3))
        optimizer = job.wrap(sgd(model))
        when_backward_reaches(model[0], lambda gradient: gradient + 0 * gradient.sum().item())
        for x, y in job.batches(5):
            optimizer.zero_grad()
            (job.loss(model(x), y) if len(y) else job.mean(0, 0)).backward()
            optimizer.step()
        return model

    overlap.assert_exact_in_buckets(comm, program)


def normed_stack(job):
    layers = [nn.Linear(4, 4) for _ in range(5)]
    model = job.place(nn.Sequential(layers[0], nn.BatchNorm1d(4), *layers[1:]))
    return model, job.wrap(sgd(model))


@topic.case(**ON_NCCL, each=[1, 2])
def backward_may_wait_for_the_gpu_while_a_rank_is_at_batch_norm_in_step(comm, step):
    """In the first of these steps that sum is checked, and in the second it is not."""

    def program(job):
        model, optimizer = normed_stack(job)
        when_backward_reaches(model[1], lambda gradient: gradient + 0 * gradient.sum().item())
        for number, x in enumerate(torch.randn(4, 4, 4, dtype=torch.float64)):
            optimizer.zero_grad()
            hidden = model[:2](job.mine(x, step=2))
            takes_head = torch.arange(4) < (2 if number == step else 4)
            chosen = job.mine(takes_head, step=2)[:, None]
            output = hidden + model[2:](hidden) * chosen if chosen.any() else hidden
            job.mean(output.sin().sum(), len(output)).backward()
            optimizer.step()
        return model

    overlap.assert_exact_in_buckets(comm, program)


@topic.case(**ON_NCCL)
def gradients_may_be_assigned_after_steps_that_overwrote_them(comm):
    def program(job):
        model, optimizer = normed_stack(job)
        for step, x in enumerate(torch.randn(5, 4, 4, dtype=torch.float64)):
            optimizer.zero_grad()
            loss = model(job.mine(x, step=2)).sin().mean()
            if step < 4:
                loss.backward()
            else:
                gradients = torch.autograd.grad(loss, list(model.parameters()))
                assert all(each.grad is None for each in model.parameters())
                for each, gradient in zip(model.parameters(), gradients, strict=True):
                    each.grad = gradient
            optimizer.step()
        return model

    overlap.assert_exact_in_buckets(comm, program)


@topic.case(**ON_NCCL)
def a_model_may_have_parameters_on_the_cpu_too(comm):
    def program(job):
        on_gpu, on_cpu = job.place(mlp(nn.BatchNorm1d(6), nn.BatchNorm1d(6))), mlp().double()
        model = nn.ModuleList([on_gpu, on_cpu])
        job.train(lambda x: on_gpu(x) + on_cpu(x.cpu()).to(x), job.wrap(sgd(model)), 5)
        return model

    overlap.assert_exact_in_buckets(comm, program)


@topic.case(**ON_NCCL)
def a_retry_on_one_rank_that_drops_a_mean_is_refused(comm):
    job, failures = Parallel(comm), iter([comm.rank])
    with oracle.a_bucket_for_each_tensor(spare_bytes=70_000):
        model = job.place(nn.Sequential(nn.Linear(4, 100, False), nn.Linear(100, 200, False)))
        optimizer, x = job.wrap(sgd(model)), torch.ones(1, 4).to(model[0].weight)
        model(x).sum().backward()
        optimizer.step()
        when_backward_reaches(model[0], lambda gradient: gradient * (1 // (1 - next(failures, 0))))
        with pytest.raises(JobError, match="parameter 1 was zeroed or changed on some ranks"):
            for _ in range(2):
                model.zero_grad()
                with suppress(ZeroDivisionError):
                    model(x).sum().backward()


@topic.case(only=["nccl"], ranks=[3], each=["whole", "sharded"])
def a_tensor_that_is_larger_than_the_flat_buffer_passes_in_windows(comm, kind):
    def program(job):
        model = job.place(nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 300), nn.Linear(300, 3)))
        job.train(model, job.wrap(sgd(model)))
        if isinstance(job, Parallel):
            assert any(each.is_windowed for each in buckets_of(comm))
        return model.state_dict()

    options = {"shard": True, "shard_gradients": True} if kind == "sharded" else {}
    with oracle.a_bucket_for_each_tensor(spare_bytes=280_000):
        oracle.assert_exact(comm, program, **options)


@topic.case(only=OVERLAPPING, ranks=[3])
def a_hook_that_always_changes_another_gradient_stays_exact(comm):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model), model)

        def halve_another(_):
            model[-1].weight.grad.mul_(0.5)

        model[0].weight.register_hook(halve_another)
        job.train(model, optimizer)
        return model

    overlap.assert_exact_in_buckets(comm, program)


def one_bucket_for_a_few_tensors():
    ends = {"_END_BUCKET_BYTES": 300, "_FULL_BUCKETS_FOR_SMALL_ENDS": 0}
    return oracle.a_bucket_for_each_tensor(GPU_BUCKET_BYTES=300, **ends)


@topic.case(only=["nccl"], ranks=[3], each=[0, 1, 2])
def overwriting_buckets_of_several_tensors_when_the_ranks_passes_differ(comm, seed):
    with one_bucket_for_a_few_tensors():
        oracle.assert_exact(comm, lambda job: overlap.wandering(job, seed, between_ranks=True))


@topic.case(**ON_NCCL)
def one_rank_takes_a_branch_that_the_last_pass_did_not(comm):
    def program(job):
        model = job.place(nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4)))
        first, usual, rare, last = model
        optimizer = job.wrap(sgd(model))
        for step, x in enumerate(torch.randn(4, 2, 4, dtype=torch.float64)):
            optimizer.zero_grad()
            total = 0
            for sample in range(2) if job.size == 1 else [job.rank]:
                hidden = first(x[sample].to(job.device))
                hidden = usual(rare(hidden)) if step == 0 else hidden
                hidden = rare(hidden) if (step, sample) == (3, 1) else usual(hidden)
                total = total + last(hidden).square().sum()
            job.mean(total, 2 // job.size).backward()
            optimizer.step()
        return model

    with one_bucket_for_a_few_tensors():
        oracle.assert_exact(comm, program)


@topic.case(**ON_NCCL)
def a_gradient_may_be_a_view_of_one_that_backward_still_needs(comm):
    def program(job):
        model = job.place(nn.ParameterList([torch.randn(4, 3), torch.randn(3), torch.randn(3, 3)]))
        optimizer = job.wrap(sgd(model))
        for x in torch.randn(3, 2, 4, dtype=torch.float64):
            optimizer.zero_grad()
            x = job.mine(x, step=2)  # With one sample, broadcasting sums nothing.
            output = (x @ model[0] + model[1].unsqueeze(0)) @ model[2]
            job.mean(output.tanh().sum(), len(x)).backward()
            optimizer.step()
        return model

    overlap.assert_exact_in_buckets(comm, program)


@topic.case(**ON_NCCL)
def gradients_that_are_views_of_the_users_buffer_stay_so(comm):
    def program(job):
        model = job.place(mlp())
        sizes = [each.numel() for each in model.parameters()]
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=job.device)
        for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        optimizer = job.wrap(sgd(model))
        for x, y in job.batches():
            flat.zero_()
            job.loss(model(x), y).backward()
            optimizer.step()
        return model, flat

    overlap.assert_exact_in_buckets(comm, program)


@topic.case(only=["mpi"], ranks=[2])
def an_optimizer_may_be_rolled_back_to_before_a_layer_was_used(comm):
    def program(job):
        model = job.place(nn.ModuleList([mlp(), mlp()]))
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.1))
        for step, (x, y) in enumerate(job.batches(4)):
            optimizer.zero_grad(set_to_none=False)
            job.loss(model[0](x) + (model[1](x) if step == 1 else 0), y).backward()
            optimizer.step()
            if step == 0:
                saved = copy.deepcopy(optimizer.state_dict())
            elif step == 1:
                optimizer.load_state_dict(saved)
        return model

    oracle.assert_exact(comm, program)


@topic.case(only=["mpi"], ranks=[2], gpu=False, each=["a float", "vmap"])
def a_graph_that_cannot_be_cut_is_compiled_whole(comm, kind):
    def program(job):
        model = job.place(deep(384, 2))

        def forward(x, scale):
            return torch.vmap(model)(x) if kind == "vmap" else model(x * scale) * scale

        if isinstance(job, Parallel):
            torch.compiler.reset()
            forward = torch.compile(forward, backend="aot_eager", dynamic=True)
        job.train(lambda x: forward(x, 0.5), job.wrap(sgd(model)), 1, samples=9)
        return model

    oracle.assert_exact(comm, program)
