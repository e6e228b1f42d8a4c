"""A user's job file, with faults that a config can plant, and plain PyTorch's run of it."""

import functools
import os
import signal
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

from dpar.util import stop_signals

SAMPLES, BATCH = 26, 8  # The last batch has two samples, which leaves a third rank empty.
CONFIG = f"""
model: {{name: "{__file__}:Net"}}
data: {{name: "{__file__}:data"}}
batch_size: {BATCH}
epochs: 2
dtype: float64
optimizer: {{name: SGD, lr: 0.05, momentum: 0.9}}
report: {{tensorboard: false, curves: false}}
"""


def rank():
    return int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def tensors(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 1, 4, 4, generator=generator)
    return x, x.flatten(1)[:, :3].argmax(1)


class Samples(Dataset):
    def __init__(self, poisoned=(), noise=0.0, slow_rank=None):
        self.x, self.y = tensors(SAMPLES, 0)
        self.x[list(poisoned)] = torch.nan
        self.noise, self.slow_rank = noise, slow_rank

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        time.sleep(0.1 * (rank() == self.slow_rank))
        return self.x[index] + self.noise * torch.randn(1, 4, 4), self.y[index]


def data(validation=2, **options):
    return Samples(**options), TensorDataset(*tensors(validation, 1))


def uneven_streams(rank, size):
    """One-shot generators of arrays that speak DLPack: rank r has r batches."""
    x, y = (each.numpy() for each in tensors(2 * size * size, 0))
    starts = [2 * (size * step + rank) for step in range(rank)]
    return ([x[start : start + 2], y[start : start + 2]] for start in starts)


class Keyed(Samples):
    """Dict samples, which only their own collate function can batch."""

    def __getitem__(self, index):
        return {"image": self.x[index], "label": self.y[index], "path": object()}

    @staticmethod
    def collate_fn(samples):
        return {key: torch.stack([each[key] for each in samples]) for key in ("image", "label")}


def keyed_subset():
    return Subset(Keyed(), range(SAMPLES))


def whole_loader(shuffle=False):
    return DataLoader(Samples(), BATCH, shuffle=shuffle)


def whole_list():
    return iter(list(whole_loader()))


def shuffled_streams(rank, size):
    """One-shot, and split and shuffled by the global generator."""
    parts = random_split(Subset(Samples(), range(rank, SAMPLES, size)), [0.8, 0.2])
    return tuple((batch for _ in [0] for batch in DataLoader(p, 3, shuffle=True)) for p in parts)


class SampleStream(IterableDataset):
    """The samples in the order of `batches_in_order`."""

    def __iter__(self):
        x, y = tensors(SAMPLES, 0)
        return zip(x, y.tolist(), strict=True)


def sample_streams(one_shot=False):
    train = iter(SampleStream()) if one_shot else SampleStream()
    return train, TensorDataset(*tensors(2, 1))


class Spent(IterableDataset):
    def __init__(self):
        self.samples = iter(SampleStream())

    def __iter__(self):
        return self.samples


