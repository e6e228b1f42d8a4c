"""Classify scikit-learn's digits on N ranks: mpiexec -n N python examples/digits_dpar.py"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import dpar

pixels, digits = load_digits(return_X_y=True)
inputs, labels = torch.tensor(pixels / 16, dtype=torch.get_default_dtype()), torch.tensor(digits)
train = TensorDataset(inputs[:1500], labels[:1500])

torch.manual_seed(0)
comm = dpar.create_communicator()
device = comm.device
model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
model = dpar.convert_batchnorm(model.to(device), comm)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
dpar.create_multi_node_optimizer(optimizer, comm)  # In place.
loader = dpar.create_loader(train, comm, batch_size=75)

for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        total = F.cross_entropy(model(x.to(device)), y.to(device), reduction="sum")
        loss = dpar.global_mean(total, len(y), comm)
        loss.backward()
        optimizer.step()

predicted = model.eval()(inputs[1500:].to(device)).argmax(1).cpu()
accuracy = (predicted == labels[1500:]).float().mean().item()
if comm.rank == 0:
    print(f"last loss {loss.item():.5f}, test accuracy {accuracy:.3f}")
