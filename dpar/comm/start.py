"""Starts MPI, shares out cores and GPUs, and connects a group."""

import multiprocessing
import os
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from dpar.comm import cores, devices
from dpar.comm.gpu import Gpu
from dpar.comm.group import Group
from dpar.comm.messages import MEETING_TAG, NEW_GROUP_TAG, Transfer
from dpar.errors import InputError, JobError, MismatchError
from dpar.monitor.client import monitor_client
from dpar.monitor.connection import MonitorConnection
from dpar.monitor.membership import membership
from dpar.util import launch_detection
from dpar.util.mpi_library import missing_library, unlink_shared_files
from dpar.util.text import listing

if TYPE_CHECKING:
    from mpi4py import MPI

Result = TypeVar("Result")

# Where the ranks meet before they make another group of them all: in the oldest such group that is
# open, or else in a spare one that never closes.
_open_worlds: list[Group] = []
_spare_world: Group | None = None
_SPEAKERS_LEAD_S = 2


def connect(mpi_comm: "MPI.Intracomm | None", timeout_s: float, *, shared_memory: bool) -> Group:
    """A group of the ranks of `mpi_comm`, or of all ranks. Collective."""
    global _spare_world
    if mpi_comm is None and _spare_world is not None:
        # MPI's own set-up calls can neither sleep nor tell which rank is missing.
        _spare_world.waiter.timeout_s = timeout_s
        (_open_worlds[0] if _open_worlds else _spare_world).check("create_communicator")
    _refuse_workers()
    monitor_client(partial(MonitorConnection, is_alone=mpi_comm is not None and mpi_comm.size == 1))
    with membership().joining(timeout_s):
        mpi = _start_mpi() if mpi_comm is None else mpi_comm
        if mpi is not None:
            launch_detection.mark_as_rank()
        if mpi is None or mpi.size == 1:
            return Group(None, timeout_s, shared_memory=shared_memory)
        group = _new_group(mpi.Dup, timeout_s, shared_memory)
        if mpi_comm is None:
            if _spare_world is None:
                unlink_shared_files()  # The first group has had every rank start MPI.
                _spare_world = _new_group(mpi.Dup, timeout_s, shared_memory=False)
            _open_worlds.append(group)
            group.on_close(lambda: _open_worlds.remove(group))
        return group


def split(parent: Group, color: int, key: int) -> Group:
    """See `Communicator.split`."""
    colors, mpi = parent.allgather_object(color, "split"), parent.mpi

    def split_mpi() -> "MPI.Intracomm | None":
        if mpi is None:
            return None
        from mpi4py import MPI

        is_alone = colors.count(color) == 1
        with parent.waiter.blocking():
            part = mpi.Split(MPI.UNDEFINED if is_alone else colors.index(color), key)
        return None if is_alone else MPI.Intracomm(part)

    return _child(parent, split_mpi, parent.waiter.timeout_s, None)


def subgroup(parent: Group, ranks: Sequence[int], timeout_s: float, gpu: int | None) -> Group:
    """See `Communicator.subgroup`."""

    def create_mpi() -> "MPI.Intracomm | None":
        if parent.mpi is None or len(ranks) == 1:
            return None
        _meet(parent, ranks, timeout_s)
        everyone = parent.mpi.Get_group()
        members = everyone.Incl(ranks)
        everyone.Free()
        try:
            return parent.mpi.Create_group(members, NEW_GROUP_TAG)
        finally:
            members.Free()

    return _child(parent, create_mpi, timeout_s, gpu)


