"""What differs between MPI libraries as they load."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

# dpar gives MPI only host memory. These keep MPICH, Open MPI 5 and 4, Intel MPI, UCX and libfabric
# from starting CUDA.
WITHOUT_CUDA = {
    "MPIR_CVAR_ENABLE_GPU": "0",
    "OMPI_MCA_accelerator": "null",
    "OMPI_MCA_opal_cuda_support": "0",
    "I_MPI_OFFLOAD": "0",
    "UCX_MODULES": "^cuda",
    "FI_HMEM": "system",
}
# Or each rank would listen on every interface.
WITHIN_ONE_HOST = {
    "UCX_TLS": "self,sm",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_btl": "^tcp",
}

_SHARED_FILE = re.compile(rb" (/dev/shm/(?:mpich_shm_|sm_segment\.)\S+)$", re.MULTILINE)


@contextmanager
def settings_for_mpi(variables: Mapping[str, str]) -> Iterator[None]:
    """A block with those of the `variables` that the user has not set. NCCL must not see them."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def unlink_shared_files() -> None:
    """Call it once all ranks have mapped them. After a crash, they would stay for good."""
    for path in _SHARED_FILE.findall(Path("/proc/self/maps").read_bytes()):
        with suppress(OSError):
            os.unlink(path)


def missing_library(error: Exception) -> str:
    """`error` is the one from importing `mpi4py.MPI`."""
    return (
        "no MPI library could be loaded. Install one with `pip install mpich` (or openmpi), "
        "load your cluster's MPI module, or set MPI4PY_LIBMPI to its libmpi.so.\n"
        f"mpi4py said: {error}"
    )
