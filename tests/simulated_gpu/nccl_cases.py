"""Programs for two ranks that break one rule of NCCL each. test_rules.py runs them."""

import os
import threading
import time
from unittest import mock

import cupy
import pytest
import torch
from cupy.cuda import nccl
from mpi4py import MPI
from torch import nn

from tests.simulated_gpu import counts, streams, violations
from tests.simulated_gpu import nccl as simulated
from tests.simulated_gpu.device_cases import reported

WORLD, RANK = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM


def connect(gpu=RANK):
    with cupy.cuda.Device(gpu):
        return nccl.NcclCommunicator(2, WORLD.bcast(nccl.get_unique_id()), RANK)


@pytest.fixture
def comm():
    """A communicator and a stream, both of which a case may leave stuck."""
    torch.cuda.set_device(RANK)
    with torch.cuda.stream(torch.cuda.Stream()):
        yield (communicator := connect())
    WORLD.barrier()
    with streams.lock:
        communicator._break_down("")
        streams.shared.crash = None
        simulated._latest_on_gpu.clear()
    assert not violations.take()


def stream():
    return torch.cuda.current_stream().cuda_stream


def allreduce(comm, x, count=None, datatype=FLOAT, op=SUM):
    comm.allReduce(x.data_ptr(), x.data_ptr(), count or len(x), datatype, op, stream())
    return x


def ones(count):
    return torch.ones(count, device="cuda")


def test_calls_in_place_give_their_results(comm):
    x = torch.arange(4.0, device="cuda") + 10 * RANK
    mine = x[2 * RANK :].data_ptr()
    comm.reduceScatter(x.data_ptr(), mine, 2, FLOAT, SUM, stream())
    comm.allGather(mine, x.data_ptr(), 2, FLOAT, stream())
    assert x.tolist() == [10, 12, 14, 16]
    x += RANK
    comm.broadcast(x.data_ptr(), x.data_ptr(), 4, FLOAT, 1, stream())
    assert allreduce(comm, x).tolist() == [22, 26, 30, 34]


DIFFERENT_CALLS = {
    "order": lambda comm, x: comm.broadcast(x.data_ptr(), x.data_ptr(), 4, FLOAT, 0, stream()),
    "count": lambda comm, x: allreduce(comm, x, count=3),
    "dtype": lambda comm, x: allreduce(comm, x, datatype=nccl.NCCL_INT32),
    "operation": lambda comm, x: allreduce(comm, x, op=nccl.NCCL_MAX),
}


@pytest.mark.parametrize("kind", DIFFERENT_CALLS)
def test_the_ranks_must_make_the_same_call(comm, kind):
    x = ones(4)
    with pytest.raises(RuntimeError, match="NCCL calls differ"):
        (DIFFERENT_CALLS[kind] if RANK else allreduce)(comm, x)
        x.tolist()
    assert violations.take()


def test_buffers_overlap_only_at_the_ranks_own_offset(comm):
    x = ones(4)
    theirs = x[2 * (1 - RANK) :].data_ptr()
    with reported("not as in-place"):
        comm.allGather(theirs, x.data_ptr(), 2, FLOAT, stream())
    with reported("not as in-place"):
        comm.reduceScatter(x.data_ptr(), theirs, 2, FLOAT, SUM, stream())


def test_buffers_are_on_the_device_and_long_enough(comm):
    with reported("host address"):
        allreduce(comm, torch.ones(4))
    with reported("past the end"):
        allreduce(comm, ones(4), count=5)


def test_a_call_races_like_a_kernel(comm):
    x = allreduce(comm, ones(4))
    with torch.cuda.stream(torch.cuda.Stream()), reported("write on .* by NCCL's allReduce"):
        x.sum()
    assert x.tolist() == [2] * 4


def test_one_thread_at_a_time(comm):
    x, inside, over = ones(4), threading.Event(), threading.Event()

    def stay_inside(*arguments):
        inside.set()
        over.wait()

    with mock.patch.object(comm, "_launch", stay_inside):
        thread = threading.Thread(target=allreduce, args=(comm, x))
        thread.start()
        inside.wait()
        try:
            with reported("two threads"):
                allreduce(comm, x)
        finally:
            over.set()


def test_calls_on_two_communicators_must_be_ordered(comm):
    other, x = connect(), allreduce(comm, ones(4))
    with torch.cuda.stream(torch.cuda.Stream()), reported("can deadlock"):
        allreduce(other, ones(4))
    assert allreduce(other, x).tolist() == [4] * 4


@pytest.mark.parametrize("op", [nccl.NCCL_MAX, nccl.NCCL_MIN])
def test_max_and_min_drop_nan(comm, op):
    x = ones(2)
    x[RANK] = torch.nan
    assert allreduce(comm, x, op=op).tolist() == [1, 1]


def test_a_call_never_ends_after_an_asynchronous_error(comm):
    comm.check_async_error()
    comm._break_down()
    _x, event = allreduce(comm, ones(4)), torch.cuda.current_stream().record_event()
    for _ in range(10):
        assert not event.query()
        time.sleep(0.01)
    with pytest.raises(nccl.NcclError, match="REMOTE_ERROR"):
        comm.check_async_error()


def test_ranks_share_a_gpu_only_as_different_hosts():
    with pytest.raises(nccl.NcclError, match="two ranks are on one GPU"):
        connect(gpu=0)
    with mock.patch.dict(os.environ, NCCL_HOSTID=f"{RANK}"):
        connect(gpu=0)


def test_bytes_and_early_buckets_are_counted(comm):
    weights = [nn.Parameter(ones(100)) for _ in range(3)]
    end_step = torch.optim.SGD(weights).step

    def send(weight):
        allreduce(comm, weight.grad)

    for weight in weights:
        weight.register_post_accumulate_grad_hook(send)
    end_step()
    ((weights[0].sin() * weights[1]).sin() * weights[2]).sum().backward()
    end_step()
    torch.cuda.current_stream().synchronize()
    step = counts.steps[-1]
    assert (step.bytes_sent, step.buckets, step.early_buckets) == (3 * 400, 3, 2)


def graph_of_a_sum(comm, x):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would wait for the streams that are stuck.
    try:
        allreduce(comm, x)
    finally:
        graph.capture_end()
    return graph


def test_a_call_is_run_once_before_it_is_captured(comm):
    with reported("cannot be captured"):
        graph_of_a_sum(comm, ones(4))


@pytest.mark.parametrize("other", ["an eager call", "another graph"])
def test_all_ranks_replay_the_same_capture(comm, other):
    x = allreduce(comm, ones(4))
    graphs = [graph_of_a_sum(comm, x) for _ in range(2)]
    graphs[0].replay()
    assert x.tolist() == [4] * 4
    with pytest.raises(RuntimeError, match="NCCL calls differ"):
        allreduce(comm, x) if RANK and other == "an eager call" else graphs[RANK].replay()
        x.tolist()
    assert violations.take()
    for each in graphs:
        each.reset()


def test_graphs_are_destroyed_before_their_communicator(comm):
    x = allreduce(comm, ones(4))
    graph = graph_of_a_sum(comm, x)
    assert x.tolist() == [2] * 4
    with reported("waits for ever"):
        comm.destroy()
    graph.reset()
    comm.destroy()
