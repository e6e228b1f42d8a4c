"""Runs all the cases of a test module in one launch, on every rank count and back end.

    suite = Suite(__file__)

    @suite.case
    def something(comm): ...

    test_case, test_case_on_gpu = suite.tests()

To run some cases by hand: mpiexec -n 4 python -m tests.support.suite FILE cpu - NAME...
For a GPU, real or simulated, start 3 ranks and say gpu.
"""

import functools
import gc
import json
import os
import runpy
import sys
import tempfile
import traceback
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import dpar
from benchmarks import sharing
from dpar import MismatchError
from dpar.comm.backends.nccl import NcclBackend
from dpar.comm.label import StepLabel
from dpar.nn.random_streams import RandomStreams
from tests import simulated_gpu
from tests.gpu_check import recorder
from tests.support import launch

# For one case in one set-up. Both leave time for dpar's own timeout to name a stuck rank.
_CASE_LIMIT_S, _GPU_CASE_LIMIT_S = 480, 150
_UNFINISHED = "The launch ended during this case."


class _Case(NamedTuple):
    function: object
    values: tuple
    ranks: object
    only: list | None
    gpu: bool

    @property
    def needs_a_gpu(self):
        return self.only in ([], ["nccl"])

    def suits(self, setup, comm):
        if comm.size not in self.ranks or (comm.device != "cpu" and not self.gpu):
            return False
        if self.only is None or comm.device == "cpu":
            return self.only is None or setup in self.only
        # On GPUs, a case that picks its set-ups runs alone, and on as many ranks as it takes.
        repeats = setup == "staged" or (comm.size == 2 and 3 in self.ranks)
        return not repeats and (self.only != ["nccl"] or setup == "nccl")


class Suite:
    def __init__(self, path):
        self._path = path
        self.cases = {}

    def case(self, function=None, *, ranks=range(1, 5), only=None, gpu=True, each=(None,)):
        """`only` lists CPU set-ups by name, or is [] or ["nccl"] for a case that needs a GPU.

        With `each`, the case gets one of its values too.
        """
        if function is None:
            return functools.partial(self.case, ranks=ranks, only=only, gpu=gpu, each=each)
        for value in each:
            if value is None:
                self.cases[function.__name__] = _Case(function, (), ranks, only, gpu)
            else:
                name = f"{function.__name__}[{getattr(value, '__name__', value)}]"
                self.cases[name] = _Case(function, (value,), ranks, only, gpu)
        return function

    def tests(self):
        """One test for CPUs and the simulated GPU, and one that runs the same on real GPUs."""
        on_cpu = [name for name, case in self.cases.items() if not case.needs_a_gpu]
        on_gpu = [name for name, case in self.cases.items() if case.gpu and min(case.ranks) <= 3]
        everywhere = [("cpu", name) for name in on_cpu]
        everywhere += [pytest.param("simulated", n, marks=pytest.mark.simulated) for n in on_gpu]

        @pytest.mark.lockstep
        @pytest.mark.parametrize(("place", "name"), everywhere)
        def test_case(place, name):
            assert _launch(self._path, place).check(name)

        @pytest.mark.gpu
        @pytest.mark.parametrize("name", on_gpu)
        def test_case_on_gpu(name):
            if not _launch(self._path, "gpu").check(name):
                pytest.skip("needs NCCL on more ranks")

        return test_case, test_case_on_gpu


class _Launch(NamedTuple):
    """What the cases gave. A crash or a hang keeps the outcomes of those before it."""

    result: launch.Result
    outcomes: dict  # For each case and set-up, the failure's text, which is empty after a pass.
    is_out_of_time: bool

    def check(self, name):
        """Fail unless the case passed everywhere. Return the number of its set-ups."""
        outcomes = self.outcomes.get(name, {})
        if self.is_out_of_time:
            outcomes = {setup: text for setup, text in outcomes.items() if text != _UNFINISHED}
        failures = [f"{setup}:\n{text}" for setup, text in outcomes.items() if text]
        if _UNFINISHED in outcomes.values():
            failures = [*self.result[1:], *failures]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        progress = f"had passed with: {', '.join(outcomes)}" if outcomes else "was not reached"
        if self.is_out_of_time:
            pytest.skip(f"{recorder.OUT_OF_TIME}; the case {progress}")
        if self.result.code:
            code, *output = self.result
            ending = f"The launch ended with {code}. This case {progress}."
            pytest.fail("\n".join([*output, ending]), pytrace=False)
        return len(outcomes)


