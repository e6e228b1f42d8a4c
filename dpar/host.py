"""What a process can learn about its launcher and its host, without a communicator."""

from collections.abc import Sequence

from dpar.comm import devices
from dpar.comm.cores import container_quota, my_cores
from dpar.comm.devices import visible_gpus
from dpar.communicator import on_communicator
from dpar.kernels.self_check import check_kernels
from dpar.util.launch_detection import detect_launch

__all__ = [
    "assign_gpus",
    "check_kernels",
    "container_quota",
    "detect_launch",
    "my_cores",
    "on_communicator",
    "visible_gpus",
]


def assign_gpus(usable: Sequence[Sequence[str]], *, nccl_host_ids: Sequence[str] = ()) -> list[str]:
    """The GPU that each of a host's ranks would take for NCCL, or JobError if there are too few.

    For each rank, `usable` has the GPUs that it can use, and `nccl_host_ids` its NCCL_HOSTID.
    """
    return devices.assign_gpus(usable, nccl_host_ids=nccl_host_ids)
