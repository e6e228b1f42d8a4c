"""shard=True changes who updates what, and no result."""

import copy
import inspect
import warnings

import pytest
import torch
from torch import nn, optim

from dpar import MismatchError
from tests.nn.cases import batches, loops, models, parameters, replicas
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Topic, mlp, sgd

topic = Topic()

SHARDABLE = [name for name in loops.OPTIMIZERS if name != "LBFGS"]


def offering(option):
    return [n for n in SHARDABLE if option in inspect.signature(getattr(optim, n)).parameters]


def assert_exact_sharded(comm, case, *values, **options):
    oracle.assert_exact(comm, lambda job: case.program(job, *values, **options), shard=True)


@topic.case(ranks=[3], only=["shm", "mpi"], each=SHARDABLE)
def every_optimizer(comm, name):
    assert_exact_sharded(comm, loops.every_optimizer, name)


@topic.case(ranks=[3], only=["shm"], each=offering("foreach"))
def foreach(comm, name):
    assert_exact_sharded(comm, loops.every_optimizer, name, foreach=True)


@topic.case(**FEW, each=offering("fused"))
def fused_and_channels_last(comm, name):
    def program(job):
        model = job.place(parameters.convolutions()).to(memory_format=torch.channels_last)
        job.train(model, job.wrap(loops.make_optimizer(name, model, fused=True)), shape=(2, 3, 3))
        return model

    if name != "Adagrad" or comm.device == "cpu":
        oracle.assert_exact(comm, program, shard=True)


PROGRAMS = {
    " ".join([case.__name__, *values]): (case, *values)
    for case, *values in [
        (batches.uneven_and_empty_batches,),
        (batches.accumulation_with_a_short_last_window, "no_sync to the end"),
        (parameters.unused_on_some_ranks_or_on_all,),
        (parameters.frozen_and_unfrozen_mid_run,),
        (parameters.added_mid_run,),
        (parameters.tied,),
        (parameters.moved_and_cast_after_wrapping,),
        (parameters.cast_and_laid_out_again_mid_run,),
        (parameters.channels_last,),
        (parameters.transposed_strided_scalar_and_empty,),
        (parameters.complex_parameters,),
        (parameters.sparse_embedding_gradients, "SparseAdam"),
        (parameters.sparse_embedding_gradients, "SGD"),
        (parameters.sparse_embedding_gradients, "Adagrad"),
        (loops.closures_of_first_order_optimizers,),
        (loops.schedulers, "before"),
        (loops.schedulers, "after"),
        (loops.stock_clipping,),
        (loops.grad_scaler_with_an_overflow_on_one_rank, "unfused"),
        (loops.grad_scaler_with_an_overflow_on_one_rank, "fused"),
        (loops.zero_grad_that_keeps_the_tensors,),
        (loops.gan,),
        (loops.checkpoints_that_share_parameters, "reentrant"),
        (models.resnet,),
        (models.lstm_on_packed_sequences,),
        (models.transformer,),
        (replicas.existing_optimizer_state_is_kept, "Adam"),
        (replicas.state_that_only_rank_0_has_reaches_the_others,),
    ]
}


@topic.case(**FEW, each=PROGRAMS)
def stays_exact(comm, name):
    assert_exact_sharded(comm, *PROGRAMS[name])


@topic.case(ranks=[2, 3, 4])
def on_every_set_up(comm):
    assert_exact_sharded(comm, loops.every_optimizer, "AdamW")


@topic.case(ranks=[4])
def more_ranks_than_parameters(comm):
    def program(job):
        model = job.place(nn.PReLU())
        job.train(model, job.wrap(optim.Adam(model.parameters(), foreach=True)))
        return model

    oracle.assert_exact(comm, program, shard=True)


class NormalisedMomentum(optim.SGD):
    """Divides by the norm of each tensor's gradient, or of all of them together."""

    together = False

    def step(self):
        gradients = [each.grad for group in self.param_groups for each in group["params"]]
        total = nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient /= total if self.together else gradient.norm()
        super().step()


def train_normalised(job, together):
    model = job.place(mlp())
    optimizer = NormalisedMomentum(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.together = together
    job.train(model, job.wrap(optimizer))
    if not together and job.size > 1:
        assert sum(job.comm.allgather_object(len(optimizer.state))) == 4
    return model.state_dict(), optimizer.state_dict()["state"]


@topic.case(**FEW, each=["unknown", "LBFGS"])
def optimizers_that_may_couple_parameters_warn_and_stay_whole(comm, kind):
    with warnings.catch_warnings(record=True, action="always") as caught:
        if kind == "LBFGS":
            assert_exact_sharded(comm, loops.every_optimizer, "LBFGS")
        else:
            oracle.assert_exact(comm, lambda job: train_normalised(job, True), shard=True)
    text = "LBFGS is not sharded" if kind == "LBFGS" else 'pass shard="tensors"'
    assert sum(text in str(each.message) for each in caught) == (comm.rank == 0)


@topic.case(**FEW)
def whole_tensors_of_an_unknown_optimizer(comm):
    oracle.assert_exact(comm, lambda job: train_normalised(job, False), shard="tensors")


def share_of_state(optimizer):
    held = [value for state in optimizer.state.values() for value in state.values()]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    whole = 2 * sum(each.nbytes for each in parameters if each.requires_grad)
    return sum(each.untyped_storage().nbytes() for each in held) / whole


@topic.case(only=["shm"], ranks=[2, 3, 4])
def each_rank_holds_about_its_share_of_the_state(comm):
    job = Parallel(comm, shard=True)
    model = job.place(nn.Sequential(nn.Linear(4, 90), nn.Linear(90, 90), nn.Linear(90, 50)))
    model[2].requires_grad_(False)
    optimizer = job.wrap(optim.Adam(model.parameters()))
    job.train(model, optimizer, 1)
    assert share_of_state(optimizer) == pytest.approx(1 / comm.size, rel=0.1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert share_of_state(optimizer) == pytest.approx(1 / comm.size, rel=0.1)


@topic.case(ranks=[3], only=["shm"], each=SHARDABLE)
def state_passes_between_sharded_and_plain(comm, name):
    def program(job):
        model, states = job.place(mlp(bias=False)), []
        for shard in (True, False, True):
            job.options = {"shard": shard}
            optimizer = job.wrap(loops.make_optimizer(name, model))
            if states:
                optimizer.load_state_dict(copy.deepcopy(states[-1]))
            job.train(model, optimizer, 2)
            states.append(optimizer.state_dict())
        return model, [state["state"] for state in states]

    oracle.assert_exact(comm, program)


@topic.case(**ONCE)
def state_dict_on_one_rank_alone_is_named(comm):
    optimizer = Parallel(comm, shard=True).wrap(sgd(mlp()))
    with pytest.raises(MismatchError, match=r"state_dict\(\) of a sharded optimizer"):
        optimizer.state_dict() if comm.rank == 0 else comm.barrier()