@functools.cache
def _launch(path, place):
    ranks, kind, options = {
        "cpu": (4, "cpu", {}),
        "simulated": (3, "gpu", {"env": simulated_gpu.environment()}),
        "gpu": (3, "gpu", {"share_gpu": True}),
    }[place]
    limit = _GPU_CASE_LIMIT_S if place == "gpu" else _CASE_LIMIT_S
    outcomes, is_out_of_time = {}, False
    with tempfile.NamedTemporaryFile("r") as log:
        arguments = ["-m", __name__, path, kind, log.name]
        try:
            with launch.Job(ranks, *arguments, **options) as job:
                result = job.finish(limit, progress=lambda: os.path.getsize(log.name))
        except launch.OutOfTime:
            result, is_out_of_time = launch.Result(-1, "", ""), True
        except pytest.fail.Exception as hang:
            result = launch.Result(-1, "", str(hang))
        for name, setup, failure in map(json.loads, log):
            outcomes.setdefault(name, {})[setup] = failure
    return _Launch(result, outcomes, is_out_of_time)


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

    with mock.patch("dpar.comm.backends.host.split_by_host", two_ranks_a_host):
        yield "two hosts", _first_ranks(3, "shm")


def _gpu_setups():
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    for count in (3, 2, 1):
        backend = sharing.gpu_backend(count)
        yield backend, _first_ranks(count, backend, device="cuda")
    yield "staged", _first_ranks(2, "mpi", device="cuda")


def _settle_gpu(comm):
    """Bring late errors to light, and let the next case overlap, which idle communicators stop."""
    torch.cuda.synchronize()
    NcclBackend._live.intersection_update([comm._group.nccl] if comm._group.nccl else [])
    if simulated_gpu.is_on():
        from tests.simulated_gpu import violations

        assert not (found := violations.take()), "\n".join(found)


def _run_case(comm, case):
    torch.manual_seed(0)
    failure = ""
    try:
        with ExitStack() as cleanup:
            if comm.device != "cpu":
                _settle_gpu(comm)
                cleanup.callback(_settle_gpu, comm)
            case.function(comm, *case.values)
    except (Exception, pytest.fail.Exception):
        failure = f"rank {comm.rank}: {traceback.format_exc()}"
    for kind in (StepLabel, RandomStreams):
        comm._group.shared(kind).__init__(comm._group)
    while True:
        try:
            failures = comm._group.allgather_object(failure, "the end of the case")
        except MismatchError as error:  # The others are still in the case.
            failure = failure or f"rank {comm.rank}: {error}"
        else:
            causes = [text for text in failures if text and "the end of the case" not in text]
            return next(filter(None, causes + failures), "")


def main(path, kind, output, *wanted):
    cases = runpy.run_path(path, run_name="cases")["suite"].cases
    if wanted:
        cases = {name: case for name, case in cases.items() if name.startswith(wanted)}
    gc.freeze()  # Or each full collection, and the exit, would walk through all of torch.
    world = dpar.create_communicator("mpi", device="cpu")
    for setup, comm in _cpu_setups() if kind == "cpu" else _gpu_setups():
        for name, case in cases.items():
            if comm is None or not case.suits(setup, comm):
                continue
            place = f"{setup} on {comm.size}"
            if world.rank == 0:
                _note(output, name, place, _UNFINISHED)
            failure = _run_case(comm, case)
            if world.rank == 0:
                _note(output, name, place, failure)
        world.barrier()


def _note(output, name, place, failure):
    if output != "-":
        with open(output, "a") as log:
            print(json.dumps([name, place, failure]), file=log)
    elif failure != _UNFINISHED:
        print(f"{name}, {place}:", f"FAILED\n{failure}" if failure else "ok", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
