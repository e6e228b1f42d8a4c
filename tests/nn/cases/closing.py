"""What closing a communicator does to the optimizers, layers and threads that use it."""

import threading

import pytest
import torch
from torch import nn

import dpar
from tests.support import oracle
from tests.support.oracle import FEW, Parallel, Topic, mlp, normed_mlp, sgd

topic = Topic()


def exchange_threads():
    return sum(each.name == "dpar-exchange" for each in threading.enumerate())


@topic.case(**FEW)
def a_model_moves_on_to_another_communicator(comm):
    def program(job):
        model = job.place(normed_mlp())
        for _ in range(2):
            with comm.split(0) as own:
                stage = Parallel(own) if isinstance(job, Parallel) else job
                stage.train(stage.place(model), stage.wrap(sgd(model), model))
        return model

    oracle.assert_exact(comm, program)


@topic.case(**FEW, each=["fresh", "stale"])
def gradients_are_local_again_and_a_step_is_refused(comm, kind):
    with comm.split(0) as own:
        job = Parallel(own, double_buffering=kind == "stale")
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model))
        job.train(model, optimizer)
    optimizer.zero_grad()
    (model[0].bias.sum() * comm.rank).backward()
    assert model[0].bias.grad.tolist() == [comm.rank] * 6
    with pytest.raises(dpar.JobError, match="communicator is closed"):
        optimizer.step()


@topic.case(only=["shm", "mpi", "two hosts"], ranks=[3])
def a_gradient_in_flight_arrives_and_its_threads_end(comm):
    before = exchange_threads()
    with comm.split(0) as own:
        weight = nn.Parameter(torch.zeros(300_000, device=comm.device))
        optimizer = torch.optim.SGD([weight])
        dpar.create_multi_node_optimizer(optimizer, own, double_buffering=True)
        (weight.sum() * 3 * comm.rank).backward()
        optimizer.step()
        assert exchange_threads() > before or comm.device != "cpu"
    assert exchange_threads() == before
    assert (optimizer.state_dict()["dpar_stale_gradients"][0] == 3).all()


@topic.case(only=["nccl"], ranks=[2, 3])
def overlap_comes_back_when_a_second_nccl_communicator_closes(comm):
    job, started = Parallel(comm), []
    model = job.place(mlp(nn.Linear(6, 6)))
    optimizer = job.wrap(sgd(model))
    model[0].weight.register_hook(lambda _: started.append(comm._group._early_buckets.started))
    with oracle.a_bucket_for_each_tensor():
        job.train(model, optimizer, 2)
        with comm.split(0) as second:
            job.train(model, optimizer, 2)
            second.allreduce(torch.ones(1, device=comm.device))
        job.train(model, optimizer, 3)
    assert [count > 0 for count in started] == [False, True, False, False, False, False, True]
