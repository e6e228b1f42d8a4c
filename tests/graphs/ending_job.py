"""A graphed loop that comes to an end, with its graph alive, in the way that its argument names."""

import sys

import dpar
from tests.graphs.loop import Loop

ending = sys.argv[1]
comm = dpar.create_communicator(device="cuda", timeout=5 if ending == "stall" else 60)
loop = Loop(comm)
loop.replays_at_last()
print(f"replayed on rank {comm.rank}", flush=True)
if comm.rank == 1 and ending == "exception":
    raise KeyError("between replays")
if comm.rank == 1 and ending == "stall":
    loop.results[-1].item()
    comm._group.nccl._comm._break_down("")
if ending != "exit":
    loop.train(1)
    loop.results[-1].item()
