"""shard_gradients=True: a reduce-scatter, and an allgather that the next forward overlaps."""

import copy
import gc
import io
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn, optim

import dpar
from dpar import JobError
from dpar.sync import arriving
from dpar.sync.bucket import Bucket
from dpar.sync.shards import GatherBucket, ScatterBucket
from tests.nn.cases import batches, loops, models, overlap, parameters
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, OVERLAPPING, Parallel, Topic, mlp, sgd

topic = Topic()
OPTIONS = {"shard": True, "shard_gradients": True}


@contextmanager
def as_a_large_model():
    with (
        oracle.a_bucket_for_each_tensor(),
        mock.patch("dpar.optim.sharding._SMALLEST_PIECE", 1),
        mock.patch.object(arriving, "has_compiled", lambda: False),  # Earlier cases have.
    ):
        yield


def assert_exact(comm, program, setting=as_a_large_model):
    """In all but the gradients, which are whole on no rank."""
    with setting():
        actual, expected = (
            {name: v for name, v in oracle.values_of(each).items() if not name.endswith(".grad")}
            for each in oracle.run_both(comm, program, **OPTIONS)
        )
    oracle.assert_identical_on_all_ranks(comm, actual)
    oracle.assert_close(actual, expected)


PROGRAMS = {
    " ".join([case.__name__, *values]): (case.program, values)
    for case, *values in [
        (batches.uneven_and_empty_batches,),
        (batches.accumulation_with_a_short_last_window, "every pass"),
        (batches.accumulation_with_a_short_last_window, "no_sync to the end"),
        (parameters.unused_on_some_ranks_or_on_all,),
        (parameters.frozen_and_unfrozen_mid_run,),
        (parameters.added_mid_run,),
        (parameters.tied,),
        (parameters.cast_and_laid_out_again_mid_run,),
        (parameters.channels_last,),
        (parameters.transposed_strided_scalar_and_empty,),
        (parameters.complex_parameters,),
        (parameters.a_gradient_that_is_sparse_on_some_ranks_and_dense_on_others,),
        (loops.every_optimizer, "Adafactor"),
        (loops.closures_of_first_order_optimizers,),
        (loops.zero_grad_that_keeps_the_tensors,),
        (loops.checkpoints_that_share_parameters, "reentrant"),
        (loops.gan,),
        (models.lstm_on_packed_sequences,),
        (models.transformer,),
    ]
}


@topic.case(ranks=[3], only=["shm", "mpi"], each=PROGRAMS)
def stays_exact(comm, name):
    program, values = PROGRAMS[name]
    assert_exact(comm, lambda job: program(job, *values))


@topic.case(ranks=[3], only=["mpi"], each=["steps", "ranks"])
def the_pass_changes_between(comm, kind):
    assert_exact(comm, lambda job: overlap.wandering(job, 7, kind == "ranks", kind == "ranks"))


@topic.case(ranks=[1, 2, 3, 4], only=None)
def clipping_by_the_shards_with_buckets_of_the_usual_size(comm):
    def program(job):
        model = job.place(nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 401), nn.Linear(401, 3)))
        optimizer, norms = job.wrap(optim.AdamW(model.parameters())), []
        for x, y in job.batches():
            optimizer.zero_grad()
            job.loss(model(x), y).backward()
            torch.autograd.grad(model(x).sum(), model[0].weight)  # This must leave `.grad` alone.
            if isinstance(job, Parallel):
                shard = optimizer.gradient_shard()
                squares = sum((each.square().sum() for each in shard), x.new_zeros(()))
                norms.append(comm.allreduce(squares).sqrt())
                for each in model.parameters():
                    each.grad.mul_((0.1 / (norms[-1] + 1e-6)).clamp(max=1))
            else:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        return model, norms

    assert_exact(comm, program, setting=nullcontext)


@topic.case(**FEW)
def without_sharding_the_shards_still_hold_each_element_once(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    job.train(model, optimizer, 1)
    mine = [each.numel() for each in optimizer.gradient_shard()]
    together = [count for counts in comm.allgather_object(mine) for count in counts]
    assert sorted(together) == sorted(each.numel() for each in model.parameters())


@topic.case(only=["mpi"], ranks=[2, 3])
def forward_waits_for_each_layer_only_when_it_gets_there(comm):
    job, waiting, kinds = Parallel(comm, **OPTIONS), [], set()

    def make(bucket, *arguments, make=Bucket.__init__):
        kinds.add(type(bucket))
        make(bucket, *arguments)

    def count(*_):
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        waiting.append(len(arriving.arriving.waiting))

    with as_a_large_model(), mock.patch.object(Bucket, "__init__", make):
        model = job.place(nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.BatchNorm1d(6)))
        optimizer = job.wrap(sgd(model))
        job.train(model, optimizer, 2)
        for layer in model:
            layer.register_forward_hook(count)
        job.train(model, optimizer, 1)
    assert waiting == [4, 2, 0]
    assert kinds == {ScatterBucket, GatherBucket}
    oracle.assert_identical_on_all_ranks(comm, model.state_dict())


