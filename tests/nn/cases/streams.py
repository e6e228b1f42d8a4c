"""CUDA streams and graphs. A real GPU shows a missing wait by luck, the simulated one always."""

import time

import numpy as np
import pytest
import torch
from torch import nn

from tests.nn.cases.overlap import assert_exact_in_buckets
from tests.support import oracle
from tests.support.oracle import Topic, mlp, sgd

topic = Topic()
ON_GPUS = {"only": [], "ranks": [2, 3]}


@topic.case(**ON_GPUS)
def training_runs_on_a_stream_of_the_users(comm):
    def program(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            model = job.place(mlp(nn.BatchNorm1d(6)))
            job.train(model, job.wrap(sgd(model), model), 4)
            torch.cuda.current_stream().synchronize()
        return model

    assert_exact_in_buckets(comm, program)


@topic.case(**ON_GPUS)
def branches_of_the_model_run_on_streams_of_their_own(comm):
    """Each branch's backward runs on its stream too, and a bucket may hold gradients of both."""

    def program(job):
        model, side = job.place(nn.ModuleList([mlp(), mlp()])), torch.cuda.Stream()

        def forward(x):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                first = model[1](x)
            second = model[0](x)
            main.wait_stream(side)
            return first + second

        job.train(forward, job.wrap(sgd(model)), 4)
        return model

    oracle.assert_exact(comm, program)
    assert_exact_in_buckets(comm, program)


@topic.case(**ON_GPUS)
def arrays_of_one_shape_are_averaged_on_two_streams(comm):
    arrays = []
    for number in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            arrays.append(torch.full([1000], 6.0 * comm.rank + number, device=comm.device))
            comm.mean_gradients(arrays[-1:])
    torch.cuda.synchronize()
    means = [[3.0 * (comm.size - 1) + number] * 1000 for number in range(2)]
    torch.testing.assert_close([array.tolist() for array in arrays], means, rtol=1e-6, atol=0)


@topic.case(**ON_GPUS)
def cupy_arrays_on_a_stream_of_their_own_beside_torch(comm):
    """So many shapes that flat buffers are dropped, and torch could take their memory."""
    import cupy

    arrays, stream = [], cupy.cuda.Stream(non_blocking=True)
    for length in range(1, 8):
        with stream:
            arrays.append(cupy.asarray(np.full(length, 6.0 * comm.rank)))
            comm.mean_gradients(arrays[-1:])
        torch.ones(length, device=comm.device)
    with stream:
        np.testing.assert_allclose(np.concatenate([a.get() for a in arrays]), 3 * (comm.size - 1))


@topic.case(**ON_GPUS)
def a_graph_can_be_captured_right_after_a_collective(comm):
    x = torch.ones(4, device=comm.device)
    for _ in range(2):  # The monitor may have had its look just before the first capture.
        graph, before = torch.cuda.CUDAGraph(), comm.allreduce(x).clone()
        with torch.cuda.graph(graph):
            x.mul_(2)
            time.sleep(0.25)
        graph.replay()
        assert torch.equal(x, 2 * before)


@topic.case(only=["nccl"], ranks=[2])
def packing_gradients_inside_a_graph_is_refused(comm):
    x = torch.full([11], 2.0 * comm.rank, device=comm.device)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="graphed"),
    ):
        comm.mean_gradients([x.mul_(1)])
    comm.mean_gradients([x])
    assert x.tolist() == [1] * 11


@topic.case(only=["nccl"], ranks=[2])
def a_graph_can_hold_a_collective(comm):
    x, graph = comm.allreduce(torch.ones(4, device=comm.device)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.allreduce(x)
        time.sleep(0.25)
    graph.replay()
    graph.replay()
    assert x.tolist() == [comm.size**3] * 4
