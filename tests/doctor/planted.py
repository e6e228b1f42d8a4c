"""Runs the doctor several times in one launch, each time with another fault planted.

The GPU, its driver and torch's CUDA are doubles. Rank 0 prints each run's exit code and report.
"""

import ctypes
import io
import json
import os
import sys
from contextlib import ExitStack, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import torch
from mpi4py import MPI

from dpar.comm.backends.shm import ShmBackend
from dpar.doctor import facts
from dpar.doctor.examination import examine
from tests.support import fake_cupy, fake_nccl

RANK = MPI.COMM_WORLD.rank


def answer(value):
    def call(target, *_):
        getattr(target, "_obj", target).value = value
        return 0

    return call


def pretend_to_have_gpus():
    cupy = fake_nccl.install()
    cupy.__version__ = "14.2.0"
    cupy.cuda.driver = SimpleNamespace(get_build_version=lambda: 13020)
    cupy.cuda.nccl.get_version = lambda: 22809
    sys.modules["torch"] = SimpleNamespace(
        __version__="2.13.0",
        version=SimpleNamespace(cuda="13.0"),
        cuda=SimpleNamespace(
            is_available=lambda: True, set_device=lambda index: None, is_initialized=lambda: False
        ),
        Tensor=type("Tensor", (), {}),
        from_numpy=torch.from_numpy,
        float16=torch.float16,
        bfloat16=torch.bfloat16,
        get_num_threads=lambda: 1,
        set_num_threads=lambda threads: None,
    )
    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDriverGetVersion=answer(13010),
        cuDeviceGetCount=answer(2),
        cuDeviceGet=lambda device, index: answer(index)(device),
        cuDeviceGetName=answer(b"Fake GPU"),
        cuDeviceGetUuid_v2=lambda identity, device: answer(b"%d" % device.value)(identity),
    )
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, *a, **k: driver if name == "libcuda.so.1" else load(name, *a, **k)
    return cupy, driver


def on_a_roomy_host(gather=facts.gather):
    """The real facts, but for those that depend on the machine under the tests."""
    found = gather()
    found.host_cpus, found.cpus, found.cores = 8, set(range(8)), set("abcdefgh")
    found.cpu_quota, found.infiniband, found.shm_free_bytes = None, False, 1 << 30
    found.variables = {}
    return found


def corrupt_on_rank_1(backend, buffer, op, allreduce=ShmBackend.allreduce):
    allreduce(backend, buffer, op)
    if RANK == 1:
        buffer.host()[-1] += 1


def skip_the_last_block(gather, dtype, blocks, *arguments, move=fake_cupy._move):
    move(gather, dtype, blocks - 1, *arguments)


def main():
    cupy, driver = pretend_to_have_gpus()
    facts.gather, patch = on_a_roomy_host, mock.patch.object
    no_headers = RuntimeError("cannot open cuda_fp16.h")
    faults = {
        "healthy": [],
        "wrong sum": [patch(ShmBackend, "allreduce", corrupt_on_rank_1)],
        "full shm": [patch(os, "posix_fallocate", side_effect=OSError(28, "No space"))],
        "wrong kernel": [patch(fake_cupy, "_move", skip_the_last_block)] * RANK,
        "no headers": [patch(cupy, "RawModule", side_effect=no_headers)],
        "wrong nccl": [patch(cupy.cuda.nccl, "NCCL_SUM", cupy.cuda.nccl.NCCL_MAX)],
        "no network": [patch(cupy.cuda.nccl, "NcclCommunicator", side_effect=OSError("no route"))],
        "no cupy": [mock.patch.dict(sys.modules, cupy=None)] * RANK,
        "bad driver": [patch(driver, "cuInit", lambda flags: 803)],
    }
    results = {}
    for name, patches in faults.items():
        with ExitStack() as stack, redirect_stdout(io.StringIO()) as text:
            for each in patches:
                stack.enter_context(each)
            results[name] = MPI.COMM_WORLD.allgather(examine()), text.getvalue()
    if RANK == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
