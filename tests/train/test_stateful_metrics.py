"""Metrics with state on one rank. recipe_cases.py has them on several, inside a run."""

from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn

import dpar
from dpar import InputError
from dpar.train.config import Component
from dpar.train.objectives import Objective
from dpar.train.stateful_metrics import MetricStates

# A GPU node collects this file too, and may have neither.
sklearn = pytest.importorskip("sklearn.metrics")
torchmetrics = pytest.importorskip("torchmetrics")

_random = torch.Generator().manual_seed(0)
# The last batch is one logit between 0 and 1, which torchmetrics would take for a probability.
LOGITS = torch.cat([3 * torch.randn(20, generator=_random), torch.tensor([0.3])]).double()
LABELS = torch.cat([torch.randint(2, (20,), generator=_random), torch.tensor([1])])
TWO_SCORES = torch.stack([torch.zeros(21), LOGITS], 1)
AUROC, F1 = sklearn.roc_auc_score(LABELS, LOGITS), sklearn.f1_score(LABELS, LOGITS > 0)


class Wrapped:
    def __init__(self):
        self.inner = torchmetrics.AUROC("binary")

    def update(self, output, target):
        self.inner.update(output.sigmoid(), target)

    def compute(self):
        return self.inner.compute()

    def reset(self):
        self.inner.reset()


class WithLists(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self._scores, self.labels = [], []

    def update(self, output, target):
        self._scores += output.tolist()
        self.labels += target.tolist()

    def compute(self):
        return sklearn.roc_auc_score(self.labels, self._scores)


class Meter(nn.Module):
    def forward(self, output, target):
        return output.mean()

    def update(self, value, n): ...
    def compute(self): ...
    def reset(self): ...


class WithoutForward(nn.Module):
    def update(self, output, weight=None):
        self.count += len(output)

    def compute(self):
        return [self.count, 1]

    def reset(self):
        self.count = 0


class PassesOn(Wrapped):
    def __init__(self):
        self.inner, self.constant = torchmetrics.F1Score("binary"), Path("cannot be saved")

    def update(self, output, target):
        self.inner.update(output, target)


class Converts(PassesOn):
    def __init__(self, from_logits):
        super().__init__()

    def update(self, output, target):
        self.inner.update(output.sigmoid(), target)


class Latest(WithoutForward):
    def update(self, output, target):
        self.count += len(output)
        self.latest.append(output)

    def reset(self):
        self.count, self.latest = 0, deque()


class Collection(torchmetrics.MetricCollection):
    def __init__(self):
        alike = torchmetrics.F1Score("binary"), torchmetrics.Recall("binary")  # They share a state.
        super().__init__([*alike, torchmetrics.MeanSquaredError()])

    def compute(self):
        return sum(super().compute().values())


def transformed():
    f1 = torchmetrics.F1Score("binary")
    return torchmetrics.wrappers.LambdaInputTransformer(f1, transform_pred=torch.sigmoid)


def composed():
    return torchmetrics.F1Score("binary") * 1


def with_defaults(num_classes=None, task="binary"):
    return torchmetrics.F1Score(task, num_classes=num_classes)


def stock(name, **options):
    return Component(f"torchmetrics.classification:{name}", options)


def own(name, **options):
    return Component(f"{__file__}:{name}", options)


def value(metric, loss, output, target, folder, **options):
    """Over batches of five, with a save and a restore after the second."""
    objective, comm = (
        Objective(Component(loss), {"m": metric}),
        dpar.create_communicator(device="cpu"),
    )
    states = MetricStates(objective.stateful, comm)
    for index, batch in enumerate(zip(output.split(5), target.split(5), strict=True)):
        if index == 2:
            with dpar.Checkpointer(folder / str(id(states)), comm) as checkpointer:
                checkpointer.save(0, metrics=states)
                checkpointer.restore(metrics=(states := MetricStates(objective.stateful, comm)))
        states.update(states.gather([objective(nn.Identity(), batch).outputs]))
    return states.compute(**options)["m"]


@pytest.mark.parametrize(
    ("metric", "loss", "output", "target", "expected"),
    [
        (stock("BinaryAUROC"), "BCEWithLogitsLoss", LOGITS[:, None], LABELS.double(), AUROC),
        (stock("BinaryF1Score"), "cross_entropy", TWO_SCORES, LABELS[:, None], F1),
        (stock("BinaryF1Score"), "cross_entropy", TWO_SCORES, torch.eye(2)[LABELS] * 0.8 + 0.1, F1),
        (own("composed"), "BCEWithLogitsLoss", LOGITS, LABELS, F1),
        (own("with_defaults"), "BCEWithLogitsLoss", LOGITS, LABELS, F1),
        (stock("BinaryF1Score", from_logits=True), "mse", LOGITS, LABELS.double(), F1),
        (stock("BinaryF1Score", from_logits=False), "mse", LOGITS.sigmoid(), LABELS, F1),
        (stock("BinaryF1Score"), "BCELoss", LOGITS.sigmoid(), LABELS, F1),
        (stock("BinaryAUROC"), "mse", LOGITS, LABELS, AUROC),
        (stock("BinaryAUROC"), "mse", (LOGITS - 20).sigmoid().float(), LABELS, AUROC),
        (own("with_defaults", from_logits=True), "mse", LOGITS, LABELS, F1),
        (own("PassesOn", from_logits=True), "mse", LOGITS, LABELS, F1),
        (own("Converts", from_logits=True), "mse", LOGITS, LABELS, F1),
        (own("transformed"), "BCEWithLogitsLoss", LOGITS, LABELS, F1),
        (
            own("Collection"),
            "BCEWithLogitsLoss",
            LOGITS,
            LABELS,
            F1
            + sklearn.recall_score(LABELS, LOGITS > 0)
            + sklearn.mean_squared_error(LABELS, LOGITS),
        ),
        (own("WithoutForward"), "mse", LOGITS, LOGITS, 11),
        (own("Wrapped"), "BCEWithLogitsLoss", LOGITS, LABELS, AUROC),
        (own("WithLists"), "BCEWithLogitsLoss", LOGITS, LABELS, AUROC),
        (
            stock("MulticlassF1Score", num_classes=2),
            "cross_entropy",
            TWO_SCORES,
            LABELS.masked_fill(torch.arange(21) < 3, -100),
            sklearn.f1_score(LABELS[3:], LOGITS[3:] > 0, average="macro"),
        ),
        (
            Component("torchmetrics:R2Score"),
            "mse",
            LOGITS[:, None],
            LOGITS + LABELS,
            sklearn.r2_score(LOGITS + LABELS, LOGITS),
        ),
    ],
)
def test_the_value_is_scikit_learns_across_a_checkpoint(
    metric, loss, output, target, expected, tmp_path
):
    assert value(metric, loss, output, target, tmp_path) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "metric",
    [stock("BinaryConfusionMatrix"), stock("BinaryRecallAtFixedPrecision", min_precision=0.5)],
)
def test_results_that_are_no_number_are_not_averaged(metric, tmp_path):
    with pytest.raises(InputError, match="must return a number"):
        value(metric, "BCEWithLogitsLoss", LOGITS, LABELS, tmp_path)


