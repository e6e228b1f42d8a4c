"""What a process can learn about its launcher and its host, without a communicator. All public."""

from dpar.comm.cores import container_quota, my_cores
from dpar.comm.devices import assign_gpus, visible_gpus
from dpar.faults.launcher import detect_launch
from dpar.kernels.self_check import check_kernels

__all__ = [
    "assign_gpus",
    "check_kernels",
    "container_quota",
    "detect_launch",
    "my_cores",
    "visible_gpus",
]
