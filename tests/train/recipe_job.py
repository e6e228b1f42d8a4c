"""A user's callbacks, samplers, metrics and losses, and a plain PyTorch loop to compare with."""

import copy
import itertools
import json
import math
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import IterableDataset, TensorDataset

import dpar
from tests.train.user_job import BATCH, SAMPLES, Net, tensors

HELD_OUT = 25  # Its last batch has one sample.


def data():
    return TensorDataset(*tensors(SAMPLES, 0)), TensorDataset(*tensors(HELD_OUT, 1))


class Relabelled(TensorDataset):
    """Its `targets` are not what its samples have."""

    def __init__(self):
        super().__init__(*tensors(SAMPLES, 0))
        self.targets = list(range(SAMPLES))

    def __getitem__(self, index):
        return self.tensors[0][index], int(index > 19)


class Endless(IterableDataset):
    def __iter__(self):
        x, y = tensors(SAMPLES, 0)
        return itertools.cycle(zip(x, y.tolist(), strict=True))


def endless():
    return Endless(), data()[1]


def frozen_conv(**options):
    model = Net(**options)
    model.conv.requires_grad_(False)
    return model


def in_float64(**options):
    return Net(**options).double()


class Compilable(Net):
    """Without Net's count of calls, each of which would be compiled anew."""

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).tanh().flatten(1))


class Merging(Net):
    """Like loralib's layers: eval() adds a trained weight to a frozen one, until train()."""

    def __init__(self):
        super().__init__()
        self.head.requires_grad_(False)
        self.delta = nn.Parameter(torch.zeros(3))

    def train(self, mode=True):
        if mode != self.training:
            self.head.bias.data += self.delta.data * (-1 if mode else 1)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.delta * self.training


class CountsEpochs(Net):
    def __init__(self):
        super().__init__(norm="none")
        self.register_buffer("epoch", torch.tensor(0))
        self.steps = 0

    def train(self, mode=True):
        self.epoch += mode
        return super().train(mode)

    def forward(self, x):
        self.steps += self.training
        assert int(self.epoch) == math.ceil(self.steps / 4)
        return super().forward(x)


def without_a_rate(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.param_groups[0]["lr"] = None
    return optimizer


def supplying_the_rate(optimizer):
    optimizer.param_groups[0]["lr"] = 0.05
    return torch.optim.lr_scheduler.StepLR(optimizer, 100)


def one_cycle(optimizer, total_steps):
    peaks = [group["lr"] for group in optimizer.param_groups]
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps, cycle_momentum=False)


def one_cycle_factors(steps):
    schedule, factors = one_cycle(torch.optim.SGD([torch.zeros(1)], 1.0), steps), []
    for _ in range(steps):
        factors += schedule.get_last_lr()
        schedule.optimizer.step()
        schedule.step()
    return factors


class AddsAGroup:
    def on_start(self, run):
        run.model.conv.requires_grad_(True)
        run.optimizer.add_param_group({"params": run.model.conv.parameters()})


class FreezesAlone:
    def on_step(self, run):
        run.model.head.requires_grad_(run.comm.rank > 0)