def _meet(parent: Group, ranks: Sequence[int], timeout_s: float) -> None:
    """Wait for the other `ranks`. MPI's own call could neither sleep nor tell which is missing."""
    label = f"forming a group of the ranks {listing(list(map(str, ranks)))}"
    mine, theirs = np.full((2, parent.size), -1)
    mine[: len(ranks)] = ranks
    first = min(ranks)
    others = [rank for rank in ranks if rank != first]

    def transfer(array: np.ndarray, peer: int, *, sends: bool) -> None:
        # The first rank knows who is late, so let it time out first.
        limit_s = timeout_s + _SPEAKERS_LEAD_S * (peer == first)
        Transfer(parent, array, peer, MEETING_TAG, label, sends=sends).wait(timeout_s=limit_s)

    if parent.rank != first:
        transfer(mine, first, sends=True)
        transfer(theirs, first, sends=False)
        return
    for rank in others:
        transfer(theirs, rank, sends=False)
        if not np.array_equal(mine, theirs):
            raise MismatchError(
                f"rank {first} is forming a group of the ranks {list(ranks)}, but rank {rank} one "
                f"of {theirs[theirs >= 0].tolist()}. Ranks must form their groups in one order."
            )
    for rank in others:
        transfer(mine, rank, sends=True)


def _child(
    parent: Group,
    make_mpi: Callable[[], "MPI.Intracomm | None"],
    timeout_s: float,
    gpu: int | None,
) -> Group:
    """A group with the settings of `parent`, and on its GPU unless `gpu` names one."""
    child = _new_group(make_mpi, timeout_s, parent.uses_shared_memory)
    child.watch_progress(parent.progress_timeout_s)
    child.set_logical_ranks(parent.logical_ranks)
    if gpu is not None:
        _use_gpu(child, gpu)
    elif parent.gpu is not None:
        child.attach_gpu(parent.gpu, nccl=parent.nccl is not None)
    return child


def _use_gpu(group: Group, index: int) -> None:
    """Use NCCL, unless ranks share a GPU, which it refuses. Collective."""

    def identify() -> tuple[str, str]:
        devices.check_gpu_libraries(nccl=True)
        if index >= len(visible := devices.visible_gpus()):
            raise JobError(f"there is no cuda:{index}: this rank sees {len(visible)} GPUs")
        return visible[index], os.environ.get("NCCL_HOSTID", "")

    places = group.allgather_object(group.together("start-up", identify), "start-up")
    group.attach_gpu(Gpu(index), nccl=len(set(places)) == group.size)


def share_cores(group: Group) -> None:
    """Limit this rank's threads to its share of the host's cores. Collective."""
    mine = cores.my_cores()
    neighbours = _from_this_host(group, mine)
    cores.limit_threads(cores.thread_share(mine, neighbours, cores.container_quota()))


def use_logical_ranks(group: Group, count: int) -> None:
    """A sum that threads share is rounded by their number, so every rank gets one."""
    if group.size > count:
        raise InputError(
            f"logical_ranks is {count}, so {group.size - count} of the {group.size} ranks would "
            "have no work. Start fewer ranks, or a new run with more logical ranks.",
            on_every_rank=True,
        )
    group.set_logical_ranks(count)
    cores.use_one_thread()


def take_gpu(
    group: Group, *, required: bool, nccl: bool, excluded: Collection[int], lock: bool
) -> None:
    """Give each rank a GPU, if any rank sees one or one is `required`. Collective."""
    visible = group.together("start-up", devices.visible_gpus)
    if not required and not group.check("looking for GPUs", len(visible)).high:
        return

    def check() -> None:
        if not visible:
            raise JobError(
                "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set device to "
                '"cpu" and backend to "auto".'
            )
        devices.check_gpu_libraries(nccl=nccl)

    def assign() -> list[str]:
        if group.rank != group.local_ranks[0]:
            return []
        return devices.assign_gpus(usable, share=not nccl, nccl_host_ids=host_ids, lock=lock)

    group.together("start-up", check)
    usable = _from_this_host(group, [gpu for i, gpu in enumerate(visible) if i not in excluded])
    host_ids = _from_this_host(group, os.environ.get("NCCL_HOSTID", ""))
    assigned = _from_this_host(group, group.together("start-up", assign))[0]
    gpu = Gpu(visible.index(assigned[group.local_ranks.index(group.rank)]))
    gpu.make_current()
    group.attach_gpu(gpu, nccl=nccl)


