"""Gradients may travel in 16 bits."""

import torch

from tests.support import oracle
from tests.support.oracle import Parallel, Topic, mlp, sgd

topic = Topic()

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@topic.case(ranks=[2, 3, 4], each=DTYPES)
def gradients_are_rounded_to_the_wire_and_no_further(comm, name):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0))
        job.train(model, optimizer)
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    actual, expected = oracle.run_both(comm, program, wire_dtype=name)
    oracle.assert_identical_on_all_ranks(comm, actual)
    assert torch.equal(actual, actual.to(DTYPES[name]).double())
    oracle.assert_close(actual, expected, 2 * torch.finfo(DTYPES[name]).eps * expected.abs().max())


@topic.case(ranks=[2, 4], each=DTYPES)
def large_gradients_do_not_overflow_in_the_sum(comm, name):
    parameter = torch.zeros(2, device=comm.device, requires_grad=True)
    Parallel(comm, wire_dtype=DTYPES[name]).wrap(torch.optim.SGD([parameter]))
    parameter.backward(parameter.new_tensor([49152, -1]))
    assert parameter.grad.tolist() == [49152, -1]


@topic.case(ranks=[2, 3])
def each_optimizer_has_its_own_wire(comm):
    def program(job):
        model = job.place(mlp())
        job.wrap(sgd(model[0]))
        job.options = {"wire_dtype": "bf16"}
        job.wrap(sgd(model[2]))
        x, y = next(job.batches())
        job.loss(model(x), y).backward()
        return model

    actual, expected = oracle.run_both(comm, program)
    oracle.assert_close(actual[0], expected[0])
    assert torch.equal(actual[2].weight.grad, actual[2].weight.grad.bfloat16().double())


@topic.case(ranks=[3])
def sharded_replicas_stay_identical(comm):
    job = Parallel(comm, wire_dtype="fp16", shard=True)
    model = job.place(mlp(), torch.float32)
    job.train(model, job.wrap(sgd(model)), dtype=torch.float32)
    oracle.assert_identical_on_all_ranks(comm, model)