class Averaging(torch.optim.Optimizer):
    """Schedule-free SGD: it steps only after train(), and eval() moves to the average."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "steps": 0, "training": False})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["training"]
            group["steps"] += 1
            for p in (each for each in group["params"] if each.grad is not None):
                z, share = self.state[p].setdefault("z", p.clone()), 1 / group["steps"]
                p.lerp_(z, share).sub_(p.grad, alpha=group["lr"] * (0.1 + 0.9 * share))
                z.sub_(p.grad, alpha=group["lr"])

    def train(self):
        self._move(True, 0.1)

    def eval(self):
        self._move(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def _move(self, training, weight):
        for group in self.param_groups:
            for p in group["params"] if group["training"] != training else ():
                if "z" in self.state.get(p, {}):
                    p.lerp_(self.state[p]["z"], weight)
            group["training"] = training


class Unfreeze:
    def __init__(self, step, lr=None, freezes=False, hook="on_step"):
        self.step, self.lr, self.freezes = step, lr, freezes
        setattr(self, hook, self._unfreeze)

    def on_start(self, run):
        if self.freezes:
            run.model.conv.requires_grad_(False)

    def _unfreeze(self, run, metrics=None):
        if run.step == self.step:
            run.model.conv.requires_grad_(True)
            if self.lr:
                run.optimizer.add_param_group(
                    {"params": run.model.conv.parameters(), "lr": self.lr}
                )


class Recorder:
    """Draws random numbers, and leaves the model in the wrong mode, as sampling text may."""

    def __init__(self, stop_at=None):
        self.calls, self.stop_at = [], stop_at

    def on_step(self, run):
        self.calls.append(["step", run.step, run.epoch, run.model.training, torch.rand(()).item()])
        run.model.eval()
        if run.step == self.stop_at and run.comm.rank == run.comm.size - 1:
            run.stop()

    def on_evaluation(self, run, metrics):
        self.calls.append(
            ["evaluation", run.step, run.epoch, run.model.training, metrics["val_loss"]]
        )
        metrics.clear()

    def on_end(self, run):
        (run.output / f"calls-{run.comm.rank}.json").write_text(json.dumps(self.calls))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Misspelt:
    def on_evaluate(self, run, metrics): ...


class WithoutMetrics:
    def on_evaluation(self, run): ...


class SavesOnly(Unfreeze):
    def state_dict(self):
        return {}


class SavesTooEarly(Unfreeze):
    def state_dict(self):
        return self.teacher.state_dict()

    def load_state_dict(self, state): ...


def hook_function(run): ...


class MedianScore:
    """Not a mean, not callable and not a module, with its state in plain attributes."""

    higher_is_better = True

    def update(self, output, target):
        for score, label in zip(output.softmax(1), target.tolist(), strict=True):
            self.scores[label].append(score[label])

    def compute(self):
        return np.median([each.item() for scores in self.scores.values() for each in scores])

    def reset(self):
        self.scores = defaultdict(list)


class Report(MedianScore):
    def compute(self):
        return {"a": 1}


class Undirected(MedianScore):
    higher_is_better = None


def auroc():
    from torchmetrics import AUROC

    return AUROC("multiclass", num_classes=3)


class Backwards:
    def __init__(self, samples, skip):
        self.indices = list(range(len(samples)))[skip:][::-1]

    def __iter__(self):
        return iter(self.indices)


def by_class(labels, batch_size):
    members = (np.flatnonzero(labels == each).tolist() for each in range(3))
    return [each[:batch_size] for each in members]


def one_shot(dataset):
    yield 0


class Pair(Net):
    """Two embeddings of each sample, and a learned scale."""

    def __init__(self, shape=()):
        super().__init__()
        self.other, self.scale = nn.Linear(16, 3), nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return super().forward(x), self.other(x.flatten(1)), self.scale.exp()


def contrastive(output, target, comm=None):
    """Every rank computes the whole batch's mean."""
    a, b = (each if comm is None else dpar.global_cat(each, comm) for each in output[:2])
    return F.cross_entropy(a @ b.T * output[2], torch.arange(len(a), device=a.device))


class OwnRows(nn.Module):
    """Every rank scores its own rows against all the columns."""

    def __init__(self, comm):
        super().__init__()
        self.comm = comm

    def forward(self, output, target):
        a, b, scale = output
        first = sum(self.comm.allgather_object(len(a))[: self.comm.rank])
        scores = a @ dpar.global_cat(b, self.comm).T * scale
        partners = torch.arange(first, first + len(a), device=a.device)
        return F.cross_entropy(scores, partners, reduction="none")


class Centres(nn.Module):
    """A loss with weights to train, a layer that eval mode freezes, and a mode of its own."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 3))
        self.fixed = nn.BatchNorm1d(3).eval()

    def scores(self, output):
        return self.fixed(output @ self.centres) * (2 if self.training else 1)

    def forward(self, output, target):
        return F.cross_entropy(self.scores(output), target)


class NetAndCentres(Net):
    """For the plain loop: the same as Net with the loss Centres."""

    def __init__(self, frozen=(), **options):
        super().__init__(**options)
        self.loss = Centres()
        self.loss.fixed.requires_grad_(False)
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def train(self, mode=True):
        super().train(mode).loss.fixed.eval()
        return self

    def forward(self, x):
        return self.loss.scores(super().forward(x))


class Distilling(nn.Module):
    """Its teacher is neither frozen nor in eval mode, but gets no gradient."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Embedding(3, 3)

    def forward(self, output, target):
        return (output - self.teacher(target).detach()).square().mean(1)


