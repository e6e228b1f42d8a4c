"""Finds the GPUs and gives each rank of a host its own."""

import ctypes
import fcntl
import importlib
import os
import sys
import uuid
from collections.abc import Sequence

from dpar.errors import JobError

_CPU_FIX = 'To train on the CPU instead, set device to "cpu".'
_held_locks: dict[str, int] = {}


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that this process sees, in CUDA's order.

    This asks the driver, so that a missing CuPy cannot pass for a machine without GPUs.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    status = driver.cuInit(0)
    if status in (34, 100):  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE
        return []
    count = ctypes.c_int()
    if status := status or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise JobError(f"the CUDA driver fails with error {status}; check nvidia-smi. {_CPU_FIX}")
    identities = []
    for index in range(count.value):
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(identity, device)
        identities.append(str(uuid.UUID(bytes=identity.raw)))
    return identities


def check_gpu_libraries(*, nccl: bool) -> None:
    """Raise JobError unless CuPy, torch if loaded, and with `nccl` NCCL, can use the GPUs."""
    fix = f"Install dpar's cuda12 or cuda13 extra, whichever matches torch. {_CPU_FIX}"
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        reason = str(error.__cause__ or error).strip()
        raise JobError(f"there are GPUs, but CuPy cannot be imported ({reason}). {fix}") from None
    if nccl and not importlib.import_module("cupy.cuda.nccl").available:
        raise JobError(f"there are GPUs, but CuPy finds no NCCL library. {fix}")
    torch = sys.modules.get("torch")
    if torch is not None and not torch.cuda.is_available():
        raise JobError(
            f"there are GPUs, but torch {torch.__version__} cannot use them. "
            f"Install a CUDA build of torch that the driver supports. {_CPU_FIX}"
        )


def assign_gpus(
    usable: Sequence[Sequence[str]],
    *,
    share: bool = False,
    nccl_host_ids: Sequence[str] = (),
    lock: bool = False,
) -> list[str]:
    """A GPU for each of a host's ranks, from those that it can use, or JobError if there is none.

    Schedulers show each rank either all the job's GPUs or only its own, so GPUs go by UUID. Ranks
    may take the same one with `share`, or if each has its own NCCL_HOSTID, so that NCCL takes them
    for hosts. With `lock`, GPUs that another job has locked are passed over, and the rest locked.
    """
    share = share or len(set(filter(None, nccl_host_ids))) == len(usable)
    load: dict[str, int] = {}
    chosen = {}
    for rank in sorted(range(len(usable)), key=lambda rank: len(usable[rank])):
        free = (gpu for gpu in usable[rank] if gpu not in load and (not lock or lock_gpu(gpu)))
        gpu = next(free, None)
        if gpu is None and share:
            gpu = min(
                (gpu for gpu in usable[rank] if gpu in load), key=load.__getitem__, default=None
            )
        if gpu is None:
            seen = len({gpu for gpus in usable for gpu in gpus})
            locked = " (others are locked by another job)" if len(load) < seen else ""
            raise JobError(
                f"{len(usable)} ranks on this host need a GPU each, but only {len(load)} can be "
                f'used{locked}. Start fewer ranks, or set backend to "mpi", which lets ranks '
                f"share a GPU. {_CPU_FIX}"
            )
        load[gpu] = load.get(gpu, 0) + 1
        chosen[rank] = gpu
    return [chosen[rank] for rank in range(len(usable))]


def lock_gpu(gpu: str) -> bool:
    """Take a lock that the kernel drops when this process ends, unless another job has it."""
    if gpu in _held_locks:
        return True
    path = os.path.join(os.environ.get("DPAR_LOCK_DIR", "/tmp"), f"dpar-gpu-{gpu}.lock")
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o644)  # Other users' jobs must be able to open it.
        except FileExistsError:
            descriptor = os.open(path, flags)
    except OSError as error:
        raise JobError(
            f"cannot open the GPU lock {path} ({error.strerror}). "
            "Set DPAR_LOCK_DIR to a folder that all jobs on this host can write."
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    _held_locks[gpu] = descriptor
    return True
