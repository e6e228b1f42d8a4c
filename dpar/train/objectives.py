"""Running the model on a batch, and summing the loss and the metrics over it."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dpar import Communicator, InputError
from dpar.train import measures, probabilities
from dpar.train.config import Component
from dpar.train.config.arguments import call, checked_options
from dpar.train.config.lookup import classes_in, comes_from, find
from dpar.train.config.signatures import parameters_of
from dpar.train.measures import Sums
from dpar.train.stateful_metrics import Outputs, StatefulMetric, has_state, outputs_for
from dpar.util.batches import map_batch, map_output, tensors_in
from dpar.util.torch_private import buffer_slots

TARGET_KEYS = ("labels", "label", "target", "y")

# torch's losses go by their names in lower case, without underscores or a final "loss".
_REGRESSION = {"mse", "mae", "l1", "smoothl1", "huber"}
_ELEMENTWISE = _REGRESSION | {
    *("bce", "bcewithlogits", "binarycrossentropy", "binarycrossentropywithlogits"),
    *("poissonnll", "softmargin"),
}
# Their mean divides by the weight of the labels not ignored, which torch does not return.
_CLASSIFICATION = {"crossentropy": measures.CrossEntropy, "nll": measures.NegativeLogLikelihood}


class Measured(dict[str, Sums]):
    """(total, count) over a rank's batch, for "loss" and for every metric.

    A metric with state has zeros here, and is computed from `outputs`.
    """

    outputs: Outputs | None = None


class Objective:
    """A loss and metrics. `metrics=None` takes the usual metric of the loss.

    Attributes:
        loss_module: Holds the loss's parameters and buffers, if it has any that may change.
    """

    def __init__(
        self,
        loss: Component,
        metrics: Mapping[str, Component] | None = None,
        comm: Communicator | None = None,
        *,
        copies_loss: bool = False,
        model: nn.Module | None = None,
    ) -> None:
        self._loss = _Measure(loss, comm, copies=copies_loss)
        module = nn.Module() if self._loss.module is None else self._loss.module
        buffers = buffer_slots(module) if self._loss.kind is None else []  # torch's are constant.
        self.loss_module = module if [*module.parameters(), *buffers] else None
        of_model = set() if model is None else set(model.modules())
        self._is_training = True
        self._always_in_eval = [m for m in module.modules() if not m.training and m not in of_model]
        for layer in self._always_in_eval:  # Or a perceptual network would learn to return zeros.
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        if self._loss.kind == "accuracy":
            raise loss.error("accuracy has no gradient. List it under `metrics`.")
        if metrics is None:
            metrics = {}
            if self._loss.kind in _CLASSIFICATION:
                metrics = {"accuracy": Component("accuracy")}
            elif self._loss.kind in _REGRESSION:
                metrics = {"mae": Component("mae")}
        self.metric_names: list[str] = list(metrics)
        self._means: dict[str, _Measure] = {}
        self.stateful: dict[str, StatefulMetric] = {}
        for name, item in metrics.items():
            if (metric := _metric_with_state(item, self._loss.ignore_index)) is not None:
                self.stateful[name] = StatefulMetric(item, metric, self._loss.kind)
            else:
                self._means[name] = _Measure(
                    _inherit(item, loss, self._loss.kind), comm, self._loss.kind
                )
        means = [self._loss, *self._means.values()]
        self.loss_communicates = self._loss.takes_comm
        self.communicates = any(each.takes_comm for each in means)
        every: list[_Measure | StatefulMetric] = [*means, *self.stateful.values()]
        self._needs_target = not all(each.takes_batch for each in every)

    def __call__(
        self,
        model: nn.Module,
        batch: Any,
        *,
        is_borrowed: bool = False,
        forward: Callable[..., Any] | None = None,
    ) -> Measured:
        """Run `model`, or `forward` in its place. Collective, if it `communicates`."""
        inputs, target = inputs_and_target(batch)
        if target is None and self._needs_target:
            found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else "has one part"
            raise InputError(
                f"the batch {found}, and so no target. Give samples as (input, target), or as a "
                f"dict with one of the keys {', '.join(TARGET_KEYS)}."
            )
        if isinstance(inputs, dict) and "labels" in batch and _builds_decoder_inputs(model):
            inputs["labels"] = target
        output = _run(model, inputs, forward)
        self.set_loss_mode(training=getattr(model, "training", True))
        measured = Measured(loss=self._loss(output, target, batch, is_borrowed))
        with torch.no_grad():
            for name in self.metric_names:
                if name in self.stateful:
                    measured[name] = torch.zeros(()), 0
                else:
                    total, count = self._means[name](output, target, batch, is_borrowed)
                    measured[name] = total.detach(), count
        if self.stateful and not is_borrowed:
            measured.outputs = outputs_for(self.stateful.values(), output, target, batch)
        return measured

    def place_loss(self, device: str, dtype: torch.dtype) -> None:
        """Move `loss_module` to the model's device and dtype, but to float32 at least."""
        if self.loss_module is not None:
            self.loss_module.to(device, torch.promote_types(dtype, torch.float32))
            self._loss.is_placed = True

    def set_loss_mode(self, *, training: bool) -> None:
        """What the loss has built in eval mode, such as a teacher, stays so."""
        if self._loss.module is not None and training != self._is_training:
            self._is_training = training
            self._loss.module.train(training)
            for each in self._always_in_eval:
                each.training = False

    def predict(self, model: nn.Module, inputs: Any) -> Tensor:
        return predict(model, inputs)


