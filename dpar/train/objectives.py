"""Running the model on a batch, and summing the loss and the metrics over it."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dpar import InputError
from dpar.train import measures
from dpar.train.config import Component
from dpar.train.config.arguments import call, checked_options
from dpar.train.config.lookup import classes_in, comes_from, find
from dpar.train.config.signatures import parameters_of
from dpar.train.measures import Sums

TARGET_KEYS = ("labels", "label", "target", "y")

# torch's losses go by their names in lower case, without underscores or a final "loss".
_REGRESSION = {"mse", "mae", "l1", "smoothl1", "huber"}
_ELEMENTWISE = _REGRESSION | {
    *("bce", "bcewithlogits", "binarycrossentropy", "binarycrossentropywithlogits"),
    *("poissonnll", "softmargin"),
}
# Their mean divides by the weight of the labels not ignored, which torch does not return.
_CLASSIFICATION = {"crossentropy": measures.CrossEntropy, "nll": measures.NegativeLogLikelihood}


class Objective:
    """A loss and metrics. `metrics=None` takes the usual metric of the loss."""

    def __init__(self, loss: Component, metrics: Mapping[str, Component] | None = None) -> None:
        self._loss = _Measure(loss)
        if self._loss.kind == "accuracy":
            raise loss.error("accuracy has no gradient. List it under `metrics`.")
        if metrics is None:
            metrics = {}
            if self._loss.kind in _CLASSIFICATION:
                metrics = {"accuracy": Component("accuracy")}
            elif self._loss.kind in _REGRESSION:
                metrics = {"mae": Component("mae")}
        self._metrics = {name: _Measure(_inherit(item, loss)) for name, item in metrics.items()}
        self.metric_names: list[str] = list(metrics)
        self._needs_target = not all(m.takes_batch for m in (self._loss, *self._metrics.values()))

    def __call__(self, model: nn.Module, batch: Any) -> dict[str, Sums]:
        """(total, count) over this rank's batch, for "loss" and for every metric."""
        inputs, target = inputs_and_target(batch)
        if target is None and self._needs_target:
            found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else "has one part"
            raise InputError(
                f"the batch {found}, and so no target. Give samples as (input, target), or as a "
                f"dict with one of the keys {', '.join(TARGET_KEYS)}."
            )
        if isinstance(inputs, dict) and "labels" in batch and _builds_decoder_inputs(model):
            inputs["labels"] = target
        output = _run(model, inputs)
        sums = {"loss": self._loss(output, target, batch)}
        with torch.no_grad():
            for name, metric in self._metrics.items():
                total, count = metric(output, target, batch)
                sums[name] = total.detach(), count
        return sums

    def predict(self, model: nn.Module, inputs: Any) -> Tensor:
        return predict(model, inputs)


