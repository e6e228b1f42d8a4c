"""Whole models of the usual families, and random ones."""

import random
import zlib

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests.support import oracle
from tests.support.oracle import Topic, exact, sgd

topic = Topic()


class Residual(nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x):
        output = self.body(x)
        output += self.shortcut(x)
        return output.relu_()


def normed(convolution):
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels))


def classifier(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 3))


@topic.case
@exact
def resnet(job):
    body = nn.Sequential(
        normed(nn.Conv2d(3, 4, 3, 2, 1)), nn.ReLU(inplace=True), normed(nn.Conv2d(4, 4, 3, 1, 1))
    )
    block = Residual(body, normed(nn.Conv2d(3, 4, 1, 2)))
    stem = normed(nn.Conv2d(2, 3, 3)), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = job.place(nn.Sequential(*stem, block, classifier(4)))
    job.train(model, job.wrap(sgd(model), model), shape=(2, 10, 10))
    return model


@topic.case
@exact
def depthwise_and_transposed_convolutions(job):
    layers = normed(nn.Conv2d(2, 4, 3, groups=2)), nn.SiLU(), normed(nn.ConvTranspose2d(4, 2, 2, 2))
    model = job.place(nn.Sequential(*layers, nn.SiLU(), classifier(2)))
    model.to(memory_format=torch.channels_last)
    job.train(model, job.wrap(sgd(model), model), shape=(2, 5, 5))
    return model


@topic.case
@exact
def lstm_on_packed_sequences(job):
    model = job.place(nn.LSTM(2, 3, batch_first=True, bidirectional=True))
    optimizer = job.wrap(sgd(model), model)
    for x, y in job.batches(shape=(5, 2)):
        optimizer.zero_grad()
        total, lengths = 0, 2 * y.cpu() + 1
        if len(x):  # torch cannot pack no sequences.
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            total = (model(packed)[0].data - 1).square().sum()
        job.mean(total, lengths.sum()).backward()
        optimizer.step()
    return model


@topic.case
@exact
def transformer(job):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model = job.place(nn.ModuleList([nn.Embedding(7, 4), layer, nn.Linear(4, 7)]))
    model[2].weight = model[0].weight
    optimizer = job.wrap(torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6), model)
    for x, y in job.batches(shape=(5,)):
        optimizer.zero_grad()
        tokens = (x.abs() * 3).long().clamp(max=6)
        real = torch.arange(5, device=job.device) <= 2 * y[:, None]
        if len(x):  # Nor can its attention mask them.
            logits = model[2](layer(model[0](tokens), src_key_padding_mask=~real))
            job.loss(logits[real], tokens.roll(1, 1)[real]).backward()
        else:
            job.mean(0, 0).backward()
        optimizer.step()
    return model


class Cast(nn.Linear):
    """Keeps its parameters in a dtype of its own, and computes in float64."""

    def forward(self, x):
        return x @ self.weight.double().T + self.bias.double()


def random_model(job, choose, dtypes):
    layers, width = [], 4
    for outputs in [*(choose.randint(2, 7) for _ in range(choose.randint(1, 3))), 3]:
        linear = Cast(width, outputs).to(job.device, choose.choice(dtypes))
        if layers:
            linear.weight.requires_grad_(choose.random() < 0.8)
        if choose.random() < 0.3:
            linear.weight.data = linear.weight.data.T.contiguous().T
        others = [
            nn.BatchNorm1d(outputs, 0.1, choose.choice([0.1, None]), choose.random() < 0.5),
            nn.LayerNorm(outputs, 0.1),
            nn.PReLU(outputs),
            Residual(nn.Linear(outputs, outputs)),
        ]
        layers += [linear, job.place(choose.choice(others)), nn.Tanh()]
        width = outputs
    return nn.Sequential(*layers)


def random_program(job, seed, dtypes, steps):
    choose, splits = random.Random(seed), random.Random(seed)

    def counts(samples, step):
        splits.seed(f"{seed} {step}")
        owners = splits.choices(
            range(job.size), [splits.random() ** 3 for _ in range(job.size)], k=samples
        )
        return [owners.count(rank) for rank in range(job.size)]

    job.counts = counts
    torch.manual_seed(seed)
    model = random_model(job, choose, dtypes)
    job.train(model, job.wrap(sgd(model), model), steps, samples=choose.randint(2, 9))
    return model


def seeds(comm):
    """Each set-up tries other models."""
    first = comm.broadcast_object(zlib.crc32(f"{comm!r} {comm.local_size}".encode()))
    return range(first, first + 3)


@topic.case(**oracle.EVERYWHERE)
def random_models_and_splits(comm):
    for seed in seeds(comm):
        with oracle.a_bucket_for_each_tensor():
            oracle.assert_exact(
                comm,
                lambda job, seed=seed: random_program(job, seed, [torch.float64], 3),
                shard=seed % 2 == 1,
            )


@topic.case
def random_models_of_mixed_dtypes(comm):
    """Each rank rounds its own part of a gradient, so the bound is a few roundings in its dtype."""
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for seed in seeds(comm):
        actual, expected = oracle.run_both(
            comm, lambda job, seed=seed: random_program(job, seed, dtypes, 1)
        )
        oracle.assert_identical_on_all_ranks(comm, actual)
        gradients = [each.grad for each in expected.parameters() if each.requires_grad]
        scale = max(1, *(each.abs().max().item() for each in gradients))
        for mine, theirs in zip(actual.parameters(), expected.parameters(), strict=True):
            limit = max(oracle.TOLERANCE, 2 * torch.finfo(mine.dtype).eps * scale)
            oracle.assert_close(mine.grad, theirs.grad, limit)