def of_the_model(model):
    return torch.optim.SGD([{"params": model.named_parameters(), "lr": 0.05}], 1, momentum=0.9)


def with_a_group_for_the_loss(model, loss):
    groups = [{"params": loss.centres, "lr": 0.2}, {"params": model.parameters()}]
    return torch.optim.SGD(groups, 0.05, momentum=0.9)


class Centred(nn.Module):
    """Only buffers. As in DINO, the centre follows the outputs, if `rate` is above 0."""

    def __init__(self, comm=None, rate=0.5):
        super().__init__()
        self.comm, self.rate = comm, rate
        self.register_buffer("centre", torch.ones(3))

    def forward(self, output, target):
        losses = F.cross_entropy(output - self.centre, target, reduction="none")
        whole = output if self.comm is None else dpar.global_cat(output, self.comm)
        self.centre = self.centre.lerp(whole.detach().mean(0), self.rate)
        return losses


class Remembering(Net):
    """Has two hidden states, one of them with a row for each of this rank's samples."""

    def __init__(self):
        super().__init__(norm="none")
        self.register_buffer("hidden_mean", torch.zeros(3))
        self.register_buffer("hidden_rows", None, persistent=False)

    def forward(self, x):
        output = super().forward(x) + self.hidden_mean
        if self.hidden_rows is not None and self.training:
            output = output + self.hidden_rows.mean(0)
        if self.training:
            self.hidden_mean.copy_(output.detach().mean(0) / 2)
        self.hidden_rows = output.detach() / 4
        return output


def shuffled():
    for epoch in itertools.count():
        order = torch.from_numpy(np.random.RandomState([0, 0, epoch]).permutation(SAMPLES))
        yield from order.split(BATCH)


class Plain:
    """Trains with no dpar. After each step, it keeps the model that would be evaluated."""

    def __init__(
        self,
        steps,
        *,
        batches=None,
        kind=Net,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
        factor=lambda step: 1,
        decay=None,
        after_step=lambda step, model, optimizer: None,
        loss=F.cross_entropy,
        clip=None,
    ):
        torch.manual_seed(0)
        model, (x, y) = kind().double(), tensors(SAMPLES, 0)
        optimizer = optimizer([each for each in model.parameters() if each.requires_grad])
        average = AveragedModel(
            model, multi_avg_fn=get_ema_multi_avg_fn(decay or 0), use_buffers=True
        )
        self.loss, self.models, self.seen = loss, {}, []
        for step, indices in enumerate(itertools.islice(batches or shuffled(), steps), 1):
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("base", group["lr"]) * factor(step - 1)
            getattr(optimizer, "train", list)()
            optimizer.zero_grad()
            output = model(x[indices].double())
            loss(output, y[indices]).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            self.seen.append((output, y[indices]))
            average.update_parameters(model)
            getattr(optimizer, "eval", list)()
            self.models[step] = copy.deepcopy(average.module if decay else model).eval()
            getattr(self.models[step].norm, "num_batches_tracked", torch.zeros(())).fill_(step)
            after_step(step, model, optimizer)

    def held_out(self, step):
        x, y = tensors(HELD_OUT, 1)
        return [
            (self.models[step](a.double()), b) for a, b in zip(x.split(8), y.split(8), strict=True)
        ]

    def mean_loss(self, batches):
        return sum(self.loss(a, b).item() * len(b) for a, b in batches) / sum(
            len(b) for _, b in batches
        )

    def losses(self, steps):
        """The training and the validation loss of a row at each of `steps`."""
        return [
            [self.mean_loss(self.seen[before:step]), self.mean_loss(self.held_out(step))]
            for before, step in itertools.pairwise([0, *steps])
        ]
