"""Every rule of the simulated GPU fails a program that breaks it."""

import signal
from pathlib import Path

import pytest

from tests import simulated_gpu
from tests.support import launch


def run(ranks, *arguments, hostile=True):
    return launch.run(ranks, *arguments, env=simulated_gpu.environment(hostile=hostile))


@pytest.mark.parametrize("hostile", [False, True], ids=["prompt", "hostile"])
@pytest.mark.parametrize(("ranks", "topics"), [(None, "device graph"), (2, "nccl")])
def test_cases(ranks, topics, hostile):
    paths = [Path(__file__).with_name(f"{each}_cases.py") for each in topics.split()]
    run(ranks, "-m", "pytest", "-p", "no:cacheprovider", *paths, hostile=hostile).succeeded()


def test_a_host_read_of_device_memory_is_a_segmentation_fault():
    program = "import ctypes, cupy; x = cupy.zeros(4); ctypes.string_at(x.data.ptr, 4)"
    no_core_file = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
    assert run(None, "-c", no_core_file + program).code == -signal.SIGSEGV


def test_a_program_that_swallows_a_violation_still_fails():
    program = """
import contextlib, cupy
x = cupy.zeros(4)
with cupy.cuda.Stream(non_blocking=True), contextlib.suppress(Exception):
    x.get()
print("went on")
"""
    result = run(None, "-c", program)
    assert (result.code, result.stdout) == (70, "went on\n") and "a race" in result.stderr


def test_nccl_calls_that_nothing_waits_for_must_match_too():
    program = """
import cupy
from mpi4py.MPI import COMM_WORLD as world
nccl = cupy.cuda.nccl
cupy.cuda.Device(world.rank).use()
comm, x = nccl.NcclCommunicator(2, world.bcast(nccl.get_unique_id()), world.rank), cupy.zeros(8)
comm.allReduce(x.data.ptr, x.data.ptr, 4 + world.rank, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, 0)
"""
    result = run(2, "-c", program)
    assert result.code and "NCCL calls differ" in result.stderr
