"""A loop of allreduces in which rank 1 has a fault in the fourth. It loads no torch."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

import numpy as np

import dpar

fault, backend, timeout = sys.argv[1], sys.argv[2], float(sys.argv[3])
launched_as = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]


def stuck_in_user_code():
    time.sleep(600)


def with_broken_nccl(error):
    comm._group.nccl._comm._break_down(error)
    comm.allreduce(ones(4)).get()


def crash_a_kernel():
    """The error comes up in no call of this thread's, since the thread makes none."""
    from tests.simulated_gpu import device, streams

    stream = streams.find(device.current(), 0)
    streams.locked(device.launch)("a faulty kernel", stream, [], [], lambda: 1 / 0)
    comm.allreduce(ones(4))
    stuck_in_user_code()


def exit_from_a_with_block():
    with comm:
        sys.exit(3)


FAULTS = {
    "raise": lambda: int("not a number"),
    "exit": lambda: sys.exit(3),
    "exit-unawaited": exit_from_a_with_block,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hard-exit": lambda: os._exit(0),
    "hard-exit-7": lambda: os._exit(7),
    "stall": stuck_in_user_code,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hold-gil": lambda: ctypes.PyDLL(None).sleep(600),
    "disagree": lambda: comm.allreduce(np.ones(5, np.float32)),
    "nccl-error": lambda: with_broken_nccl("NCCL_ERROR_SYSTEM_ERROR"),
    "nccl-hang": lambda: with_broken_nccl(""),
    "kernel-crash": crash_a_kernel,
}

if fault == "single-threaded-mpi":
    import mpi4py

    mpi4py.rc.thread_level, fault = "single", "exit"
if fault == "raise-before-start" and launched_as == "1":
    raise FileNotFoundError("no such data")
if fault.endswith("exit-before-start") and launched_as == "1":
    sys.exit(3 if fault.startswith("bad") else 0)

comm = dpar.create_communicator(
    backend, timeout=timeout, device="cuda" if backend == "nccl" else "cpu"
)
ones = sys.modules["cupy"].zeros if backend == "nccl" else np.ones

with suppress(SystemExit), comm:
    sys.exit(1)  # Caught, so it must not count.
for step in range(10):
    if step == 3 and fault == "all-raise":
        raise KeyError("on every rank")
    if step == 3 and comm.rank == 1:
        print(f"fault at {time.time()}", flush=True)
        if fault == "break":
            break
        FAULTS.get(fault, lambda: None)()
    if step == 3 and fault == "exit-unawaited":
        stuck_in_user_code()
    comm.allreduce(ones(4))

if fault == "rank-0-goes-on" and comm.rank == 0:
    time.sleep(timeout + 2)
    print("finished alone")
if fault == "finalize":
    from mpi4py import MPI

    MPI.Finalize()
    time.sleep(0.3)