FUNCTION = "torchmetrics.functional:accuracy"


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (stock("BinaryAccuracy"), "`from_logits: true` or `from_logits: false`"),
        (stock("BinaryAUROC", thresholds=5), "must know whether"),
        (own("composed"), "must know whether"),
        (own("Collection"), "must know whether"),
        (Component(FUNCTION, {"task": "binary"}), "must know whether"),
        (stock("BinaryAccuracy", from_logits=False), "not probabilities"),
        (own("PassesOn"), "not probabilities"),
        (stock("BinaryAccuracy", from_logits="perhaps"), "true or false"),
        (Component("torchmetrics:R2Score", {"from_logits": True}), "only for"),
    ],
)
def test_nothing_is_guessed_of_logits(metric, message, tmp_path):
    with pytest.raises(InputError, match=message):
        value(metric, "mse", LOGITS, LABELS, tmp_path)


def test_a_function_of_torchmetrics_gets_probabilities_too():
    metric = Component(FUNCTION, {"task": "binary", "from_logits": True})
    measured = Objective(Component("mse"), {"m": metric})(nn.Identity(), (LOGITS[20:], LABELS[20:]))
    assert measured["m"] == (1, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["Binary", "Multiclass", "Multilabel"])
def test_a_metric_is_refused_just_if_logits_and_probabilities_give_other_values(task):
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(40, 3, generator=random, dtype=torch.float64)
    labels = (logits + torch.randn(40, 3, generator=random) > 0).long()
    logits, labels, options = {
        "Binary": (logits[:, 0], labels[:, 0], {}),
        "Multiclass": (logits, labels.argmax(1), {"num_classes": 3}),
        "Multilabel": (logits, labels, {"num_labels": 3}),
    }[task]
    scores = logits.softmax(1) if task == "Multiclass" else logits.sigmoid()
    # Between 0 and 1, and in the same order, so torchmetrics takes them as they are.
    squeezed = logits / 40 + 0.75
    compared = 0
    for name in (n for n in dir(torchmetrics.classification) if n.startswith(task)):
        try:
            kind = getattr(torchmetrics.classification, name)
            one, other = (float(kind(**options)(each, labels)) for each in (scores, squeezed))
        except (TypeError, ValueError, RuntimeError):  # It needs more options, or is no number.
            continue
        compared += 1
        try:
            Objective(Component("mse"), {"m": stock(name, **options)})
        except InputError:
            assert one != other, name
        else:
            assert one == pytest.approx(other), name
    assert compared > 12


def test_state_that_a_checkpoint_cannot_hold_gives_no_value(tmp_path):
    with pytest.warns(UserWarning, match="train_m has no value"):
        assert value(own("Latest"), "mse", LOGITS, LOGITS, tmp_path) is None


def test_too_few_training_samples_only_warn(tmp_path):
    arguments = Component("torchmetrics:R2Score"), "mse", LOGITS[:1], LOGITS[:1], tmp_path
    with pytest.warns(UserWarning, match="at least two samples"):
        assert value(*arguments, may_be_too_few=True) is None
    with pytest.raises(InputError, match="at least two samples"):
        value(*arguments)


def test_a_mean_with_a_meter_of_its_own_stays_a_mean():
    measured = Objective(Component("mse"), {"m": own("Meter")})(nn.Identity(), (LOGITS, LOGITS))
    assert measured["m"] == (pytest.approx(LOGITS.sum()), 21)
