"""Closing communicators, and sharing them between threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpar
from tests.support import launch
from tests.support.suite import Suite

suite = Suite(__file__)


def in_a_thread(function, name):
    """Start `function`, and return a call that waits for its result or its error."""
    outcome = []

    def run():
        try:
            outcome.append(function())
        except dpar.JobError as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name=name)
    thread.start()
    return lambda: thread.join() or outcome[0]


@suite.case
def a_closed_communicator_refuses_every_collective(comm):
    with comm.split(0) as own:
        child = own.split(0)
    own.close()
    array = np.ones(comm.size)
    calls = dict.fromkeys(["allreduce", "broadcast", "allgather", "reduce_scatter"], array)
    calls |= {"mean_gradients": [array], "broadcast_object": 1, "allgather_object": 1, "split": 0}
    for name, argument in calls.items():
        with pytest.raises(dpar.JobError, match="communicator is closed"):
            getattr(own, name)(argument)
    with child:
        assert child.allreduce(np.ones(1)) == own.size == comm.size


@suite.case(ranks=[2, 3], gpu=False)
def an_error_leaves_the_block_without_waiting_for_the_others(comm):
    def fail():
        raise dpar.InputError("bad file")

    own, alone = comm.split(0), comm.split(comm.rank)
    if comm.rank == 0:  # The error is on every rank of `alone`, but not of `own`.
        with pytest.raises(dpar.InputError), own:
            alone.on_rank_0("reading", fail)
    with own, alone, pytest.raises(dpar.InputError, match=r"rank 0 on .*: bad file"):
        own.on_rank_0("reading", fail)


@suite.case(ranks=[2, 3], gpu=False)
def a_second_thread_is_refused_at_once(comm):
    with comm.split(0) as own:
        if comm.rank == 0:
            result = in_a_thread(lambda: own.allreduce(np.ones(1)), "first")
            while own._group.waiter.waiting_since is None:
                time.sleep(0.001)
            with pytest.raises(dpar.JobError, match="two threads are using one communicator"):
                own.allreduce(np.full(1, 1000.0))
        comm.barrier()  # Only now do the other ranks join the first thread's call.
        if comm.rank != 0:
            result = in_a_thread(lambda: own.allreduce(np.ones(1)), "first")
        assert result() == comm.size
        # Now that threads are known to clash, even a pool's must pair up by name.
        assert isinstance(in_a_thread(own.barrier, f"pool_{comm.rank}")(), dpar.MismatchError)


@suite.case(ranks=[2, 3], gpu=False, each=["logger", "Thread-{rank} (log)"])
def one_ranks_logger_cannot_meet_anothers_loop(comm, name):
    """Neither rank has two threads inside at once, and the calls look alike."""
    with comm.split(0) as own:
        array, name = np.ones(1), name.format(rank=comm.rank)
        in_a_thread(own.barrier, name)()
        with pytest.raises(dpar.MismatchError, match=r"the thread .*\n.*: .*log.*\n.*: MainThread"):
            if comm.rank == 0:
                raise in_a_thread(lambda: own.allreduce(array), name)()
            own.allreduce(array)
        assert array == 1


@suite.case(ranks=[2, 3], gpu=False)
def threads_may_take_turns(comm):
    with comm.split(0) as own:

        def add():
            return own.allreduce(np.ones(1))

        assert in_a_thread(add, "trainer")() == comm.size
        assert (in_a_thread(add, "server")() if comm.rank == 0 else add()) == comm.size
        for name in ("pool_{}", "Thread-{} (worker)"):  # Its workers may differ between the ranks.
            for turn in range(2):
                assert in_a_thread(add, name.format((comm.rank + turn) % 2))() == comm.size


@suite.case(ranks=[2], gpu=False)
def threads_with_a_communicator_each_run_side_by_side(comm):
    def add_up(own, value):
        return {own.allreduce(np.full(1, value)).item() for _ in range(50)}

    with comm.split(0) as first, comm.split(0) as second, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(add_up, (first, second), (1, 1000))) == [{2}, {2000}]


test_case, test_case_on_gpu = suite.tests()

SPLITS = """
import gc, sys, numpy, psutil, dpar
def held():
    gc.collect()
    process = psutil.Process()
    maps = [each for each in process.memory_maps(grouped=False) if "dpar" in each.path]
    return process.num_fds(), process.num_threads(), len(maps), len(gc.get_objects()) // 1000
comm = dpar.create_communicator(sys.argv[1], device="cpu")
for turn in range(3000):
    with comm.split(0) as part, comm.split(comm.rank):
        part.mean_gradients([numpy.ones(3)])
    if turn == 10:
        early = held()
assert all(late <= count + 1 for late, count in zip(held(), early)), (early, held())
"""


@pytest.mark.lockstep
@pytest.mark.parametrize(("mpi", "backend"), [("default", "shm"), ("openmpi", "mpi")])
def test_3000_splits_leave_nothing_behind(mpi, backend):
    launch.run(2, "-c", SPLITS, backend, mpi=mpi).succeeded()


@pytest.mark.lockstep
def test_running_out_of_communicators_names_the_fix():
    program = """
import dpar
comm = dpar.create_communicator("mpi", device="cpu")
parts = [comm.split(0) for _ in range(3000)]
"""
    result = launch.run(2, "-c", program)
    assert result.code == 1
    assert result.stderr.count("close() those that you no longer need") == 1
