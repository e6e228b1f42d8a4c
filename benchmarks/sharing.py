"""Lets NCCL run several ranks on one GPU, for the tests and the benchmarks."""

import os

# `make gpu-check` sets this when it finds that NCCL will not share a GPU after all.
NCCL_REFUSES = "DPAR_NCCL_REFUSES_SHARING"

# NCCL refuses two ranks on one GPU unless it takes them for separate hosts. They then have only
# loopback sockets between them, whatever network, plugin or NVLink fabric the machine prefers.
_AS_SEPARATE_HOSTS = """
export NCCL_HOSTID="dpar-rank-${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-0}}"
export NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_NET_PLUGIN=none
export NCCL_IB_DISABLE=1 NCCL_MNNVL_ENABLE=0
exec "$@"
"""
WRAPPER = ("sh", "-c", _AS_SEPARATE_HOSTS, "sh")


def wrapper(ranks: int | None, gpus: int | None = None) -> list[str]:
    """The words between mpiexec and the program: none if every rank can have its own GPU."""
    return list(WRAPPER) if _must_share(ranks, gpus) else []


def gpu_backend(ranks: int | None, gpus: int | None = None) -> str:
    return "mpi" if os.environ.get(NCCL_REFUSES) and _must_share(ranks, gpus) else "nccl"


def _must_share(ranks: int | None, gpus: int | None) -> bool:
    if ranks is None or ranks == 1:
        return False
    if gpus is None:
        import torch

        gpus = torch.cuda.device_count()
    return gpus < ranks
