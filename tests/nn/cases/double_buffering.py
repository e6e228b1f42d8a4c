"""Each step applies the previous step's mean gradient."""

import copy
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from dpar import JobError
from dpar.sync import bucket
from dpar.sync.exchange import Exchange
from tests.nn.cases import batches, loops, parameters
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Plain, Topic, normed_mlp, sgd

topic = Topic()


class OneStepStale(Plain):
    def wrap(self, optimizer, model=None):
        held = {}

        def swap(*_):
            for group in optimizer.param_groups:
                for each in group["params"]:
                    previous, held[each] = held.get(each), each.grad
                    each.grad = None if previous is None else previous.to(each)

        optimizer.register_step_pre_hook(swap)
        return super().wrap(optimizer)


def settle(comm):
    """Wait for the last step's gradients, which are still travelling."""
    comm._group.shared(Exchange).drain()


def assert_one_step_stale(comm, program, **options):
    torch.manual_seed(0)
    actual = program(Parallel(comm, double_buffering=True, **options))
    settle(comm)
    torch.manual_seed(0)
    expected = program(OneStepStale(comm.device))
    oracle.assert_identical_on_all_ranks(comm, actual)
    oracle.assert_close(actual, expected)
    return actual


@topic.case(**oracle.EVERYWHERE)
def equals_the_stale_oracle_and_not_the_fresh_one(comm):
    program = batches.uneven_and_empty_batches.program
    with oracle.a_bucket_for_each_tensor():
        actual = assert_one_step_stale(comm, program)
    torch.manual_seed(0)
    assert (actual[0].weight - program(Plain(comm.device))[0].weight).abs().max() > 1e-4


PROGRAMS = {
    " ".join([case.__name__, *values]): (case.program, values)
    for case, *values in [
        (batches.accumulation_with_a_short_last_window, "no_sync"),
        (parameters.frozen_and_unfrozen_mid_run,),
        (parameters.added_mid_run,),
        (parameters.channels_last,),
        (parameters.transposed_strided_scalar_and_empty,),
        (loops.schedulers, "after"),
    ]
}


@topic.case(ranks=[1, 3], only=["shm"], each=PROGRAMS)
def other_loops(comm, name):
    program, values = PROGRAMS[name]
    assert_one_step_stale(comm, lambda job: program(job, *values))


@topic.case(ranks=[1, 3], each=["to none", "to zero"])
def parameters_that_some_steps_do_not_use(comm, kind):
    def program(job):
        model = job.place(parameters.Branching())
        optimizer = job.wrap(sgd(model))
        for step, (x, y) in enumerate(job.batches(6)):
            optimizer.zero_grad(set_to_none=kind == "to none")
            job.loss(model(x, (y == 0) & (step not in (0, 3))), y).backward()
            optimizer.step()
        return model

    assert_one_step_stale(comm, program)


@topic.case(**FEW)
def with_sharding(comm):
    assert_one_step_stale(comm, batches.uneven_and_empty_batches.program, shard=True)


@topic.case(ranks=[1, 3], each=["whole", "sharded"])
def the_gradient_in_flight_passes_through_state_dict(comm, kind):
    def program(job):
        model = job.place(normed_mlp())
        optimizer = job.wrap(sgd(model))
        job.train(model, optimizer, 2)
        if isinstance(job, Parallel):
            saved = copy.deepcopy((model, optimizer.state_dict()))
            job.train(model, optimizer, 1)  # Training on must not change what was saved.
            model, resumed = saved[0], job.wrap(sgd(saved[0]))
            resumed.load_state_dict(saved[1])
            job.train(model, resumed, 2)
        else:
            job.train(model, optimizer, 2)
        return model

    assert_one_step_stale(comm, program, shard=kind == "sharded")


@topic.case(**ONCE)
def sparse_gradients_are_refused(comm):
    job = Parallel(comm, double_buffering=True)
    model = job.place(nn.Embedding(3, 2, sparse=True))
    optimizer = job.wrap(torch.optim.SGD(model.parameters()), model)
    model(torch.tensor([1], device=comm.device)).sum().backward()
    with pytest.raises(JobError, match="cannot carry the sparse gradient of weight"):
        optimizer.step()


@topic.case(ranks=[1, 3])
def two_optimizers(comm):
    # The generator's pass leaves gradients on the critic that no step sends.
    assert_one_step_stale(comm, lambda job: [each.state_dict() for each in loops.gan.program(job)])


@topic.case(ranks=[2], only=["mpi"], gpu=False)
def a_dropped_optimizer_keeps_its_buffer_until_the_transfer_ends(comm):
    memory, owners, alive, dropped = [], weakref.WeakSet(), [], threading.Event()
    backend = type(comm._group.host)

    def allocate(flat, allocate=bucket.Flat.allocate):
        allocate(flat)
        memory.append(flat._owner)  # Kept, so that the test cannot crash.
        owners.add(flat)

    def slow_allreduce(*arguments, allreduce=backend.allreduce):
        if threading.current_thread() is not threading.main_thread():
            dropped.wait(5)
            alive.append(len(owners))
        allreduce(*arguments)

    with (
        mock.patch.object(bucket.Flat, "allocate", allocate),
        mock.patch.object(backend, "allreduce", slow_allreduce),
    ):
        job = Parallel(comm, double_buffering=True)
        model = job.place(normed_mlp())
        job.train(model, job.wrap(sgd(model)), 1)
        gc.collect()
        dropped.set()
        settle(comm)
    assert alive == [1]
