"""A loop that saves and exits with 75 on SIGUSR1 or SIGTERM, and resumes on any number of ranks.

mpiexec -n N python examples/resumable.py runs/resumable
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dpar

TRY_AGAIN = 75  # EX_TEMPFAIL. With 0, a scheduler would take the job for finished.

parser = argparse.ArgumentParser(description="Fit a curve, with checkpoints.")
parser.add_argument("directory", help="where the checkpoints go")
parser.add_argument("--epochs", type=int, default=200)
arguments = parser.parse_args()

comm = dpar.create_communicator()
torch.manual_seed(0)
inputs = torch.randn(1000, 4)
data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(comm.device)
optimizer = dpar.create_multi_node_optimizer(torch.optim.Adam(model.parameters(), 1e-2), comm)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
loader = dpar.create_loader(data, comm, batch_size=50, shuffle=True)
state: dict[str, Any] = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "loader": loader,
}

# Leaving the block waits until the last checkpoint is on the disk.
with dpar.Checkpointer(arguments.directory, comm) as checkpointer:
    step = first_step = checkpointer.restore(**state) or 0
    stopped = checkpointer.stop_requested()  # The first call starts catching the signals.
    while loader.epoch < arguments.epochs and not stopped:
        for x, y in loader:
            optimizer.zero_grad()
            dpar.global_mean(F.mse_loss(model(x), y, reduction="sum"), len(y), comm).backward()
            optimizer.step()
            scheduler.step()
            step += 1
            checkpointer.mark(step, **state)  # It saves if that is due, or a signal has come.
            # The answer is the same on all ranks, whichever of them got the signal.
            if stopped := checkpointer.stop_requested():
                break
    if not stopped:
        checkpointer.save(step, **state)

if comm.rank == 0:
    print(f"{'stopped' if stopped else 'finished'} at step {step}, from step {first_step}")
if stopped:
    sys.exit(TRY_AGAIN)
