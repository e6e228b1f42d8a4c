"""The built-in losses and metrics. Each returns (total, count) without waiting for a GPU."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from dpar import InputError

Sums = tuple[Tensor, Tensor | int]


class CrossEntropy(nn.Module):
    """total / count is torch's mean, for class indices or probabilities. Classes are on dim 1."""

    weight: Tensor | None

    def __init__(
        self,
        *,
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
        ignore_index: int = -100,
        weight: list[NonNegativeFloat] | None = None,
    ) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        tensor = None if weight is None else torch.tensor(weight, dtype=torch.float64)
        self.register_buffer("weight", tensor)

    def forward(self, output: Tensor, target: Tensor) -> Sums:
        output = widen(output)
        if output.dim() < 2 or output.shape[1] < 2:
            raise InputError(
                "cross_entropy needs scores for two or more classes, but the model's output has "
                f"shape {list(output.shape)}. For regression, set `loss: mse`."
            )
        classes = output.shape[1]
        if self.weight is not None and len(self.weight) != classes:
            raise InputError(f"loss.weight has {len(self.weight)} entries for {classes} classes.")
        count: Tensor | int
        if target.is_floating_point() and target.shape == output.shape:
            target, count = target.to(output.dtype), target.numel() // classes
        else:
            target = _labels(output, target, self.ignore_index)
            counted = target != self.ignore_index
            count = (
                counted if self.weight is None else self.weight[target * counted] * counted
            ).sum()
        return self._total(output, target), count

    def _total(self, output: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            output,
            target,
            self.weight,
            ignore_index=-100 if target.is_floating_point() else self.ignore_index,
            reduction="sum",
            label_smoothing=self.label_smoothing,
        )


class NegativeLogLikelihood(CrossEntropy):
    """torch's NLLLoss, with the count that its mean divides by."""

    def __init__(
        self, *, ignore_index: int = -100, weight: list[NonNegativeFloat] | None = None
    ) -> None:
        super().__init__(ignore_index=ignore_index, weight=weight)

    def _total(self, output: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss(
            output, target, self.weight, ignore_index=self.ignore_index, reduction="sum"
        )


def accuracy(
    output: Tensor, target: Tensor, *, ignore_index: int = -100, from_logits: bool | None = None
) -> Sums:
    """The share of labels with the highest score. A single score is that of class 1."""
    if output.dim() == 1 or output.shape[1] == 1:
        if from_logits is None:
            raise InputError(
                "accuracy must know whether the model's single output is a logit or a probability, "
                "and the loss does not tell. Give the metric the option `from_logits: true` or "
                "`from_logits: false`."
            )
        score, target = aligned(output, target)
        predicted = (score > (0 if from_logits else 0.5)).long()
    elif target.is_floating_point() and target.shape == output.shape:
        predicted, target = output.argmax(1), target.argmax(1)
    else:
        predicted, target = output.argmax(1), _labels(output, target, ignore_index)
    counted = target != ignore_index
    return ((predicted == target) & counted).sum(dtype=torch.float32), counted.sum()


def mse(output: Tensor, target: Tensor) -> Sums:
    """The sum of the squared errors, and their number."""
    output, target = aligned(output, target)
    return (output - target).square().sum(), target.numel()


def mae(output: Tensor, target: Tensor) -> Sums:
    """The sum of the absolute errors, and their number."""
    output, target = aligned(output, target)
    return (output - target).abs().sum(), target.numel()


def logits_if_any(output: Any) -> Any:
    """The `logits` of a model's output, or else the output itself."""
    is_dict = isinstance(output, Mapping)
    return output.get("logits", output) if is_dict else getattr(output, "logits", output)


def widen(tensor: Tensor) -> Tensor:
    """At least float32: sums in 16 bits overflow or stop growing."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def aligned(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one shape and dtype. [N, 1] against [N] would otherwise broadcast to [N, N]."""
    if _without_ones(output.shape) != _without_ones(target.shape):
        raise InputError(
            f"the model's output has shape {list(output.shape)} and the target "
            f"{list(target.shape)}, but they are compared value by value. Check model.outputs."
        )
    output = widen(output)
    return output, target.reshape(output.shape).to(output.dtype)


def _without_ones(shape: torch.Size) -> list[int]:
    return [*shape[:1], *(length for length in shape[1:] if length != 1)]


def _labels(output: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """`target` as int64 class indices, in the shape of `output` without its class dimension."""
    shape, classes = output.shape[:1] + output.shape[2:], output.shape[1]
    if target.is_floating_point():
        raise InputError(
            f"class labels must be integers, but the targets are {target.dtype}. Convert them, or "
            "for regression set `loss: mse`."
        )
    if _without_ones(target.shape) != _without_ones(shape):
        raise InputError(
            f"an output of shape {list(output.shape)}, with classes on dimension 1, needs labels "
            f"of shape {list(shape)}, not {list(target.shape)}."
        )
    target = target.reshape(shape).long()
    if target.device.type == "cpu":  # on a GPU this would wait for the device
        wrong = ((target < 0) | (target >= classes)) & (target != ignore_index)
        if wrong.any():
            raise InputError(
                f"the label {int(target[wrong][0])} is out of range: the model has {classes} "
                f"outputs, for labels 0 to {classes - 1}. Fix the label or model.outputs."
            )
    return target


MEASURES: dict[str, Callable[..., Any]] = {
    "cross_entropy": CrossEntropy,
    "mse": mse,
    "mae": mae,
    "accuracy": accuracy,
}