class Counted(Samples):
    """A sample depends on how many this process has read."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index] * self.reads, self.y[index]


def flat_norm():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(3), nn.BatchNorm1d(3))


def unsavable(optimizer):
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    schedule.shape = lambda step: step
    return schedule


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class RunningCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, 3, 3))

    def forward(self, x):
        output = x - self.centre
        self.centre.lerp_(x.detach().mean(0), 0.5)
        return output


class Net(nn.Module):
    def __init__(self, norm="batch", dropout=0.0, drift=None):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 2)
        others = {"none": nn.Identity, "centre": Centre, "running": RunningCentre}
        others["untracked"] = functools.partial(nn.BatchNorm2d, 3, track_running_stats=False)
        self.norm = nn.BatchNorm2d(3) if norm == "batch" else others[norm]()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(27, 3)
        self.drift, self.calls = drift, 0

    def forward(self, x):
        is_trial = self.training and not torch.is_grad_enabled()
        self.calls += not is_trial
        # In the environment rather than the config, which must be the same to resume.
        if os.environ.get("SIGNAL_AT_CALL") == f"{rank()}:{self.calls}":
            os.kill(os.getpid(), signal.SIGUSR1)
        if os.environ.get("PAUSE_AT_CALL") == f"{rank()}:{self.calls}":
            print(f"paused {os.getpid()}", flush=True)
            while not stop_signals.received():
                time.sleep(0.02)
        if not self.training:
            torch.rand(1)  # As a model that samples does.
        if self.drift == self.calls and rank() == 1:
            self.head.bias.data += 1e-12
        x = self.dropout(self.norm(self.conv(x)).tanh())
        return self.head(x.view(len(x), -1))  # Fails on an empty batch, as many models do.


class Irregular(Net):
    """What a fused optimizer trips over: odd strides, a late gradient, and a sparse one."""

    def __init__(self, sparse=True):
        super().__init__()
        self.head.weight = nn.Parameter(self.head.weight.detach().t().contiguous().t())
        self.late = nn.Parameter(torch.zeros(3))
        self.table = nn.Embedding(2, 3, sparse=sparse)

    def forward(self, x):
        output, step = super().forward(x), int(self.norm.num_batches_tracked)
        if step >= 3:
            output = output + self.late
        if step == 5:
            output = output + self.table((x[:, 0, 0, 0] > 0).long())
        return output


def layers(pairs):
    """A model with 7 more tensors for each of `pairs`."""
    hidden = (layer for _ in range(pairs) for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16)))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, 3))


def half_precision():
    return Net().half()


class Branches(nn.Module):
    """On a GPU, the second branch runs on a stream of its own."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Net(), Net(norm="none")

    def forward(self, x):
        if not x.is_cuda:
            return self.first(x) + self.second(x)
        main, side = torch.cuda.current_stream(), _side_stream()
        side.wait_stream(main)
        x.record_stream(side)
        with torch.cuda.stream(side):
            second = self.second(x)
        first = self.first(x)
        main.wait_stream(side)
        second.record_stream(main)
        return first + second


@functools.cache
def _side_stream():
    return torch.cuda.Stream()


def uneven_tokens(output, target):
    """Samples of class 0 count as 99 tokens, and the others as one."""
    tokens = torch.where(target == 0, 99, 1)
    return (F.cross_entropy(output, target, reduction="none") * tokens).sum(), tokens.sum()


def not_a_sum(output, target):
    return F.cross_entropy(output, target).sqrt()


def batches_in_order(poisoned=()):
    x, y = tensors(SAMPLES, 0)
    x[list(poisoned)] = torch.nan
    return list(zip(x.split(BATCH), y.split(BATCH), strict=True))


def plain_run(
    epochs=2, clip=None, loss=None, batches=None, device="cpu", kind=Net, optimizer=None, **options
):
    """The model, and each epoch's training loss, validation loss and accuracy, with no dpar."""
    torch.manual_seed(0)
    model = kind(**options).to(device, torch.float64)
    settings = dict(optimizer or {"name": "SGD", "lr": 0.05, "momentum": 0.9})
    optimizer = getattr(torch.optim, settings.pop("name"))(model.parameters(), **settings)
    (x, y), (held_x, held_y) = tensors(SAMPLES, 0), tensors(2, 1)
    loss = loss or (lambda output, y: (F.cross_entropy(output, y, reduction="sum"), len(y)))
    rows = []
    for epoch in range(epochs):
        order = torch.from_numpy(np.random.RandomState([0, 0, epoch]).permutation(SAMPLES))
        model.train()
        sums = np.zeros(2)
        for inputs, target in batches or ((x[i], y[i]) for i in order.split(BATCH)):
            if inputs.isnan().any():
                continue
            optimizer.zero_grad()
            total, count = loss(model(inputs.to(device, torch.float64)), target.to(device))
            (total / count).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            sums += [total.item(), int(count)]
        output = model.eval()(held_x.to(device, torch.float64)).detach().cpu()
        total, count = loss(output, held_y)
        accuracy = (output.argmax(1) == held_y).double().mean().item()
        rows.append([sums[0] / sums[1], float(total / count), accuracy])
    return model.cpu(), rows
