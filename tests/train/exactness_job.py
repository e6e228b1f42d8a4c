"""A user's sequences, with models, losses and collate functions that may depend on the split."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import dpar

WIDTH, LONGEST = 5, 12


def sequences():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, LONGEST + 1, (32,), generator=generator)
    return [
        (x := torch.randn(length, WIDTH, generator=generator), x.argmax(1)) for length in lengths
    ]


def to_the_longest(samples):
    x, y = zip(*samples, strict=True)
    return pad_sequence(x, True), pad_sequence(y, True, -100)


def to_a_fixed_length(samples):
    x, y = to_the_longest(samples)
    missing = LONGEST - y.shape[1]
    return F.pad(x, (0, 0, 0, missing)), F.pad(y, (0, missing), value=-100)


def mixup(samples):
    x, y = to_a_fixed_length(samples)
    return x.lerp(x.flip(0), np.random.beta(1, 1) * (np.random.rand() < 0.5)), y


def masking(samples):
    x, y = to_the_longest(samples)
    return x * (torch.rand(y.shape) < 0.8)[..., None], y


class Sequences(list):
    pass


class Stream(IterableDataset):
    collate_fn = staticmethod(to_the_longest)

    def __iter__(self):
        return iter(sequences())


def data(collate="to_the_longest"):
    samples = Sequences(sequences())
    samples.collate_fn = globals()[collate]
    return samples


def batches(rank, size, batch_size):
    return DataLoader(sequences()[rank::size], batch_size // size, collate_fn=to_the_longest)


def by_length(dataset):
    """Each batch has one length, and so no padding."""
    lengths = [len(y) for _, y in dataset]
    return [[i for i, each in enumerate(lengths) if each == length] for length in set(lengths)]


class Tagger(nn.Module):
    def __init__(self, layer="none", dropout=0.3):
        super().__init__()
        self.first, self.head, self.layer = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), layer
        self.norm, self.experts = nn.BatchNorm1d(8), Experts()
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.visits = nn.Parameter(torch.zeros(()), requires_grad=False)
        if layer == "zeros":
            nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)
        self.generator, self.calls = np.random.default_rng(0), 0

    def forward(self, x):
        self.calls += 1
        self.visits.add_(1)
        hidden, term = self.first(x), x.new_zeros(())
        if self.layer == "norm":
            hidden = self.norm(hidden.mT).mT
        elif self.layer == "attention":
            hidden = self.attention(hidden, src_key_padding_mask=(x == 0).all(2))
        elif self.layer == "experts":
            hidden, term = self.experts(hidden)
        elif self.layer == "noise":
            hidden = hidden + torch.randn_like(hidden)
        elif self.layer == "own masks" and self.training:
            hidden = hidden * torch.tensor(self.generator.random(hidden.shape) < 0.8).to(x.device)
        elif self.layer == "redrawn masks":
            while not (mask := torch.rand(hidden.shape[:2]) < 0.3).any():
                pass
            hidden = hidden.masked_fill(mask[..., None], 0)
        elif self.layer == "needs gradients":
            (slope,) = torch.autograd.grad(hidden.sum(), hidden)
            hidden = hidden * slope
        elif self.layer == "needs three" and len(x) < 3:
            raise ValueError("too few")
        elif self.layer == "needs three":
            hidden = self.norm(hidden.mT).mT
        return {"logits": self.head(self.dropout(hidden)), "term": term}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 2), nn.ModuleList(nn.Linear(8, 8) for _ in "ab")

    def forward(self, hidden):
        shares = self.router(hidden).softmax(2)
        choice, result = shares.argmax(2), torch.zeros_like(hidden)
        for index, expert in enumerate(self.experts):
            result[choice == index] = expert(hidden[choice == index])
        balance = (F.one_hot(choice, 2).to(shares.dtype).mean((0, 1)) * shares.mean((0, 1))).sum()
        return result, 2 * balance * self.training


def with_count(output, target):
    total = F.cross_entropy(output["logits"].mT, target, reduction="sum")
    count = (target >= 0).sum()
    return total + 0.001 * output["term"] * count, count


def token_mean(output, target):
    return F.cross_entropy(output["logits"].mT, target)


def contrastive(output, target, comm):
    rows = dpar.global_cat(output["logits"][:, 0], comm)
    return F.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device))