def _new_group(
    make_mpi: Callable[[], "MPI.Intracomm | None"], timeout_s: float, shared_memory: bool
) -> Group:
    try:
        return Group(make_mpi(), timeout_s, shared_memory=shared_memory)
    except RuntimeError as error:
        if not type(error).__module__.startswith("mpi4py"):
            raise
        raise JobError(
            "MPI cannot make another communicator. It has room for only a few thousand, so close() "
            f"those that you no longer need.\nMPI said: {error}"
        ) from None


def _from_this_host(group: Group, value: Result) -> list[Result]:
    values = group.allgather_object(value, "start-up")
    return [values[rank] for rank in group.local_ranks]


def _refuse_workers() -> None:
    is_worker = multiprocessing.current_process().name != "MainProcess"
    if is_worker and (_is_in_a_job() or launch_detection.was_started_by_a_rank()):
        raise JobError(
            "create_communicator() was called in a worker process. "
            "Call it under `if __name__ == '__main__':`, which spawned workers skip."
        )


def _is_in_a_job() -> bool:
    return launch_detection.detect_launch() is not None or launch_detection.mpi_is_running()


def _start_mpi() -> "MPI.Intracomm | None":
    """COMM_WORLD, or None for a lone process, which then needs no MPI library."""
    if _is_in_a_job():
        return _load_mpi(launch_detection.detect_launch())
    # dpar.run sets torchrun's variables too, and its ranks' children inherit them.
    under_torchrun = (
        "TORCHELASTIC_RUN_ID" in os.environ and not launch_detection.was_started_by_a_rank()
    )
    if under_torchrun and os.environ.get("WORLD_SIZE", "1") != "1":
        raise JobError(
            "torchrun started this process, so every rank would train alone. "
            "Start it with `python -m dpar.run -n N ...` or `mpiexec -n N python ...` instead."
        )
    return None


def _load_mpi(launch: launch_detection.Launch | None) -> "MPI.Intracomm":
    # Once UCX gives up on a silent link, MPICH crashes at the next send, before the monitor has
    # named the lost host.
    os.environ.setdefault("UCX_TCP_KEEPIDLE", "inf")
    if launch_detection.has_own_user_namespace():
        # Such ranks cannot read each other's memory. MPICH does not notice, and sums wrongly.
        os.environ.setdefault("MPIR_CVAR_CH4_CMA_ENABLE", "0")
        os.environ.setdefault("UCX_POSIX_USE_PROC_LINK", "n")
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    spans_nodes_by_pmi2 = nodes > 1 and os.environ.get("SLURM_MPI_TYPE") == "pmi2"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            if spans_nodes_by_pmi2:  # To see which library it is first.
                import_module("mpi4py").rc(initialize=False, finalize=True)
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JobError(missing_library(error)) from None
    if not MPI.Is_initialized():
        # On UCX, MPICH 5.0 publishes its address with whatever follows it in memory. That is often
        # too long for Slurm, and the start fails. PyPI's build has libfabric too.
        if spans_nodes_by_pmi2 and "ch4:ucx ofi" in MPI.Get_library_version():
            os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
        MPI.Init_thread()
    if launch is not None and (launch.size or 1) > 1 and MPI.COMM_WORLD.size == 1:
        library = " ".join(re.split(r"[,\n\0]", MPI.Get_library_version())[0].split())
        raise JobError(
            f"{launch.launcher} started {launch.size} processes, but each is rank 0 of 1: the "
            f"launcher belongs to another MPI than the loaded library ({library}). Use that "
            "library's own mpiexec, or set MPI4PY_LIBMPI to the launcher's libmpi.so. "
            "With srun, pass --mpi=pmix or --mpi=pmi2."
        )
    return MPI.COMM_WORLD
