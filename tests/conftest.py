import functools
import importlib.util
import os
import re

import pytest
import torch
from hypothesis import settings

settings.register_profile("dpar", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("dpar")


@functools.cache
def _may_have_gpu_tests(path):
    return re.search(r"mark\.gpu|_on_gpu", path.read_text(encoding="utf-8"))


def pytest_ignore_collect(collection_path, config):
    """Files without GPU tests may import packages that a GPU node lacks."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        return None if _may_have_gpu_tests(collection_path) else True
    return None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where gpu tests would skip")
    parser.addoption("--split-cores", action="store_true", help="give each worker its own cores")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: a lockstep launch on the simulated GPU")
    if config.getoption("--split-cores") and hasattr(config, "workerinput"):
        _take_own_cores(config.workerinput)


def _take_own_cores(worker):
    """The worker's launches inherit them, so a rank that waits yields only to its own peers."""
    cores = sorted(os.sched_getaffinity(0))
    first = int(worker["workerid"].removeprefix("gw")) % worker["workercount"]
    mine = cores[first :: worker["workercount"]] or cores
    os.sched_setaffinity(0, mine)
    torch.set_num_threads(len(mine))
    # A thread that wakes then does not preempt the one that holds the GIL.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _why_no_gpu():
    if not torch.cuda.is_available():
        return "torch sees no CUDA GPU"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed"
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    for item in gpu_tests:
        if not _may_have_gpu_tests(item.path):
            raise pytest.UsageError(f"`-m gpu` would miss {item.nodeid}: end its name in _on_gpu")
    reason = _why_no_gpu()
    if reason is None:
        return
    if config.getoption("--require-gpu"):
        raise pytest.UsageError(f"cannot run the gpu tests: {reason}")
    for item in gpu_tests:
        item.add_marker(pytest.mark.skip(reason=reason))
