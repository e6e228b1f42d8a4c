"""Gives torchmetrics' classification metrics probabilities, so that they have nothing to guess.

They take a batch of scores for logits only if one of them lies outside [0, 1]. A figure would then
depend on which samples share a batch.
"""

import inspect
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dpar.train.config import Component, Config
from dpar.train.config.lookup import find
from dpar.train.config.signatures import parameters_of

OPTION = "from_logits"

SOFTMAX_LOSSES = ("crossentropy", "nll")
# Whether the model's output is logits, by the kind of torch's loss that takes it.
TAKES_LOGITS = dict.fromkeys(SOFTMAX_LOSSES, True) | {
    **dict.fromkeys(("bcewithlogits", "binarycrossentropywithlogits"), True),
    **dict.fromkeys(("softmargin", "multilabelsoftmargin"), True),
    **dict.fromkeys(("bce", "binarycrossentropy"), False),
}
# Words in the names of the metrics that follow a curve over all thresholds.
_CURVES = ("curve", "roc", "averageprecision", "eer", "logauc", "atfixed", "sensitivity")
# Other multiclass metrics look only at which classes score highest.
_READ_SCORES = (*_CURVES, "calibration", "hinge")
# Without `thresholds`, these depend only on the order of the scores, which a sigmoid keeps.
_READ_ORDER = (*_CURVES, "ranking", "coverage")


def kind_of_loss(name: str) -> str | None:
    """Such as "bce" for BCELoss or torch.nn:BCELoss. None for a name in the user's code."""
    source, _, name = name.rpartition(":")
    is_stock = source.partition(".")[0] in ("", "torch")
    return name.lower().replace("_", "").removesuffix("loss") if is_stock else None


def name_if_classifier(metric: Any) -> str | None:
    """The name, such as "BinaryAUROC", of the torchmetrics class whose `update` this one has."""
    kinds = [each for each in type(metric).__mro__ if is_classifier(each)]
    return kinds[0].__name__ if kinds and is_classifier(type(metric).update) else None


def is_classifier(code: Any) -> bool:
    """Whether torchmetrics defines this class or function, for classification."""
    return bool(re.match(r"torchmetrics(\.functional)?\.classification", code.__module__ or ""))


class Probabilities:
    """Prepares the arguments of the class or function of torchmetrics that is called `name`.

    `loss` is the kind of the run's loss. `is_direct` means that none of the user's code stands
    between the model's output and the metric.
    """

    def __init__(
        self,
        component: Component,
        name: str,
        thresholds: Any,
        loss: str | None,
        *,
        is_direct: bool = True,
    ) -> None:
        self._component, self._name, self._loss = component, name, loss if is_direct else None
        name = name.lower().replace("_", "")
        self._is_binary, self._is_multiclass = "binary" in name, "multiclass" in name
        self._reads_scores = not self._is_multiclass or any(word in name for word in _READ_SCORES)
        self._reads_order = not self._is_multiclass and any(word in name for word in _READ_ORDER)
        self._reads_order &= thresholds is None
        # The user's code acts on the option itself, if it takes it.
        options = component.options if is_direct or not takes_option(component) else {}
        self._from_logits = options.get(OPTION, TAKES_LOGITS.get(self._loss or ""))
        if not isinstance(self._from_logits, bool | None):
            raise self._component.error("should be true or false.", OPTION)
        matters = self._reads_scores and not self._reads_order
        if self._from_logits is None and matters and is_direct:
            raise self._component.error(
                f"{self._name} must know whether the model's output is logits or probabilities, "
                f"and the loss does not tell. Give the metric the option `{OPTION}: true` or "
                f"`{OPTION}: false`."
            )

    def __call__(self, scores: Any, target: Any) -> tuple[Any, Any]:
        if not (isinstance(scores, Tensor) and isinstance(target, Tensor)):
            return scores, target
        has_classes = self._loss in SOFTMAX_LOSSES
        if has_classes:
            if target.is_floating_point():  # Mixed or smoothed.
                target = target.argmax(1)
            target = target.reshape(scores[:, 0].shape)
        elif target.is_floating_point():
            target = target.round().long()
        if self._reads_scores and scores.is_floating_point():
            has_classes |= self._is_multiclass and self._loss not in TAKES_LOGITS
            scores = self._probabilities(scores, has_classes)
        is_pair = self._is_binary and self._loss in SOFTMAX_LOSSES and scores.shape[1] == 2
        return scores[:, 1] if is_pair else scores, target

    def _probabilities(self, scores: Tensor, has_classes: bool) -> Tensor:
        if self._from_logits:
            return scores.softmax(1) if has_classes else scores.sigmoid()
        if self._reads_order:  # In float32, probabilities near 0 would all become one half.
            return scores.to(torch.float64).sigmoid()
        if ((scores < 0) | (scores > 1)).any():
            raise self._component.error(
                f"{self._name} got scores outside [0, 1], which are not probabilities. If they are "
                f"logits, give the metric the option `{OPTION}: true`."
            )
        return scores


def takes_option(component: Component) -> bool:
    """Whether the user's class or function has a parameter of that name."""
    code = find(component, {}) if ":" in component.name else None
    return (isinstance(code, type) or inspect.isfunction(code)) and OPTION in parameters_of(code)


def without_option(component: Component) -> Component:
    """The component as its class or function takes it."""
    options = {key: each for key, each in component.options.items() if key != OPTION}
    return component if takes_option(component) else replace(component, options=options)


def add_options(saved: dict[str, Any], config: Config) -> None:
    """Let a stored run resume with the option, which its `saved` config did not have to give."""
    stored = {"loss": saved.get("loss"), **(saved.get("metrics") or {})}
    for name, component in {"loss": config.loss, **(config.metrics or {})}.items():
        if OPTION in component.options and stored.get(name) and not takes_option(component):
            stored[name].setdefault(OPTION, component.options[OPTION])
