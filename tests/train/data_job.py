"""A user's data, which may differ between the ranks, be split wrongly, or change in mid-run."""

import os
import random

from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.train import user_job

SAMPLES = user_job.Samples()


def seeded():
    return TensorDataset(*user_job.tensors(26, int(os.environ["DATA_SEED"])))


class Shards(IterableDataset):
    def __init__(self, indices, shuffle):
        self.indices, self.shuffle = indices, shuffle

    def __iter__(self):
        x, y = user_job.tensors(24, 0)
        order = list(self.indices)
        if self.shuffle:
            random.SystemRandom().shuffle(order)
        return zip(x[order], y[order], strict=True)


def shards(rank, size, is_split=True, shuffle=False):
    """A DataLoader that has no length."""
    return DataLoader(Shards(range(rank, 24, size) if is_split else range(24), shuffle), 4)


def persistent(rank, size):
    mine = TensorDataset(*(each[rank::size] for each in user_job.tensors(24, 0)))
    return DataLoader(mine, 4, shuffle=True, num_workers=1, persistent_workers=True)


def spoiled_validation():
    return user_job.Samples(), user_job.Samples(poisoned=[0])


def changing():
    SAMPLES.noise = 1.0
    return SAMPLES


class Change:
    """Turns the augmentation off. Step 4 ends the first epoch."""

    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        SAMPLES.noise = float(run.step < self.step)
