"""Runs all the cases of a test module in one launch, on every rank count and back end.

    suite = Suite(__file__)

    @suite.case
    def something(comm): ...

    test_case, test_case_on_gpu = suite.tests()

To run some cases by hand: mpiexec -n 4 python -m tests.support.suite FILE cpu - NAME...
"""

import functools
import json
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch

import dpar
from dpar.errors import MismatchError
from tests.support import launch


class Suite:
    def __init__(self, path):
        self._path = path
        self.cases = {}

    def case(self, function=None, *, ranks=range(1, 5), only=None, gpu=True, each=(None,)):
        """`only` lists set-ups by name. With `each`, the case gets one of its values too."""
        if function is None:
            return functools.partial(self.case, ranks=ranks, only=only, gpu=gpu, each=each)
        for value in each:
            if value is None:
                self.cases[function.__name__] = (function, (), ranks, only, gpu)
            else:
                label = getattr(value, "__name__", value)
                self.cases[f"{function.__name__}[{label}]"] = (function, (value,), ranks, only, gpu)
        return function

    def tests(self):
        @pytest.mark.lockstep
        @pytest.mark.parametrize("name", [name for name, c in self.cases.items() if c[3] != []])
        def test_case(name):
            assert _report(self._outcomes("cpu", 4)[name])

        @pytest.mark.gpu
        @pytest.mark.parametrize("name", [name for name, case in self.cases.items() if case[4]])
        def test_case_on_gpu(name):
            if not _report(self._outcomes("gpu", 3 if launch.find_mpiexec() else None)[name]):
                pytest.skip("needs more ranks or GPUs")

        return test_case, test_case_on_gpu

    def _outcomes(self, kind, ranks):
        result, outcomes = _launch(self._path, kind, ranks)
        result.succeeded()
        return outcomes


@functools.cache
def _launch(path, kind, ranks):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "outcomes.json")
        try:
            result = launch.run(ranks, "-m", __name__, path, kind, output, timeout=480)
        except pytest.fail.Exception as hang:
            result = launch.Result(-1, "", str(hang))
        return result, json.loads(output.read_text()) if output.exists() else None


def _report(outcomes):
    failures = [f"{setup}:\n{text}" for setup, text in outcomes.items() if text]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return len(outcomes)


def _first_ranks(count, backend, **options):
    from mpi4py import MPI

    part = MPI.COMM_WORLD.Split(0 if MPI.COMM_WORLD.rank < count else MPI.UNDEFINED)
    if part == MPI.COMM_NULL:
        return None
    return dpar.create_communicator(backend, mpi_comm=part, timeout=120, **options)


def _cpu_setups():
    for count in (1, 2, 3, 4):
        yield "shm", _first_ranks(count, "shm")
    for count in (2, 3, 4):
        yield "mpi", _first_ranks(count, "mpi", device="cpu")

    def two_ranks_a_host(comm):
        return comm.Split(comm.rank // 2)

    with (
        mock.patch("dpar.comm.backends.host.split_by_host", two_ranks_a_host),
        mock.patch("dpar.comm.watch.supervisor.split_by_host", two_ranks_a_host),
    ):
        yield "two hosts", _first_ranks(3, "shm")

    from tests.support import fake_nccl

    with fake_nccl.tensors_on_a_fake_gpu() as attach:
        yield "nccl double", attach(_first_ranks(3, "shm"), nccl=True)
        yield "staged double", attach(_first_ranks(2, "mpi", device="cpu"), nccl=False)


def _gpu_setups(world):
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    if world.size == 1:
        yield "nccl", dpar.create_communicator("nccl")
        return
    yield "nccl", _first_ranks(min(world.size, torch.cuda.device_count()), "nccl")
    for count in (2, 3):
        yield "staged", _first_ranks(count, "mpi", device="cuda")


def _run_case(comm, function, values):
    torch.manual_seed(0)
    failure = ""
    try:
        function(comm, *values)
    except (Exception, pytest.fail.Exception):
        failure = f"rank {comm.rank}: {traceback.format_exc()}"
    comm._channel.batch = ""
    while True:
        try:
            failures = comm._channel.allgather_object(failure, "the end of the case")
        except MismatchError as error:  # The others are still in the case.
            failure = failure or f"rank {comm.rank}: {error}"
        else:
            causes = [text for text in failures if text and "the end of the case" not in text]
            return next(filter(None, causes + failures), "")


def main(path, kind, output, *wanted):
    cases = runpy.run_path(path, run_name="cases")["suite"].cases
    if wanted:
        cases = {name: case for name, case in cases.items() if name.startswith(wanted)}
    world = dpar.create_communicator("mpi", device="cpu")
    outcomes = {name: {} for name in cases}
    for setup, comm in _cpu_setups() if kind == "cpu" else _gpu_setups(world):
        for name, (function, values, ranks, only, on_gpu) in cases.items():
            suits = on_gpu if kind == "gpu" else only is None or setup in only
            if comm is not None and comm.size in ranks and suits:
                outcomes[name][f"{setup} on {comm.size}"] = _run_case(comm, function, values)
        world.barrier()
    if world.rank == 0 and output == "-":
        for name, results in outcomes.items():
            failed = {setup: text for setup, text in results.items() if text}
            print(name, f"FAILED {list(failed)}\n{next(iter(failed.values()))}" if failed else "ok")
    elif world.rank == 0:
        Path(output).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
