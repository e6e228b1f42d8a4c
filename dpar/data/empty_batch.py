"""Makes the batch of no samples that a rank gets when a global batch is smaller than the job."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch


def empty_batch(one: Any, two: Any) -> Any:
    """Given a sample collated once and twice over, shrink to zero whatever grew between the two.

    Collate functions rarely accept an empty list, and this works for any batch dimension.
    """
    if isinstance(one, torch.Tensor | np.ndarray):
        if not one.ndim:
            return 2 * one - two if one != two else one
        grown = [a != b for a, b in zip(one.shape, two.shape, strict=True)]
        return one[tuple(slice(0 if grew else None) for grew in grown)]
    if isinstance(one, Mapping):
        fields = {key: empty_batch(one[key], two[key]) for key in one}
        if not isinstance(one, MutableMapping):
            return fields
        result = copy.copy(one)
        result.update(fields)
        return result
    if isinstance(one, list | tuple):
        items = list(map(empty_batch, one, two)) if len(one) == len(two) else []
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one) if field.init]
        return dataclasses.replace(
            one, **{name: empty_batch(getattr(one, name), getattr(two, name)) for name in names}
        )
    if one is None or isinstance(one, str | bytes | bool):
        return one
    if isinstance(one, int | float):
        return 2 * one - two
    raise TypeError(
        f"this rank has no sample, and dpar cannot make an empty {type(one).__name__}. "
        'Collate into tensors, tuples, lists, dicts or dataclasses, or pass on_empty="borrow" or '
        "drop_last=True."
    )