def through_a_new_alias(model):
    aliases = []

    def forward(x):
        if len(aliases) > 2:
            return model(x + (x @ aliases[-1].T)[:, :4])
        aliases.append(model[0].weight.detach() if len(aliases) == 2 else None)
        return model(x)

    return forward


def through_torchscript(model):
    scripted = torch.jit.script(model)
    return lambda x: scripted(x) * sum(each.square().sum() for each in model.parameters())


def through_torchscript_after_one_look(model):
    scripted, calls = torch.jit.script(model), []

    def forward(x):
        calls.append([each.norm() for each in model.parameters() if len(calls) == 1])
        return scripted(x)

    return forward


def read_between_steps(model):
    def forward(x):
        twin, file = copy.deepcopy(model), io.BytesIO()
        assert {type(each) for each in twin.parameters()} == {nn.Parameter}
        torch.save(model.state_dict(), file)
        file.seek(0)
        return model(x) * twin(x).detach() + torch.load(file)["2.bias"]

    return forward


def compiled_after_some_steps(model):
    forwards = iter([model, model, model])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    return lambda x: next(forwards, compiled)(x)


@topic.case(
    only=["mpi"],
    ranks=[2],
    each=[
        through_a_new_alias,
        through_torchscript,
        through_torchscript_after_one_look,
        read_between_steps,
        compiled_after_some_steps,
    ],
)
def no_reader_sees_a_parameter_before_it_arrives(comm, reader):
    def program(job):
        model = job.place(mlp())
        job.train(reader(model), job.wrap(sgd(model)), 4)
        return model

    assert_exact(comm, program)


@topic.case(only=[], ranks=[2])
def forward_may_move_to_another_stream(comm):
    def program(job):
        model, side = job.place(mlp()), torch.cuda.Stream()
        job.train(model, job.wrap(sgd(model)))
        x = torch.ones(2, 4, dtype=torch.float64, device=job.device)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.no_grad():
            return model(x).cpu()

    assert_exact(comm, program)


@topic.case(only=OVERLAPPING, ranks=[3])
def training_goes_on_after_a_pass_that_raised(comm):
    assert_exact(comm, overlap.with_a_pass_that_raises)


@topic.case(only=["mpi"], ranks=[2])
def a_model_may_be_scripted_once_its_parameters_have_arrived(comm):
    def program(job):
        model, file = job.place(mlp()), io.BytesIO()
        job.train(model, optimizer := job.wrap(sgd(model)))
        if isinstance(job, Parallel):
            optimizer.wait_for_parameters()
        torch.jit.save(torch.jit.script(model), file)
        return torch.jit.load(io.BytesIO(file.getvalue())).state_dict()

    assert_exact(comm, program)


@topic.case(only=["mpi"], ranks=[2], gpu=False, each=[False, True])
def a_dropped_model_is_freed(comm, shard_gradients):
    job, weights = Parallel(comm, shard=True, shard_gradients=shard_gradients), []
    with as_a_large_model():
        for _ in range(2):
            model = job.place(mlp())
            job.train(model, job.wrap(sgd(model), model))
            weights.append(weakref.ref(model[0].weight))
    gc.collect()
    assert weights[0]() is None


@topic.case(**ONCE)
def writing_into_a_gradient_that_a_step_left_behind_is_refused(comm):
    job = Parallel(comm, **OPTIONS)
    with as_a_large_model():
        model = job.place(mlp())
        job.train(model, optimizer := job.wrap(sgd(model), model), 1)
        model[0].weight.grad.fill_(comm.rank + 1)
        with pytest.raises(JobError, match=r"0\.weight was written in place after step"):
            optimizer.step()


@topic.case(**ONCE)
def what_needs_whole_gradients_is_refused(comm):
    for options in ({}, {"shard": True, "double_buffering": True}):
        with pytest.raises(ValueError, match="shard_gradients needs shard"):
            dpar.create_multi_node_optimizer(sgd(mlp()), comm, shard_gradients=True, **options)
    with pytest.raises(JobError, match="GradScaler cannot work with shard_gradients"):
        loops.grad_scaler_with_an_overflow_on_one_rank.program(Parallel(comm, **OPTIONS), "unfused")
