"""Building the parts of a run from its config."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import Dataset, Subset, TensorDataset

from dpar.train.config import Config
from dpar.train.config.arguments import call
from dpar.train.config.lookup import classes_in, find
from dpar.train.config.signatures import parameters_of
from dpar.train.models import MODELS
from dpar.train.schedules import SCHEDULES
from dpar.util.batches import is_map_style


def build_data(config: Config, *, rank: int = 0, size: int = 1) -> tuple[Any, Any | None]:
    """(train, validation or None): map-style data sets, or streams of samples or batches."""
    from dpar.readers import READERS

    component = config.data
    offered = {"rank": rank, "size": size, "batch_size": config.batch_size}
    # A reader's `size` would be an option of its own.
    is_reader = ":" not in component.name
    result = call(component, find(component, READERS), offered={} if is_reader else offered)

    # A list is itself a data set, unless it holds data sets, as random_split's does.
    is_pair = isinstance(result, tuple) or (
        isinstance(result, list) and bool(result) and isinstance(result[0], Dataset)
    )
    parts: list[Any] = list(result) if is_pair else [result, None]
    expected = f"{component.name} must return (train, validation) or train alone"
    if len(parts) != 2:
        raise component.error(f"{expected}, not {len(parts)} values.")
    train, validation = parts
    for part in [train] if validation is None else parts:
        usable = is_map_style(part) or isinstance(part, Iterable)
        if not usable or isinstance(part, str | Mapping | torch.Tensor | np.ndarray):
            raise component.error(
                f"{expected}, each a data set or an iterable, not {type(part).__name__}."
                " Wrap tensors in torch.utils.data.TensorDataset."
            )
    if is_map_style(train) and len(train) == 0:
        raise component.error("the training set has no samples.")
    return train, validation


def data_takes(config: Config, name: str) -> bool:
    """Whether the user's data callable has this parameter. With `rank`, it splits the data."""
    return name in parameters_of(find(config.data, {}))


def attribute_of(data: Any, name: str) -> Any:
    """A data set's attribute or None, seen through random_split's subsets."""
    while isinstance(data, Subset) and not hasattr(data, name):
        data = data.dataset
    return getattr(data, name, None)


def sizes_for_model(config: Config, train: Any) -> dict[str, Any]:
    """The data's `input_shape` and `outputs`, if the model wants them and the config is silent."""
    component = config.model
    parameters = parameters_of(find(component, MODELS))
    offered: dict[str, Any] = {}
    for name, infer in (("input_shape", _input_shape), ("outputs", _outputs)):
        if name in parameters and name not in component.options:
            if (value := _described(train, name) or infer(train)) is not None:
                offered[name] = tuple(value) if isinstance(value, list) else value
            elif parameters[name].default is inspect.Parameter.empty:
                raise component.error(f"the data does not show `{name}`. Set model.{name}.")
    return offered


def build_model(config: Config, train: Any) -> nn.Module:
    """The config's model. Sizes that the config does not give come from `train`, the data set."""
    component = config.model
    model = call(component, find(component, MODELS), offered=sizes_for_model(config, train))
    if not isinstance(model, nn.Module):
        raise component.error(
            f"{component.name} returned {type(model).__name__}, not an nn.Module."
        )
    return model


def _described(data: Any, name: str) -> Any:
    description = getattr(data, "description", None)
    return description.get(name) if isinstance(description, Mapping) else None


def _first_sample(data: Any) -> tuple[Any, Any]:
    """(input, target), or Nones if `data` does not show them."""
    if not is_map_style(data) or attribute_of(data, "collate_fn"):
        return None, None
    with torch.random.fork_rng(devices=[]):  # augmentation must not change the initial weights
        sample = data[0]
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return sample[0], sample[1]
    return None, None


def _input_shape(data: Any) -> tuple[int, ...] | None:
    inputs, _ = _first_sample(data)
    return tuple(inputs.shape) if hasattr(inputs, "shape") else None


def _outputs(data: Any) -> int | None:
    _, target = _first_sample(data)
    if isinstance(target, float | np.floating | np.ndarray | torch.Tensor):
        target = torch.as_tensor(target)
        if target.is_floating_point():
            return target.numel()
    # One label does not tell how many classes there are.
    while isinstance(data, Subset):
        data = data.dataset
    if (classes := getattr(data, "classes", None)) is not None:
        return len(classes)
    if isinstance(data, TensorDataset) and target is not None:
        return int(data.tensors[-1].max()) + 1
    return None


def build_optimizer(config: Config, model: nn.Module, loss: nn.Module | None = None) -> Optimizer:
    """The plain optimizer, over the model's and the loss's parameters that require a gradient."""
    component = config.optimizer
    factory = find(component, classes_in(torch.optim, Optimizer))
    of_loss = {} if loss is None else dict(loss.named_parameters("loss"))
    trainable = [
        p for p in dict.fromkeys([*model.parameters(), *of_loss.values()]) if p.requires_grad
    ]
    if not trainable:
        raise config.model.error("the model has no parameters to train.")
    if next(iter(parameters_of(factory)), None) == "model":
        optimizer = call(component, factory, model, offered={} if loss is None else {"loss": loss})
    else:
        optimizer = call(component, factory, trainable)
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise component.error(f"{component.name} returned {kind}, not a torch.optim.Optimizer.")
    if needed := _required_arguments(type(optimizer).step):
        raise component.error(f"{component.name} needs a {needed[0]} to step. Choose another.")
    # Not in a group of their own: that would miss the settings and the schedule given by group.
    members = {each for group in optimizer.param_groups for each in group["params"]}
    for name, parameter in of_loss.items():
        if parameter.requires_grad and parameter not in members:
            optimizer.param_groups[-1]["params"].append(parameter)
            optimizer.param_groups[-1].get("param_names", []).append(name)
    return optimizer


def rate_of(group: Mapping[str, Any]) -> Any:
    """A parameter group's learning rate as it is now. Some optimizers have none."""
    rate = group.get("lr")
    return rate.item() if isinstance(rate, torch.Tensor) else rate


def build_schedule(
    config: Config, optimizer: Optimizer, total_steps: int | None
) -> lr_scheduler.LRScheduler | None:
    """The schedule, to be stepped after each optimizer step. `total_steps` is None if unknown."""
    if (component := config.schedule) is None:
        return None
    factory = find(component, SCHEDULES | classes_in(lr_scheduler, lr_scheduler.LRScheduler))
    offered = {} if total_steps is None else {"total_steps": total_steps}
    schedule = call(component, factory, optimizer, offered=offered)
    if not isinstance(schedule, lr_scheduler.LRScheduler):
        kind = type(schedule).__name__
        raise component.error(f"{component.name} returned {kind}, not an LRScheduler.")
    if _required_arguments(type(schedule).step):
        raise component.error(f"{component.name} needs a metric to step. Choose another.")
    return schedule


def _required_arguments(method: Any) -> list[str]:
    return [
        parameter.name
        for parameter in list(inspect.signature(method).parameters.values())[1:]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
    ]
