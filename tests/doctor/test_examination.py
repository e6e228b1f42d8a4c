import json
import os
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import simulated_gpu
from tests.support import launch

DOCTOR = ("-m", "dpar.doctor")


def one_line(text):
    return " ".join(text.split())


@pytest.fixture(scope="module")
def planted():
    env = simulated_gpu.environment() | {"CUDA_VISIBLE_DEVICES": "0,1"}
    result = launch.run(2, Path(__file__).with_name("planted.py"), env=env)
    return json.loads(result.succeeded().stdout)


@pytest.fixture
def broken_torch(tmp_path):
    """A fault of its own, and quicker to import than the real one."""
    (tmp_path / "torch.py").write_text("raise OSError('libtorch_cpu.so is missing')")
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{launch.ROOT}", "CUDA_VISIBLE_DEVICES": ""}


def test_a_healthy_gpu_job_is_described_and_tried(planted):
    codes, text = planted["healthy"]
    assert codes == [0, 0], text
    for expected in (
        "GPUs simulated GPU (01010101), simulated GPU (02020202)",
        "CUDA driver: CUDA 13.1; torch: CUDA 13.0",
        "CuPy simulated for CUDA 13.2 NCCL 2.28.9",
        "ranks take cuda:0, cuda:1",
        "GPU kernels correct",
        "No problems found.",
    ):
        assert expected in one_line(text)
    speeds = dict(re.findall(r"(\w+) allreduce +correct; (\S+) GB/s", text))
    assert list(speeds) == ["mpi", "shm", "nccl"]
    assert all(float(speed) > 0 for speed in speeds.values())


@pytest.mark.parametrize(
    ("fault", "cause", "then"),
    [
        ("wrong sum", "on rank 1: shm allreduce failed", "nccl allreduce correct"),
        ("full shm", "fell back to plain MPI", "/dev/shm with free space"),
        ("wrong kernel", "on rank 1: GPU kernels failed", "memcpy_gather to float16"),
        ("no headers", "cannot open cuda_fp16.h", "[ctk]"),
        ("wrong nccl", "nccl allreduce failed", "NCCL_DEBUG=INFO"),
        ("no network", "NCCL start-up failed: OSError: no route", "NCCL_SOCKET_IFNAME"),
        ("no cupy", "on rank 1: There are GPUs, but CuPy cannot be loaded", "not tried"),
        ("bad driver", "driver fails with error 803", "shm allreduce correct"),
    ],
)
def test_a_planted_fault_is_found(planted, fault, cause, then):
    codes, text = planted[fault]
    assert codes == [1, 1], text
    assert cause in one_line(text) and then in one_line(text)


def test_one_process_reports_this_environment():
    result = launch.run(None, *DOCTOR, env={"CUDA_VISIBLE_DEVICES": ""})
    text = one_line(result.stdout)
    assert f"host {socket.gethostname()}" in text
    assert f"torch {torch.__version__}, numpy {np.__version__}" in text
    assert "MPI not started" in text and "CPU kernels correct" in text
    assert result.code == ("Problem on" in text), result.stderr


def test_real_faults_are_reported_once_and_the_trials_still_run(broken_torch):
    cpu = min(os.sched_getaffinity(0))
    code = f"import os, runpy; os.sched_setaffinity(0, [{cpu}]); "
    code += "runpy.run_module('dpar.doctor', run_name='__main__')"
    env = broken_torch | {"MPI4PY_RC_THREAD_LEVEL": "serialized"}
    result = launch.run(2, "-c", code, env=env)
    text = one_line(result.stdout)
    assert result.code == 1, result.stderr
    crowded = f"2 ranks are bound to the same CPU {cpu}" if os.cpu_count() > 1 else "2 ranks share"
    for cause in (crowded, "MPI runs without THREAD_MULTIPLE", "torch cannot be loaded (OSError"):
        assert text.count(f"Problem on ranks 0-1: {cause}") == 1
    assert "shm allreduce correct" in text


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("/nonexistent/libmpi.so", "no MPI library could be loaded"),
        (launch.OPEN_MPI / "lib" / "libmpi.so.40", "each is rank 0 of 1"),
    ],
    ids=["missing", "of another launcher"],
)
def test_a_broken_mpi_library_still_gives_one_report(broken_torch, library, cause):
    if isinstance(library, Path) and not library.exists():
        pytest.skip("Open MPI is not installed; `make dev` installs it")
    result = launch.run(2, *DOCTOR, env=broken_torch | {"MPI4PY_LIBMPI": str(library)})
    assert result.code == 1
    assert result.stdout.count(cause) == 1
    assert "MPI broken" in one_line(result.stdout)
    assert "CPU kernels correct" in one_line(result.stdout)
    assert "Traceback" not in result.stderr


@pytest.mark.gpu
def test_real_gpus_pass():
    ranks = min(2, torch.cuda.device_count()) if launch.find_mpiexec() else None
    text = one_line(launch.run(ranks, *DOCTOR).stdout)
    assert torch.cuda.get_device_name(0) in text
    assert "GPU kernels correct" in text and "nccl allreduce correct" in text
