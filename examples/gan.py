"""A GAN with two optimizers, which learns a cloud of points: mpiexec -n N python examples/gan.py"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

import dpar

CENTRE, SPREAD, NOISE = torch.tensor([2.0, -1.0]), 0.5, 4


class Points(Dataset[tuple[Tensor, Tensor]]):
    """A real point, and noise for a fake one.

    The loader seeds each sample, so noise drawn here is the same at any number of ranks.
    """

    def __len__(self) -> int:
        return 300 * 32

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return CENTRE + SPREAD * torch.randn(2), torch.randn(NOISE)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def adam(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    optimizer = torch.optim.Adam(model.parameters(), lr, betas=(0.5, 0.99))
    return dpar.create_multi_node_optimizer(optimizer, comm, model=model)


def update(optimizer: torch.optim.Optimizer, losses: Tensor) -> None:
    optimizer.zero_grad()
    dpar.global_mean(losses.sum(), len(losses), comm).backward()
    optimizer.step()


comm = dpar.create_communicator()
torch.manual_seed(0)
generator, critic = network(NOISE, 2).to(comm.device), network(2, 1).to(comm.device)
generator_optimizer, critic_optimizer = adam(generator, 2e-3), adam(critic, 1e-2)

for real, noise in dpar.create_loader(Points(), comm, batch_size=32):
    fake = generator(noise)
    update(critic_optimizer, F.softplus(-critic(real)) + F.softplus(critic(fake.detach())))
    # A frozen critic gets no gradients, so only the generator's are sent.
    critic.requires_grad_(False)
    update(generator_optimizer, F.softplus(-critic(fake)))
    critic.requires_grad_(True)

centre = generator(torch.randn(2000, NOISE).to(comm.device)).detach().mean(0).cpu()
if comm.rank == 0:
    print(f"fake points centre on {centre.numpy().round(2)}, real ones on {CENTRE.numpy()}")
