"""Classify scikit-learn's digits in one process: python examples/digits_plain.py"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

pixels, digits = load_digits(return_X_y=True)
inputs, labels = torch.tensor(pixels / 16, dtype=torch.get_default_dtype()), torch.tensor(digits)
train = TensorDataset(inputs[:1500], labels[:1500])

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
loader = torch.utils.data.DataLoader(train, batch_size=75)

for _ in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        total = F.cross_entropy(model(x.to(device)), y.to(device), reduction="sum")
        loss = total / len(y)
        loss.backward()
        optimizer.step()

predicted = model.eval()(inputs[1500:].to(device)).argmax(1).cpu()
accuracy = (predicted == labels[1500:]).float().mean().item()
print(f"last loss {loss.item():.5f}, test accuracy {accuracy:.3f}")
