"""torch.distributed's operations on the dpar process group, which the launch's ranks all join."""

import functools
import importlib
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from dpar import JobError, MismatchError
from dpar.adapters import groups
from dpar.host import detect_launch
from tests.support import launch
from tests.support.suite import Suite

suite = Suite(__file__)

ORACLES = {
    "SUM": lambda rows: rows.sum(0),
    "AVG": lambda rows: rows.mean(0),
    "PRODUCT": lambda rows: rows.prod(0),
    "MIN": lambda rows: rows.amin(0),
    "MAX": lambda rows: rows.amax(0),
}


def case(function=None, *, gpu=True, **options):
    """A case for the set-up that holds the whole launch. It gets the rank, size and device."""
    if function is None:
        return functools.partial(case, gpu=gpu, **options)

    @functools.wraps(function)
    def run(comm, *values):
        if comm.size == detect_launch().size:
            importlib.import_module("dpar.distributed")  # Which starts the default group.
            function(comm.rank, comm.size, comm.device, *values)

    return suite.case(run, ranks=[3, 4], only=["shm"], gpu=gpu, **options)


def everyones(size, shape, device, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(1, 7, (size, *shape), generator=generator).to(device, dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-15, atol=0)


@case(each=ORACLES)
def reductions(rank, size, device, name):
    op, rows = getattr(ReduceOp, name), everyones(size, [size, 3], device)
    expected = ORACLES[name](rows)
    for mine in (rows[rank].clone(), rows[rank].T.contiguous().T):
        dist.all_reduce(mine, op)
        same(mine, expected)

    mine = rows[rank].clone()
    dist.reduce(mine, 1, op)
    same(mine, expected if rank == 1 else rows[rank])

    part = rows.new_empty(3)
    dist.reduce_scatter_tensor(part, rows[rank].flatten(), op)
    same(part, expected[rank])
    dist.reduce_scatter(part.zero_(), list(rows[rank]), op)
    same(part, expected[rank])

    sizes = [0, *[1] * (size - 2), 2]
    part = rows.new_empty(sizes[rank], 3)
    dist.reduce_scatter(part, list(rows[rank].split(sizes)), op)
    same(part, expected.split(sizes)[rank])


@case
def unusual_reductions(rank, size, device):
    rows = everyones(size, [5], device, torch.int64)
    for op, function in [("BAND", torch.bitwise_and), ("BOR", torch.bitwise_or)]:
        dist.all_reduce(mine := rows[rank].clone(), getattr(ReduceOp, op))
        same(mine, functools.reduce(function, rows))
    dist.all_reduce(mine := rows[rank].double(), dist._make_nccl_premul_sum(0.5))
    same(mine, rows.sum(0).double() / 2)
    dist.all_reduce(mine := torch.complex(rows[rank].double(), -rows[rank].double()))
    same(mine.imag, -rows.sum(0).double())
    dist.all_reduce(large := torch.full([2], 49152.0, device=device).half(), ReduceOp.AVG)
    assert large.tolist() == [49152] * 2

    dense = torch.zeros(size, size + 1, 2, device=device)
    for each in range(1, size):
        dense[each, [each, 0]] = each
    dist.all_reduce(sparse := dense[rank].to_sparse(1))
    same(sparse.to_dense(), dense.sum(0))
    dist.reduce(sparse := dense[rank].to_sparse(1), 0)
    same(sparse.to_dense(), dense[rank] if rank else dense.sum(0))


@case
def the_ranks_need_only_agree_on_the_number_of_elements(rank, size, device):
    mine = torch.ones([1] * rank, device=device)
    dist.all_reduce(mine)
    assert mine.item() == size


@case(each=["float32", "bool", "float8_e4m3fn", "complex64"])
def copies(rank, size, device, name):
    def equal(actual, expected):
        return torch.equal(actual.cpu().to(torch.complex64), expected.cpu().to(torch.complex64))

    rows = everyones(size, [2, 3], "cpu").to(getattr(torch, name)).to(device)
    dist.broadcast(mine := rows[rank].clone(), 2)
    assert equal(mine, rows[2])
    dist.all_gather(list(parts := torch.empty_like(rows)), rows[rank])
    assert equal(parts, rows)
    dist.all_gather_into_tensor(whole := torch.empty_like(rows).flatten(0, 1), rows[rank])
    assert equal(whole, rows.flatten(0, 1))
    parts = torch.empty_like(rows)
    dist.gather(rows[rank], list(parts) if rank == 1 else None, 1)
    assert rank != 1 or equal(parts, rows)
    dist.scatter(mine, list(rows) if rank == 1 else None, 1)
    assert equal(mine, rows[rank])


@case
def uneven_sizes(rank, size, device):
    expected = [torch.full([each, 2], float(each), device=device) for each in range(size)]
    dist.all_gather(parts := list(map(torch.zeros_like, expected)), expected[rank])
    same(parts, expected)

    def part(sender, receiver):
        return torch.full([(sender + receiver) % 3, 2], 10.0 * sender + receiver, device=device)

    outgoing = [part(rank, peer) for peer in range(size)]
    expected = [part(peer, rank) for peer in range(size)]
    dist.all_to_all(parts := list(map(torch.zeros_like, expected)), outgoing)
    same(parts, expected)
    whole, sizes = torch.zeros_like(torch.cat(expected)), list(map(len, outgoing))
    dist.all_to_all_single(whole, torch.cat(outgoing), sizes, sizes)
    same(whole, torch.cat(expected))

    rows = everyones(size, [size, 2], device)
    dist.all_to_all_single(whole := torch.zeros_like(rows[0]), rows[rank])
    same(whole, rows[:, rank])


@case
def coalesced_forms(rank, size, device):
    rows = [everyones(size, [size * length], device) for length in (1, 2)]
    totals = [each[rank].clone() for each in rows]
    with dist._coalescing_manager(device=torch.device(device)):
        for total in totals:
            dist.all_reduce(total)
    same(totals, [each.sum(0) for each in rows])
    wholes = list(map(torch.zeros_like, rows))
    with dist._coalescing_manager():
        for whole, each in zip(wholes, rows, strict=True):
            dist.all_gather_into_tensor(whole, each[rank])
    same(wholes, rows)


@case
def objects(rank, size, device):
    values = ["x" * 100 * each for each in range(size)]
    dist.all_gather_object(gathered := [None] * size, values[rank])
    assert gathered == values
    dist.gather_object(values[rank], (gathered := [None] * size) if rank == 1 else None, 1)
    assert rank != 1 or gathered == values
    dist.broadcast_object_list(copied := [values[rank], rank], 2)
    assert copied == [values[2], 2]
    dist.scatter_object_list(mine := [None], values if rank == 0 else None)
    assert mine == [values[rank]]
    if rank == 0:
        dist.send_object_list(values, 1)
    elif rank == 1:
        assert dist.recv_object_list(received := [None] * size, 0) == 0 and received == values


@case
def messages(rank, size, device):
    rows = everyones(size, [300, 200], device)
    following, preceding = (rank + 1) % size, (rank - 1) % size
    received = rows.new_zeros(200, 300).T
    pair = [
        dist.P2POp(dist.isend, rows[rank], following),
        dist.P2POp(dist.irecv, received, preceding),
    ]
    works = dist.batch_isend_irecv(pair)
    for work in works if device == "cpu" else works[:1]:  # As under gloo, and under NCCL.
        assert work.wait()
    same(received, rows[preceding])

    if rank:
        dist.send(rows[rank], 0, tag=5)
    else:
        for _ in range(1, size):
            same(rows[dist.recv(received, tag=5)], received.contiguous())


@case(gpu=False)
def a_handle_returns_before_the_others_arrive(rank, size, device):
    other = dist.new_group()
    mine, called = torch.ones(3), threading.Event()
    if rank == 0:
        work = dist.all_reduce(mine, async_op=True)
        doubled = work.get_future().then(lambda done: (called.set(), 2 * done.value()[0])[1])
        with pytest.raises(JobError, match="timed out"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed() and not called.is_set()
        dist.barrier(other)
        assert called.wait(60) and work.is_completed()  # Without any call of wait().
        same(doubled.wait(), 2 * mine)
    else:
        dist.barrier(other)
        dist.all_reduce(mine)
    assert mine.tolist() == [size] * 3
    dist.destroy_process_group(other)


@case
def cpu_and_gpu_tensors_need_no_order_between_them(rank, size, device):
    group, totals = dist.new_group(), [torch.ones(1), torch.ones(1, device=device)]
    order = reversed(totals) if rank % 2 else totals
    for work in [dist.all_reduce(each, group=group, async_op=True) for each in order]:
        work.wait()
    assert [each.item() for each in totals] == [size] * 2
    dist.destroy_process_group(group)


@case
def handles_may_be_awaited_in_any_order(rank, size, device):
    rows = everyones(size, [4, 50], device)
    totals = list(rows[rank].clone())
    works = [dist.all_reduce(total, async_op=True) for total in totals]
    dist.all_reduce(rows[rank] + 1, async_op=True)  # Its tensor is dropped at once.
    reused = torch.ones_like(rows[rank])
    same(works[3].get_future().then(lambda done: done.value()[0] + 1).wait(), rows.sum(0)[3] + 1)
    for work in reversed(works):
        work.wait()
    same(torch.stack(totals), rows.sum(0))
    dist.barrier()
    assert reused.all() and all(work.is_completed() for work in works)


@case
def autograd_and_inference_mode_are_left_alone(rank, size, device):
    weight = torch.ones(2, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    dist.all_reduce(weight, ReduceOp.AVG)
    loss.backward()
    with torch.inference_mode():
        dist.all_reduce(mean := torch.full([2, 2], float(rank), device=device).T, ReduceOp.AVG)
    assert mean.tolist() == [[(size - 1) / 2] * 2] * 2


@case
def subgroups(rank, size, device):
    ends, last = dist.new_group([0, size - 1]), dist.new_group([size - 1])
    if rank in (0, size - 1):
        dist.broadcast(mine := torch.tensor([rank], device=device), size - 1, ends)
        assert mine.item() == size - 1 and dist.get_backend(ends) == "dpar"
    if rank == size - 1:
        dist.all_reduce(mine, group=last)
        assert mine.item() == size - 1
    if rank in (0, 1):
        pair = dist.new_group([0, 1], use_local_synchronization=True)
        dist.all_reduce(mine := torch.ones(1, device=device), group=pair)
        assert mine.item() == 2
        dist.destroy_process_group(pair)
    dist.destroy_process_group(ends)
    dist.destroy_process_group(last)


@case(gpu=False)
def destroying_waits_for_nobody_and_frees_later(rank, size, device):
    for _ in range(5):
        group = dist.new_group()
        if rank == 0:
            dist.destroy_process_group(group)
        dist.barrier()
        if rank != 0:
            dist.destroy_process_group(group)
        while any(each.is_stopped and not each.is_finished for each in groups._runners.values()):
            time.sleep(0.001)
    assert sum(each.is_stopped for each in groups._runners.values()) == 1
    with pytest.raises(JobError, match="was destroyed"):
        group.barrier()


DISAGREEMENTS = {
    "size": (lambda x, odd: dist.all_reduce(x[odd:]), r"allreduce \(sum\) of float32\[3\]"),
    "kind": (lambda x, odd: dist.barrier() if odd else dist.all_reduce(x), "barrier"),
    "root": (lambda x, odd: dist.reduce(x, odd), "reduce to rank 1"),
    "dtype": (lambda x, odd: dist.all_reduce(x.double() if odd else x), "float64"),
    "future": (
        lambda x, odd: dist.broadcast(x, odd, async_op=True).get_future().wait(),
        "broadcast from rank 1",
    ),
}


@case(each=DISAGREEMENTS)
def a_disagreement_shows_both_sides(rank, size, device, kind):
    call, odd_side = DISAGREEMENTS[kind]
    dist.all_reduce(torch.ones(1, device=device))
    error = RuntimeError if kind == "future" else MismatchError
    with pytest.raises(error, match=rf"rank 0 on .*: .*\n  rank 1 on [^,]*: .*{odd_side}"):
        call(torch.ones(4, device=device), int(rank == 1))
    dist.barrier()


@case(gpu=False)
def misuse_is_named(rank, size, device):
    one = torch.ones(1)
    for call, text in [
        (lambda: dist.all_gather([one], one), "a tensor for each"),
        (lambda: dist.all_gather([torch.ones(2)] * size, one), "its place in the list"),
        (lambda: dist.all_gather_into_tensor(torch.ones(size + 1), one), "does not fit"),
        (lambda: dist.all_to_all_single(one, one), "Pass the split sizes"),
        (lambda: dist.all_reduce(one.to(torch.float8_e5m2)), "cast it to bfloat16"),
        (lambda: dist.all_reduce(one.to("meta")), "CPU or a CUDA GPU"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            call()


test_case, test_case_on_gpu = suite.tests()

BESIDE_DPARS_API = """
import time, torch, torch.distributed as dist, torchmetrics
import dpar, dpar.distributed

assert not dist.is_initialized()
comm = dpar.create_communicator(device="cpu")
total = torchmetrics.SumMetric()
total.update(comm.rank + 1)
assert total.compute() == 3
time.sleep(0.3 * (comm.rank == 0))  # So its store is still there when the other rank starts anew.

for backend, rank in [("dpar", -1), ("dpar", 1 - comm.rank), ("gloo", -1)]:
    dist.init_process_group(backend, rank=rank)
    assert dist.get_rank() == (comm.rank if rank < 0 else rank) and dist.get_world_size() == 2
    dist.broadcast(mine := torch.tensor([dist.get_rank()]), 1)
    assert mine == 1
    dist.destroy_process_group()
    comm.barrier()
"""

WITHOUT_A_LAUNCHER = """
from torch.distributed import get_world_size, init_process_group, HashStore
import sys, dpar, dpar.distributed
try:
    init_process_group("dpar", store=HashStore(), rank=0, world_size=2)
except dpar.JobError as error:
    print(error)
init_process_group("dpar")
print(get_world_size(), "mpi4py" in sys.modules)
"""


@pytest.mark.parametrize("mpi", ["default", pytest.param("openmpi", marks=pytest.mark.integration)])
def test_the_import_shows_dpars_job_to_libraries_and_yields_to_the_program(mpi):
    launch.run(2, "-c", BESIDE_DPARS_API, mpi=mpi).succeeded()


def test_one_process_is_a_world_of_one():
    printed = launch.run(None, "-c", WITHOUT_A_LAUNCHER).succeeded().stdout
    assert "a world size of 2, but the MPI job has 1" in printed and printed.endswith("1 False\n")


LATE_THREAD = """
import time, torch, dpar.distributed
torch.distributed.init_process_group("dpar")
begun, ended = [], []
def set_result(self, value, real=torch.futures.Future.set_result):
    begun.append(1)
    time.sleep(0.3)
    real(self, value)
    ended.append(1)
torch.futures.Future.set_result = set_result
torch.distributed.all_reduce(torch.ones(1))
"""


@pytest.mark.integration
def test_the_groups_thread_has_left_torch_when_python_shuts_down():
    """Python would otherwise end it inside C++, which aborts the process."""
    last_of_all = "import atexit; atexit.register(lambda: print(len(begun), len(ended)))"
    assert launch.run(None, "-c", last_of_all + LATE_THREAD).succeeded().stdout == "1 1\n"
