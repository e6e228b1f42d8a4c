"""CLIP in small, which pairs two views of an object: mpiexec -n N python examples/contrastive.py"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import dpar


def tower(inputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 64, bias=False)
    return nn.Sequential(hidden, nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16))


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image_tower, self.text_tower = tower(20), tower(12)
        self.log_temperature = nn.Parameter(torch.tensor(-1.0))

    def forward(self, images: Tensor, texts: Tensor) -> Tensor:
        """Each rank encodes its own samples, and then scores every pair in the whole batch."""
        images = dpar.global_cat(F.normalize(self.image_tower(images)), comm)
        texts = dpar.global_cat(F.normalize(self.text_tower(texts)), comm)
        return images @ texts.T / self.log_temperature.exp()


comm = dpar.create_communicator()
torch.manual_seed(0)
objects = torch.randn(2200, 6)
views = [(objects @ torch.randn(6, n)).tanh() + 0.1 * torch.randn(2200, n) for n in (20, 12)]
training = TensorDataset(*(view[:2000] for view in views))
held_out = TensorDataset(*(view[2000:] for view in views))

model = dpar.convert_batchnorm(Clip().to(comm.device), comm)
adam = torch.optim.Adam(model.parameters(), 1e-2)
optimizer = dpar.create_multi_node_optimizer(adam, comm, model=model)

loader = dpar.create_loader(training, comm, batch_size=64, shuffle=True)
for _ in range(4):
    for images, texts in loader:
        logits = model(images, texts)
        pairs = torch.arange(len(logits), device=comm.device)
        optimizer.zero_grad()
        # Every rank has the whole batch's loss, so it needs no global_mean.
        (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)).backward()
        optimizer.step()

with torch.no_grad():
    [(images, texts)] = dpar.create_loader(held_out, comm, batch_size=len(held_out))
    found = model.eval()(images, texts).argmax(1).cpu() == torch.arange(len(held_out))
if comm.rank == 0:
    temperature = model.log_temperature.exp().item()
    print(f"{found.sum()} of {len(found)} images find their text; temperature {temperature:.3f}")
