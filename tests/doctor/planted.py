"""Runs the doctor several times in one launch, each time with another fault planted.

The GPUs are simulated. Rank 0 prints each run's exit code and report.
"""

import io
import json
import os
import sys
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import cupy
from mpi4py import MPI

from dpar.comm.backends.shm import ShmBackend
from dpar.doctor import facts
from dpar.doctor.examination import examine
from tests.simulated_gpu import driver, kernels

RANK = MPI.COMM_WORLD.rank


def on_a_roomy_host(gather=facts.gather):
    """The real facts, but for those that depend on the machine under the tests."""
    found = gather()
    found.host_cpus, found.cpus, found.cores = 8, set(range(8)), set("abcdefgh")
    found.cpu_quota, found.infiniband, found.shm_free_bytes = None, False, 1 << 30
    found.variables, found.torch_cuda = {}, (13, 0)
    return found


def corrupt_on_rank_1(backend, buffer, op, allreduce=ShmBackend.allreduce):
    allreduce(backend, buffer, op)
    if RANK == 1:
        buffer.host()[-1] += 1


def skip_the_last_block(name, blocks, arguments, prepare=kernels.prepare):
    return prepare(name, blocks - 1, arguments)


def main():
    facts.gather, patch = on_a_roomy_host, mock.patch.object
    no_headers = RuntimeError("cannot open cuda_fp16.h")
    faults = {
        "healthy": [],
        "wrong sum": [patch(ShmBackend, "allreduce", corrupt_on_rank_1)],
        "full shm": [patch(os, "posix_fallocate", side_effect=OSError(28, "No space"))],
        "wrong kernel": [patch(kernels, "prepare", skip_the_last_block)] * RANK,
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