def predict(model: nn.Module, inputs: Any) -> Tensor:
    """The model's output for a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(inputs, Mapping):
        inputs, _ = inputs_and_target(inputs)
    with torch.no_grad():
        return _logits(_run(model, inputs))


def _inherit(metric: Component, loss: Component, kind: str | None) -> Component:
    """Accuracy reads the output and skips labels as the loss does, unless it is told otherwise."""
    if metric.name.lower() != "accuracy":
        return metric
    options = {key: each for key, each in loss.options.items() if key == "ignore_index"}
    options[probabilities.OPTION] = probabilities.TAKES_LOGITS.get(kind or "")
    return replace(metric, options=options | metric.options)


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


def _run(model: nn.Module, inputs: Any, forward: Callable[..., Any] | None = None) -> Any:
    forward = model if forward is None else forward
    if isinstance(inputs, Mapping):
        kind: Any = type(model)
        names = _forward_names(kind)
        if names is None or names.issuperset(inputs):
            return forward(**inputs)
        if len(inputs) == 1:
            return forward(*inputs.values())
        raise InputError(
            f"the batch has the keys {sorted(inputs)}, but the model takes {sorted(names)}. "
            "Drop or rename the others in the data set."
        )
    return forward(*inputs) if isinstance(inputs, tuple | list) else forward(inputs)


def _logits(output: Any) -> Tensor:
    logits = measures.logits_if_any(output)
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
    else:
        yield from tensors_in(getattr(value, "logits", value))


def _samples_in(*values: Any) -> int | None:
    return next((len(each) for each in _tensors(values) if each.dim() > 0), None)


def _is_scalar(value: Any) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, Real)


def _metric_with_state(component: Component, ignore_index: int | None) -> Any:
    """The metric, if the config names such a class, an instance, or a function that makes one."""
    if ":" not in component.name:
        return None
    found = find(component, {})
    component = probabilities.without_option(component)
    if has_state(found) and not isinstance(found, type):
        if component.options:
            raise component.error(f"{component.name} is already built, so it takes no options.")
        return found
    if isinstance(found, type):
        skips_too = ignore_index is not None and comes_from(found, "torchmetrics")
        offered = {"ignore_index": ignore_index} if skips_too else {}
        return call(component, found, offered=offered) if has_state(found) else None
    if not _makes_a_metric(found, component.options):
        return None
    if not has_state(metric := call(component, found)):
        raise component.error(
            f"{component.name} must take (output, target), or return an object with update, "
            "compute and reset."
        )
    return metric


def _makes_a_metric(function: Any, options: Mapping[str, Any]) -> bool:
    """Whether it runs on its options alone, and has no room for an output and a target."""
    if not inspect.isfunction(function):
        return False
    parameters = [p for p in parameters_of(function).values() if p.kind is not p.VAR_KEYWORD]
    positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    has_room = len(positional) >= 2 and positional[0].name not in options
    has_room = has_room and all(p.default is None for p in positional[:2])  # f(output=None, ...)
    return not has_room and all(p.name in options or p.default is not p.empty for p in parameters)


def _module_of(function: Any) -> nn.Module | None:
    """The callable or a new module, with all that is trainable in the callable's attributes."""
    module = function if isinstance(function, nn.Module) else nn.Module()
    known = set(module.parameters())
    for name, value in list(_holders_of_weights(getattr(function, "__dict__", {}))):
        weights = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(each.requires_grad and each not in known for each in weights):
            setattr(module, name.replace(".", "_"), value)
    return module if module is function or [*module.parameters()] else None


def _holders_of_weights(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module | nn.Parameter):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _holders_of_weights(each, f"{name}_{key}" if name else str(key))


def _no_rows(tensor: Tensor) -> Tensor:
    return tensor[:0] if tensor.ndim else tensor


