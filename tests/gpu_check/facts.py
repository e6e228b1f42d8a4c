"""python -m tests.gpu_check.facts TOPIC: prints `fact: NAME: VALUE` lines about this machine."""

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tests.gpu_check import needs


def system():
    yield "System", f"{platform.system()} {platform.release()}, {' '.join(platform.libc_ver())}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    yield "Processor", f"{model[1] if model else platform.machine()}, {cores} usable cores"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shared = shutil.disk_usage("/dev/shm").free
    yield "Memory", f"{memory / 2**30:.0f} GiB, with {shared / 2**20:.0f} MiB free in /dev/shm"
    yield "Python", platform.python_version()
    found = {}
    for package in metadata.distributions():
        found.setdefault(needs.name_of(package.name or "unnamed"), package.version)
    names = [name for name in (*needs.requirements(), "triton") if name in found]
    yield "Packages", ", ".join(f"{name} {found[name]}" for name in names)


def commit():
    yield "Commit", _output("git", "describe", "--always", "--dirty")


def driver():
    query = "--query-gpu=name,driver_version,memory.total,compute_mode,mig.mode.current"
    header, *gpus = _output("nvidia-smi", query, "--format=csv").splitlines()
    yield f"nvidia-smi ({header})", "; ".join(gpus)


def torch():
    import torch

    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda}"
    yield "GPUs", torch.cuda.device_count()
    for index in range(torch.cuda.device_count()):
        yield f"GPU {index}", torch.cuda.get_device_name(index)
        yield f"GPU {index} capability", "{}.{}".format(*torch.cuda.get_device_capability(index))
    yield "cuDNN", torch.backends.cudnn.version()


def cupy():
    import torch  # noqa: F401 (CuPy takes the NCCL that torch has loaded.)

    # isort: split
    import cupy
    from cupy.cuda import nccl

    yield "CuPy", cupy.__version__
    yield "NCCL", nccl.get_version() if nccl.available else "not found"
    yield "CuPy's CUDA runtime", cupy.cuda.runtime.runtimeGetVersion()


def mpi():
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    yield "MPI", re.split(r"[,\n\0]", MPI.Get_library_version())[0]


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


TOPICS = {topic.__name__: topic for topic in (system, commit, torch, driver, cupy, mpi)}

if __name__ == "__main__":
    for name, value in TOPICS[sys.argv[1]]():
        print(f"fact: {name}:", *str(value).split())
