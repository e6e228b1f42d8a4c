"""Sums over NCCL on ranks that all use the first GPU.

It leaves dpar out, so that a fault of dpar's cannot pass for a refusal of NCCL's.
"""

import faulthandler
import sys

REACHED_NCCL = "Starting NCCL."
LIMIT_S = 25  # From then on.
HUNG = "Timeout ("  # What faulthandler prints.


def main():
    import torch  # noqa: F401 (CuPy takes the NCCL that torch has loaded.)

    # isort: split
    import cupy
    import numpy as np
    from cupy.cuda import nccl
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size == 1:
        sys.exit("mpiexec belongs to another MPI than the library that mpi4py loaded.")
    if not nccl.available:
        sys.exit("CuPy finds no NCCL library.")
    cupy.cuda.Device(0).use()
    # NCCL has other protocols for large messages than for small ones.
    arrays = [cupy.asarray(np.full(size, world.rank + 1, np.float32)) for size in (1, 2**20)]
    world.barrier()

    print(REACHED_NCCL, flush=True)
    faulthandler.dump_traceback_later(LIMIT_S, exit=True)
    unique_id = world.bcast(nccl.get_unique_id() if world.rank == 0 else None)
    comm = nccl.NcclCommunicator(world.size, unique_id, world.rank)
    stream = cupy.cuda.get_current_stream()
    for array in arrays:
        address = array.data.ptr
        comm.allReduce(address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
        stream.synchronize()
        if (array.get() != sum(range(1, world.size + 1))).any():
            sys.exit(f"NCCL gave a wrong sum of {array.size} elements.")
    world.barrier()


if __name__ == "__main__":
    main()
