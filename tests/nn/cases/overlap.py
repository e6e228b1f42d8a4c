"""Buckets leave while backward runs, and a wrong guess about the pass never shows in a result."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dpar import JobError
from tests.nn.cases import batch_norm, batches, loops, models, parameters
from tests.support import oracle
from tests.support.oracle import OVERLAPPING, Parallel, Topic, mlp, sgd

topic = Topic()


def assert_exact_in_buckets(comm, program, **options):
    with oracle.a_bucket_for_each_tensor():
        oracle.assert_exact(comm, program, **options)


@topic.case(only=OVERLAPPING, ranks=[2, 3, 4])
def buckets_start_during_backward(comm):
    started = []

    def program(job):
        model = job.place(mlp(nn.Linear(6, 6), nn.BatchNorm1d(6)))
        optimizer = job.wrap(sgd(model))
        if isinstance(job, Parallel):
            model[0].weight.register_hook(
                lambda _: started.append(comm._group._early_buckets.started)
            )
        job.train(model, optimizer)
        return model

    with oracle.a_bucket_for_each_tensor(spare_bytes=1 << 30):
        oracle.assert_exact(comm, program)
    if comm.device == "cpu" or comm.backend == "nccl":
        # The first pass makes the plan. After it, the three later layers leave before the first.
        assert started[0] == 0 and min(started[1:]) >= 6, started


@topic.case(only=["mpi"], ranks=[2], gpu=False)
def no_bucket_starts_while_another_thread_is_in_the_communicator(comm):
    with comm.split(0) as own, oracle.a_bucket_for_each_tensor(), ThreadPoolExecutor(1) as logger:
        job = Parallel(own)
        model = job.place(mlp())
        job.train(model, job.wrap(sgd(model)), 2)
        logger.submit(own._group.guard.__enter__).result()
        with pytest.raises(JobError, match="two threads"):
            model[-1].bias.sum().backward()
        assert own._group._early_buckets.started == 0
        logger.submit(own._group.guard.__exit__).result()


@topic.case(only=["nccl"], ranks=[2, 3])
def nccl_buckets_use_the_side_stream(comm):
    backend, streams = comm._group.nccl, []

    def allreduce(buffer, op, call=backend.allreduce):
        streams.append(comm._group.gpu.current_stream().ptr)
        call(buffer, op)

    with (
        mock.patch.object(backend, "allreduce", allreduce),
        oracle.a_bucket_for_each_tensor(spare_bytes=1 << 30),
    ):
        oracle.assert_exact(comm, batches.uneven_and_empty_batches.program)
    assert len(list(filter(None, streams))) == 2 * 3  # Two planned passes, all but the last.


def wandering(job, seed, between_ranks, reentrant=False):
    """Passes take changing routes through shared layers, with batch norm between them.

    A route repeats before it changes, so that buckets leave on a wrong guess.
    """
    layers = job.place(nn.ModuleList(nn.Linear(4, 4) for _ in range(4)))
    first, norm = job.place(nn.Linear(4, 4)), job.place(nn.BatchNorm1d(4, eps=0.1))
    model = nn.ModuleList([first, norm, layers])
    optimizer, choose = job.wrap(sgd(model)), random.Random(seed)
    for step, (x, y) in enumerate(job.batches(9)):
        if step % 2 == 0 or choose.random() < 0.5:
            optimizer.zero_grad(set_to_none=choose.random() < 0.7)
        hidden, route = first(x), random.Random(f"{seed} {step // 3}")
        differs = between_ranks and step % 3 == 2
        for _ in range(2):
            for layer in route.choices(layers, k=route.randint(0, 3)):
                label = choose.randint(0, 2)
                chosen = (y == label if differs else y >= 0)[:, None]
                if chosen.any() or not differs:
                    change = (
                        checkpoint(layer, hidden, use_reentrant=True)
                        if reentrant
                        else layer(hidden)
                    )
                    hidden = hidden + change.tanh() * chosen
            hidden = norm(hidden)
        job.loss(hidden, y).backward()
        optimizer.step()
    return model


@topic.case(only=OVERLAPPING, ranks=[3], each=["steps", "ranks"])
def the_pass_changes_between(comm, kind):
    for reentrant in (False, True):
        assert_exact_in_buckets(
            comm, lambda job, r=reentrant: wandering(job, comm.size + 10 * r, kind == "ranks", r)
        )


@topic.case(only=OVERLAPPING, ranks=[2, 3])
def gradients_arrive_in_another_order_on_each_rank(comm):
    def program(job):
        model = job.place(nn.ModuleList([mlp(), mlp(), nn.Linear(4, 4), nn.BatchNorm1d(4)]))

        def forward(x):
            if job.rank % 2:
                return model[0](x) + model[1](model[3](model[2](x)))
            return model[1](model[3](model[2](x))) + model[0](x)

        job.train(forward, job.wrap(sgd(model)), 4)
        return model

    assert_exact_in_buckets(comm, program)


@topic.case(only=OVERLAPPING, ranks=[3])
def a_rank_skips_backward_after_regular_passes(comm):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model))
        for x, _ in job.batches(5):
            optimizer.zero_grad()
            if len(x):
                (model(x).square().sum() * job.size / 80).backward()
            optimizer.step()
        return model

    assert_exact_in_buckets(comm, program)


PROGRAMS = {
    " ".join([case.__name__, *values]): (case.program, values)
    for case, *values in [
        (batches.an_empty_rank_may_skip_the_model_and_pass_zeros,),
        (batches.accumulation_with_a_short_last_window, "every pass"),
        (batches.accumulation_with_a_short_last_window, "no_sync"),
        (parameters.unused_on_some_ranks_or_on_all,),
        (parameters.frozen_and_unfrozen_mid_run,),
        (parameters.added_mid_run,),
        (parameters.cast_and_laid_out_again_mid_run,),
        (parameters.a_gradient_that_is_sparse_on_some_ranks_and_dense_on_others,),
        (loops.checkpoints_that_share_parameters, "reentrant"),
        (loops.checkpoints_that_share_parameters, "non-reentrant"),
        (loops.grad_scaler_with_an_overflow_on_one_rank, "unfused"),
        (loops.zero_grad_that_keeps_the_tensors,),
        (loops.gan,),
        (batch_norm.gradient_penalty,),
        (models.resnet,),
    ]
}


@topic.case(only=["mpi"], ranks=[3], each=PROGRAMS)
def stays_exact(comm, name):
    program, values = PROGRAMS[name]
    assert_exact_in_buckets(comm, lambda job: program(job, *values))


@topic.case(only=OVERLAPPING, ranks=[3])
def a_later_hook_may_change_a_gradient_in_place(comm):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model))

        def prune(parameter):
            parameter.grad[0] = 0

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(prune)
        job.train(model, optimizer)
        return model

    assert_exact_in_buckets(comm, program)


def with_a_pass_that_raises(job):
    def fail(gradient):
        raise torch.OutOfMemoryError

    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    job.train(model, optimizer, 2)
    with model[0].weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
        job.train(model, optimizer, 1)
    job.train(model, optimizer, 2)
    return model


@topic.case(only=OVERLAPPING, ranks=[3])
def training_goes_on_after_a_pass_that_raised(comm):
    assert_exact_in_buckets(comm, with_a_pass_that_raises)
