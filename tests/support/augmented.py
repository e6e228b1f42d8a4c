"""A data set with random augmentation, in a module that spawned workers can import."""

import random

import numpy as np
import torch


class Augmented:
    """A sample is its index, and a draw from each of the three global generators."""

    def __init__(self, samples):
        self._samples = samples

    def __len__(self):
        return self._samples

    def __getitem__(self, index):
        return (np.array([index, torch.rand(()).item(), np.random.rand(), random.random()]),)
