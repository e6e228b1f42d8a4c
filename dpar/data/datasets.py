"""What the loader can tell about a data set, and so which work it can skip."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

_CONTAINERS = (list, tuple, range, np.ndarray, np.memmap, torch.Tensor, TensorDataset)
_PLAIN_VALUES = (bool, int, float, str, bytes, np.ndarray, np.memmap, torch.Tensor)


class Decoded:
    """Stands in for a stream as a data set whose keys are the stream's samples."""

    def __init__(self, decode: Callable[[Any], Any] | None) -> None:
        self.decode = decode

    def __getitem__(self, sample: Any) -> Any:
        return sample if self.decode is None else self.decode(sample)


def is_stream(dataset: Any) -> bool:
    """Whether its samples come only in turn."""
    has_keys = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not has_keys)


def reads_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__`, and no subclass has since changed `__getitem__` alone."""
    for kind in type(dataset).__mro__:
        if kind is Subset:
            return reads_batches(dataset.dataset)
        if "__getitems__" in vars(kind):
            return callable(dataset.__getitems__)
        if "__getitem__" in vars(kind):
            break
    return False


def reads_samples(dataset: Any) -> bool:
    """Whether it has a `__getitem__` that works."""
    method = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    if method is Subset.__getitem__:
        return reads_samples(dataset.dataset)
    return method is not Dataset.__getitem__


def parts_with(dataset: Any, keys: list[Any]) -> list[Any]:
    """For each key, the data set inside subsets and concatenations that holds its sample."""
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    if type(inner) is not ConcatDataset:
        return [inner] * len(keys)
    return [_part_with(dataset, key) for key in keys]


def _part_with(dataset: Any, key: Any) -> Any:
    while True:
        if type(dataset) is Subset:
            dataset, key = dataset.dataset, dataset.indices[key]
        elif type(dataset) is ConcatDataset:
            key, ends = int(key) % len(dataset), dataset.cumulative_sizes
            index = bisect_right(ends, key)
            dataset, key = dataset.datasets[index], key - (ends[index - 1] if index else 0)
        else:
            return dataset


def runs_no_code_of_the_users(dataset: Any) -> bool:
    """Whether its samples are stored, or come from one of dpar's readers."""
    return only_looks_up(dataset) or type(dataset).__module__.startswith("dpar.")


def only_looks_up(dataset: Any) -> bool:
    """Whether reading a sample runs none of the user's code. A subclass could run some."""
    if type(dataset) is Subset:
        return only_looks_up(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(only_looks_up, dataset.datasets))
    return type(dataset) in _CONTAINERS or (type(dataset) is Decoded and dataset.decode is None)


def is_plain(sample: Any) -> bool:
    """Whether collating samples like this one runs none of the user's code, as a lazy one would."""
    if type(sample) in (tuple, list, dict):
        return all(map(is_plain, sample.values() if type(sample) is dict else sample))
    return type(sample) in _PLAIN_VALUES or isinstance(sample, np.generic)


def take_at_once(dataset: Any, indices: np.ndarray) -> Any:
    """The batch, if `dataset` is known to hold no randomness; else None."""
    if type(dataset) is TensorDataset:
        rows = torch.from_numpy(indices)
        return [tensor[rows] for tensor in dataset.tensors]
    if type(dataset) is Subset and type(dataset.dataset) in (TensorDataset, Subset):
        inner = np.array([dataset.indices[index] for index in indices.tolist()], np.int64)
        return take_at_once(dataset.dataset, inner)
    if type(dataset).__module__.startswith("dpar.") and getattr(dataset, "take_batch", None):
        return dataset.take_batch(indices)
    return None
