"""The samples that dpar.predict runs a model on: each kind has `names` and `batch(indices)`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from dpar import InputError
from dpar.readers import read_inputs
from dpar.readers.npy import map_npy
from dpar.readers.source import require_finite
from dpar.train.components import attribute_of
from dpar.train.config import Component
from dpar.train.config.arguments import call
from dpar.train.config.lookup import find
from dpar.train.objectives import inputs_and_target
from dpar.util.batches import is_map_style
from dpar.util.seeding import DataSeeder, seed_all


class ReaderInputs:
    """Files that are preprocessed as the run's built-in reader did."""

    def __init__(self, path: Path, description: dict[str, Any]) -> None:
        self._samples = read_inputs(path, description)
        self.names: Sequence[Any] = self._samples.names

    def batch(self, indices: range) -> Tensor:
        return torch.stack([self._samples[index] for index in indices])


class ReadyInputs:
    """A .npy file of samples as a user's own data set gives them to the model."""

    def __init__(self, path: Path, shape: list[int] | None) -> None:
        if path.suffix.lower() != ".npy":
            raise InputError(
                f"{path} cannot be preprocessed, because the run's data came from your own code. "
                "Pass --inputs file.py:callable, a function that takes this path and returns a "
                "data set like your validation set. Or give a .npy file of samples as the model "
                "takes them."
            )
        self._path, self._array = path, map_npy(path)
        self.shape, self.names = list(self._array.shape[1:]), range(len(self._array))
        if self._array.dtype.kind not in "biuf":
            raise InputError(f"{path} holds {self._array.dtype} values. Save them as real numbers.")
        if shape is not None and self.shape != shape:
            raise InputError(
                f"{path} has samples of shape {self.shape}, but the model was trained on {shape}. "
                "Save them in that shape, along the first axis."
            )

    def batch(self, indices: range) -> Tensor:
        samples = self._array[indices.start : indices.stop]
        if samples.dtype.kind == "f":
            require_finite(samples, lambda index: f"{self._path}, sample {indices[index]}")
        wide = {"f": np.float64, "b": np.bool_}.get(samples.dtype.kind, np.int64)
        return torch.from_numpy(samples.astype(wide, order="C"))


class OwnInputs:
    """The data set that the user's `inputs` callable makes of `path`. Its targets are ignored."""

    def __init__(self, component: Component, path: Path, seed: int) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the path of the inputs.")
        self._component, self._seeder = component, DataSeeder(seed)
        seed_all("cpu", seed)
        data = call(self._component, find(self._component, {}), path)
        if isinstance(data, DataLoader):
            raise self._component.error("dpar makes the batches. Return the DataLoader's data set.")
        is_usable = is_map_style(data) or isinstance(data, Iterable)
        if not is_usable or isinstance(data, str | Mapping | tuple):
            raise self._component.error(
                f"{component.name} must return one data set, or a list or other iterable of "
                f"samples, not {type(data).__name__}."
            )
        self._collate = attribute_of(data, "collate_fn") or default_collate
        self._data = data if is_map_style(data) else list(data)
        if not len(self._data):
            raise self._component.error(f"{component.name} found no samples in {path}.")
        self.names = self._names_of(data)

    def batch(self, indices: range) -> Any:
        samples = []
        for index in indices:
            self._seeder.seed(index)  # A transform may be random, and the ranks take turns.
            samples.append(self._data[index])
        batch = self._collate(samples)
        if isinstance(batch, Mapping):  # It loses its target on the way into the model.
            return batch
        is_bare = self._collate is default_collate and not isinstance(samples[0], tuple | list)
        return (batch,) if is_bare else inputs_and_target(batch)[0]

    def _names_of(self, data: Any) -> Sequence[Any]:
        count, names = len(self._data), getattr(data, "names", None)
        if names is None:  # torchvision's ImageFolder lists its files like this.
            files = getattr(data, "imgs", None)
            if isinstance(files, list) and len(files) == count and isinstance(files[0], tuple):
                return [file for file, *_ in files]
            return range(count)
        if len(names := list(names)) != count:
            raise self._component.error(
                f"the data set has {count} samples but {len(names)} `names`. Give one for each."
            )
        return names
