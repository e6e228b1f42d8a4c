"""create_communicator: starts MPI, shares out cores and GPUs, and connects the back ends."""

from collections.abc import Collection
from typing import TYPE_CHECKING, TypeVar

from dpar.comm import cores, devices, launcher
from dpar.comm.channel import Channel
from dpar.comm.communicator import Communicator
from dpar.comm.gpu import Gpu
from dpar.comm.watch import start_up
from dpar.errors import JobError

if TYPE_CHECKING:
    from mpi4py import MPI

Result = TypeVar("Result")

_BACKENDS = ("auto", "nccl", "shm", "mpi")
_DEVICES = ("auto", "cpu", "cuda")
_first_of_all_ranks: list[Channel] = []


def create_communicator(
    backend: str = "auto",
    *,
    mpi_comm: "MPI.Intracomm | None" = None,
    timeout: float = 600,
    device: str = "auto",
    exclude_gpus: Collection[int] = (),
    lock_gpus: bool = False,
) -> Communicator:
    """Join the ranks that mpiexec started, or those of `mpi_comm`. Without either, be one rank.

    From here on, a rank that raises, exits early, or keeps the others waiting for `timeout`
    seconds ends the whole job, with a message that names it.
    """
    _check_arguments(backend, device, timeout)
    if mpi_comm is None and _first_of_all_ranks:
        # MPI's own set-up calls can neither sleep nor tell which rank is missing.
        _first_of_all_ranks[0].begin("create_communicator")
    with start_up.deadline(timeout):
        try:
            mpi = launcher.start_mpi() if mpi_comm is None else mpi_comm
        except JobError as error:
            start_up.report_once_per_host(error)
            raise
        own = mpi.Dup() if mpi is not None and mpi.size > 1 else None
        channel = Channel(own, timeout, shared_memory=backend != "mpi")
    if channel.size > 1:
        if mpi_comm is None and not _first_of_all_ranks:
            _first_of_all_ranks.append(channel)
        channel.begin(f"create_communicator(backend={backend!r}, device={device!r})")
        mine = cores.my_cores()
        neighbours = _from_this_host(channel, mine)
        cores.limit_threads(cores.thread_share(mine, neighbours, cores.container_quota()))

    if device == "cuda" or (device == "auto" and backend != "shm"):
        required = device == "cuda" or backend == "nccl"
        nccl = backend in ("auto", "nccl")
        index = _choose_gpu(channel, required, nccl, exclude_gpus, lock_gpus)
        if index is not None:
            gpu = Gpu(index)
            gpu.make_current()
            channel.attach_gpu(gpu, nccl=nccl)
    return Communicator(channel)


def _check_arguments(backend: str, device: str, timeout: float) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    if device not in _DEVICES:
        raise ValueError(f"device must be one of {', '.join(_DEVICES)}, not {device!r}")
    if backend == "nccl" and device == "cpu":
        raise JobError('the nccl back end needs GPUs; on the CPU, set backend to "auto"')
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")


def _choose_gpu(
    channel: Channel, required: bool, nccl: bool, excluded: Collection[int], lock: bool
) -> int | None:
    visible = channel.together("start-up", devices.visible_gpus)
    if not required and not any(channel.begin("looking for GPUs", len(visible))):
        return None

    def check() -> None:
        if not visible:
            raise JobError(
                "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set device to "
                '"cpu" and backend to "auto".'
            )
        devices.check_gpu_libraries(nccl=nccl)

    def assign() -> list[str]:
        if channel.rank != channel.local_ranks[0]:
            return []
        claim = devices.lock_gpu if lock else lambda gpu: True
        return devices.assign_gpus(usable, share=share, claim=claim)

    channel.together("start-up", check)
    usable = _from_this_host(channel, devices.without(visible, excluded))
    share = not nccl or devices.pose_as_hosts(_from_this_host(channel, devices.nccl_host_id()))
    assigned = _from_this_host(channel, channel.together("start-up", assign))[0]
    return visible.index(assigned[channel.local_ranks.index(channel.rank)])


def _from_this_host(channel: Channel, value: Result) -> list[Result]:
    values = channel.allgather_object(value, "start-up")
    return [values[rank] for rank in channel.local_ranks]