def predict(model: nn.Module, inputs: Any) -> Tensor:
    """The model's output for a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        inputs, _ = inputs_and_target(inputs)
    with torch.no_grad():
        return _logits(_run(model, inputs))


def _inherit(metric: Component, loss: Component) -> Component:
    """Accuracy skips the labels that the loss skips, unless it is told otherwise."""
    if metric.name.lower() != "accuracy" or "ignore_index" not in loss.options:
        return metric
    return replace(metric, options={"ignore_index": loss.options["ignore_index"]} | metric.options)


def inputs_and_target(batch: Any) -> tuple[Any, Any]:
    """The target is None if the batch shows none."""
    if isinstance(batch, Mapping):
        inputs = dict(batch)
        key = next((key for key in TARGET_KEYS if key in inputs), None)
        return inputs, inputs.pop(key, None)
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[:-1], batch[-1]
    return batch, None


@cache
def _forward_names(kind: Any) -> frozenset[str] | None:
    """The keywords that a model takes, or None if it may take any."""
    if not issubclass(kind, nn.Module) or issubclass(kind, torch.jit.ScriptModule):
        return None
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters)


def _builds_decoder_inputs(model: nn.Module) -> bool:
    """Encoder-decoder models of transformers shift the labels to feed their decoder."""
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _run(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        kind: Any = type(model)
        names = _forward_names(kind)
        if names is None or names.issuperset(inputs):
            return model(**inputs)
        if len(inputs) == 1:
            return model(*inputs.values())
        raise InputError(
            f"the batch has the keys {sorted(inputs)}, but the model takes {sorted(names)}. "
            "Drop or rename the others in the data set."
        )
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def _logits(output: Any) -> Tensor:
    is_dict = isinstance(output, Mapping)
    logits = output.get("logits") if is_dict else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"the model returned {type(output).__name__}. Predictions and the built-in losses and "
            "metrics need a tensor, or an object with `logits`."
        )
    return logits


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif hasattr(value, "logits"):
        yield from _tensors(value.logits)


def _is_scalar(value: Any) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, Real)


class _Measure:
    """One loss or metric, in any of the forms that a config can name."""

    def __init__(self, component: Component) -> None:
        torch_losses = {k: v for k, v in classes_in(nn, nn.Module).items() if k.endswith("Loss")}
        factory = find(component, measures.MEASURES | torch_losses)
        self._component = component
        self.kind = None  # stays None for a user's own
        if hasattr(factory, "__name__") and any(comes_from(factory, p) for p in ("torch", "dpar")):
            self.kind = factory.__name__.lower().replace("_", "").removesuffix("loss")
        if self.kind and comes_from(factory, "torch"):
            options = dict(component.options)
            if options.get("reduction") == "mean":
                del options["reduction"]
            if options.get("reduction", "batchmean") != "batchmean":
                raise component.error("dpar takes the mean over all ranks. Remove it.", "reduction")
            component = replace(component, options=options)
            factory = _CLASSIFICATION.get(self.kind, factory)

        is_class = isinstance(factory, type)
        function = call(component, factory) if is_class else factory
        self._module = function if isinstance(function, nn.Module) else None
        self._placement: tuple[torch.device, torch.dtype] | None = None
        if not callable(function):
            raise component.error(f"instances of {component.name} cannot be called.")
        signature = function if self._module is None else self._module.forward
        self._options = checked_options(
            replace(component, options={}) if is_class else component, signature, 2
        )
        self._function = function
        self.takes_batch = list(parameters_of(signature))[1:2] == ["batch"]

    def __call__(self, output: Any, target: Any, batch: Any) -> Sums:
        if self.kind is not None:
            output = measures.widen(_logits(output))
            if not isinstance(target, Tensor):
                raise self._component.error(
                    f"needs tensors as targets, not {type(target).__name__}."
                )
            if self.kind in _ELEMENTWISE:
                output, target = measures.aligned(output, target)
        self._follow(output)
        result = self._function(output, batch if self.takes_batch else target, **self._options)

        if isinstance(result, tuple | list) and len(result) == 2:
            total, count = result
            if _is_scalar(total) and _is_scalar(count):
                return self._tensor(total), count.detach() if isinstance(count, Tensor) else count
        elif isinstance(result, Tensor) and result.dim() == 1:
            return measures.widen(result).sum(), len(result)
        elif _is_scalar(result):
            return self._sums_of_mean(self._tensor(result), output, target, batch)
        shapes = [list(tensor.shape) for tensor in _tensors(result)]
        raise self._component.error(
            f"{self._component.name} must return (total, count), a scalar mean or one value for "
            f"each sample, not {type(result).__name__}{f' of shape {shapes}' if shapes else ''}."
        )

    def _follow(self, output: Any) -> None:
        """Keep the measure's own tensors, such as class weights, on the output's device."""
        like = next((tensor for tensor in _tensors(output) if tensor.is_floating_point()), None)
        if like is None:
            return
        placement = like.device, torch.promote_types(like.dtype, torch.float32)
        if placement == self._placement:
            return
        self._placement = placement
        if self._module is not None:
            self._module.to(*placement)
        for name, option in self._options.items():
            if isinstance(option, Tensor) and option.is_floating_point():
                self._options[name] = option.to(*placement)

    def _tensor(self, scalar: Any) -> Tensor:
        if isinstance(scalar, Tensor):
            return measures.widen(scalar)
        device = self._placement[0] if self._placement else None
        return torch.full((), float(scalar), dtype=torch.float64, device=device)

    def _sums_of_mean(self, mean: Tensor, output: Any, target: Any, batch: Any) -> Sums:
        samples = next((len(t) for t in _tensors([target, batch, output]) if t.dim() > 0), None)
        if samples is None:
            raise self._component.error("cannot count this batch's samples. Return (total, count).")
        if samples > 0:
            return mean * samples, samples
        # The mean of nothing is NaN. Backward must still pass through the model, because the
        # other ranks wait for this one in batch norm.
        empty = [t.sum() for t in _tensors(output) if t.numel() == 0 and t.requires_grad]
        if empty:
            return torch.stack([total.to(mean.dtype) for total in empty]).sum(), 0
        return torch.where(torch.zeros_like(mean, dtype=torch.bool), mean, 0), 0
