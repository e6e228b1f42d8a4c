"""The config's sampler or batch sampler, and the built-in one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch.utils.data import DistributedSampler, Sampler, WeightedRandomSampler

from dpar import InputError
from dpar.train.config import Component
from dpar.train.config.arguments import call
from dpar.train.config.lookup import classes_in, comes_from, find
from dpar.train.config.signatures import parameters_of
from dpar.train.labels import read_labels
from dpar.util.batches import is_map_style

_MOST_WEIGHTS = 2**24  # torch.multinomial takes no more.


def balanced(*, labels: Any, num_samples: PositiveInt | None = None) -> Sampler[int]:
    """Draws each class equally often, with replacement. An epoch has `num_samples`."""
    if len(labels) > _MOST_WEIGHTS:
        raise InputError(f"balanced takes at most {_MOST_WEIGHTS:,} samples. Write your own.")
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights: Any = torch.from_numpy(1 / counts[classes])
    return WeightedRandomSampler(weights, num_samples or len(labels))


SAMPLERS: dict[str, Callable[..., Any]] = {"balanced": balanced}


def build_sampler(component: Component, data: Any, batch_size: int) -> Iterable[Any]:
    """A sampler of one process, over the training set `data`."""
    if not is_map_style(data):
        raise component.error("a stream has no indices to sample. Mix it inside the stream.")
    factory = find(component, SAMPLERS | classes_in(torch.utils.data, Sampler))
    parameters = parameters_of(factory)
    offered = {"dataset": data, "data_source": data, "batch_size": batch_size}
    if "labels" in parameters and "labels" not in component.options:
        offered["labels"] = read_labels(data)
        if offered["labels"] is None:
            raise component.error(
                f"{component.name} needs a class for each sample, but the targets are not integers "
                "or names. Give the data set a `targets` attribute that lists the classes."
            )
    first = next(iter(parameters.values()), None)
    wants_data = (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        and first.default is first.empty
        and first.name not in offered | component.options
        and not comes_from(factory, "torch")
    )
    sampler = call(component, factory, *[data] * wants_data, offered=offered)
    if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
        raise component.error(
            f"{component.name} returned {type(sampler).__name__}, but every epoch must iterate "
            "over it anew. Return a list, or an object with __iter__."
        )
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise component.error("dpar shares each batch among the ranks. Give one process's sampler.")
    return sampler
