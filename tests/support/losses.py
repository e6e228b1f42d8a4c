"""Custom losses in each form that a config may name. Most are the mean squared error."""

from torch import nn


def unreduced(output, target):
    return (output - target).square()


def pair(output, target, scale=1):
    return scale * unreduced(output, target).sum(), target.numel()


def mean(output, target, scale=1):
    return scale * unreduced(output, target).mean()


def each(output, target, scale=1):
    return scale * unreduced(output, target).mean(1)


def from_batch(output, batch):
    return mean(output, batch[1])


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, output, target):
        return mean(output, target, self.scale)


instance = nn.MSELoss()


def label_mean(output, target):
    return nn.functional.cross_entropy(output, target)


def reconstruction(output, batch):
    return mean(output, batch["x"])


def number(output, target):
    return 0.1
