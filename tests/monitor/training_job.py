"""A few training steps with a fault that no check in them can see."""

import gc
import sys

import torch
from torch import nn

import dpar

fault = sys.argv[1]
comm = dpar.create_communicator(device="cuda" if fault == "skips a layer" else "cpu")


def train():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2)).to(comm.device)
    optimizer = torch.optim.SGD(dpar.convert_batchnorm(model, comm).parameters(), lr=0.1)
    dpar.create_multi_node_optimizer(optimizer, comm, model=model)
    for step in range(1, 6):
        optimizer.zero_grad()
        skips = (fault, step, comm.rank) == ("skips a layer", 5, 1)
        total = model[: 2 if skips else 3](torch.randn(4, 2).to(comm.device)).sin().sum()
        if not skips:
            total.item()  # The host now waits for a sum that the other rank never joins.
        dpar.global_mean(total, 4, comm).backward()
        if (fault, step) == ("adds a term", 5):
            model[0].weight.grad.data += comm.rank
        optimizer.step()
    return model


model = train()
gc.collect()