class _Measure:
    """One loss or metric that is a mean, in any of the forms that a config can name."""

    def __init__(
        self,
        component: Component,
        comm: Communicator | None,
        loss: str | None = None,
        *,
        copies: bool = False,
    ) -> None:
        torch_losses = {k: v for k, v in classes_in(nn, nn.Module).items() if k.endswith("Loss")}
        factory = find(component, measures.MEASURES | torch_losses)
        self._component = component
        self.kind = None  # stays None for a user's own
        if hasattr(factory, "__name__") and any(comes_from(factory, p) for p in ("torch", "dpar")):
            self.kind = probabilities.kind_of_loss(factory.__name__)
        if self.kind and comes_from(factory, "torch"):
            options = dict(component.options)
            if options.get("reduction") == "mean":
                del options["reduction"]
            if options.get("reduction", "batchmean") != "batchmean":
                raise component.error("dpar takes the mean over all ranks. Remove it.", "reduction")
            component = replace(component, options=options)
            factory = _CLASSIFICATION.get(self.kind, factory)

        self._prepare = None
        if inspect.isfunction(factory) and probabilities.is_classifier(factory):
            name = f"{component.options.get('task', '')} {factory.__name__}".strip()
            thresholds = component.options.get("thresholds")
            self._prepare = probabilities.Probabilities(component, name, thresholds, loss)
            component = probabilities.without_option(component)

        is_class = isinstance(factory, type)
        offered = {} if comm is None else {"comm": comm}
        function = call(component, factory, offered=offered) if is_class else factory
        function = copy.deepcopy(function) if copies and not is_class else function
        self.module = _module_of(function)
        self.ignore_index: int | None = None
        if isinstance(function, measures.CrossEntropy):
            self.ignore_index = function.ignore_index
        self.is_placed = False
        self._placement: tuple[torch.device, torch.dtype] | None = None
        if not callable(function):
            raise component.error(f"instances of {component.name} cannot be called.")
        signature = function.forward if isinstance(function, nn.Module) else function
        self._options = checked_options(
            replace(component, options={}) if is_class else component, signature, 2, offered
        )
        self.takes_comm = comm is not None and "comm" not in component.options
        self.takes_comm &= "comm" in self._options or (
            is_class and "comm" in parameters_of(factory)
        )
        self._function = function
        self.takes_batch = list(parameters_of(signature))[1:2] == ["batch"]

    def __call__(self, output: Any, target: Any, batch: Any, is_borrowed: bool) -> Sums:
        if self.takes_comm and is_borrowed:  # Or it would pass the sample on to the other ranks.
            output = map_output(_no_rows, output)
            target, batch = map_batch(_no_rows, (target, batch))
        elif self.takes_comm:
            self._require_rows(output, _samples_in(target, batch))
        if self.kind is not None:
            output = measures.widen(_logits(output))
            if not isinstance(target, Tensor):
                raise self._component.error(
                    f"needs tensors as targets, not {type(target).__name__}."
                )
            if self.kind in _ELEMENTWISE:
                output, target = measures.aligned(output, target)
        if self._prepare is not None:
            output, target = self._prepare(output, target)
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

    def _require_rows(self, output: Any, samples: int | None) -> None:
        """Refuses at the first step what would fail at the first batch that leaves a rank empty."""
        if samples and any(each.ndim and len(each) % samples for each in _tensors(output)):
            raise self._component.error(
                "takes `comm`, so each tensor of the model's output needs rows for each sample, or "
                "no dimensions. Return a shared number, such as a temperature, with .squeeze(), "
                "and use a shared matrix inside the model."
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
        # An optimizer may hold its parameters, and then the job has placed it for good.
        if self.module is not None and not (self.is_placed and [*self.module.parameters()]):
            self.module.to(*placement)
        for name, option in self._options.items():
            if isinstance(option, Tensor) and option.is_floating_point():
                self._options[name] = option.to(*placement)

    def _tensor(self, scalar: Any) -> Tensor:
        if isinstance(scalar, Tensor):
            return measures.widen(scalar)
        device = self._placement[0] if self._placement else None
        return torch.full((), float(scalar), dtype=torch.float64, device=device)

    def _sums_of_mean(self, mean: Tensor, output: Any, target: Any, batch: Any) -> Sums:
        samples = _samples_in(target, batch, output)
        if samples is None:
            raise self._component.error("cannot count this batch's samples. Return (total, count).")
        if samples > 0:
            return mean * samples, samples
        # The mean of nothing is NaN. Backward must still pass through the model, because the
        # other ranks wait for this one in batch norm.
        empty = [t.sum() for t in _tensors(output) if t.numel() == 0 and t.requires_grad]
        if empty and not self.takes_comm:  # With `comm`, they wait for it in the loss too.
            return torch.stack([total.to(mean.dtype) for total in empty]).sum(), 0
        return torch.where(torch.zeros_like(mean, dtype=torch.bool), mean, 0), 0
