"""Finds the class of each sample of a data set, if possible without reading the samples."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from dpar.readers.dataset import LabelledDataset
from dpar.train.objectives import inputs_and_target


def stored_labels(data: Any) -> np.ndarray | None:
    """One class for each sample, from a list that the data set keeps. None if it keeps none."""
    if isinstance(data, Subset):
        whole = stored_labels(data.dataset)
        return None if whole is None else whole[np.asarray(data.indices, np.int64)]
    if isinstance(data, ConcatDataset):
        parts = [labels for part in data.datasets if (labels := stored_labels(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(data.datasets) else None
    if isinstance(data, LabelledDataset):
        targets = data.targets if data.rows is None else data.targets[data.rows]
        return as_classes(targets) if data.description["classes"] else None
    lists = [getattr(data, name, None) for name in ("targets", "labels")]
    if isinstance(data, TensorDataset) and len(data.tensors) > 1:
        lists.append(data.tensors[-1])
    found = (as_classes(each) for each in lists if hasattr(each, "__len__"))
    return next((each for each in found if each is not None and len(each) == len(data)), None)


def read_labels(data: Any) -> np.ndarray | None:
    """As `stored_labels`, but it reads every sample if it must. None if they have no classes."""
    if (labels := stored_labels(data)) is not None or isinstance(data, LabelledDataset):
        return labels
    targets = []
    for index in range(len(data)):
        if (target := as_classes([inputs_and_target(data[index])[1]])) is None:
            return None
        targets.append(target[0])
    return np.array(targets)


def as_classes(targets: Any) -> np.ndarray | None:
    """A vector of integers or names, or None if `targets` are anything else."""
    try:
        if isinstance(targets, torch.Tensor):
            targets = targets.tolist() if targets.shape[:1] == (targets.numel(),) else None
        labels = np.asarray(targets)
    except (RuntimeError, TypeError, ValueError):  # Such as ragged or sparse ones.
        return None
    if not labels.ndim or labels.size != len(labels):
        return None
    labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and np.isin(labels, (0, 1)).all():  # As binary losses want them.
        return labels.astype(np.int64)
    if labels.dtype.kind == "O" and all(isinstance(each, str) for each in labels):
        return labels.astype(str)
    return labels if labels.dtype.kind in "biuU" else None
