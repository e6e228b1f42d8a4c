"""A few numbers for each channel or loss, in the form that is cheapest to calculate with.

On the host that is a NumPy array, since a torch call costs several times as much. On a GPU it is a
tensor. Code that keeps to operators, indexing and `sum` serves both.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpar.comm import arrays

Vector = Any


def as_vector(tensor: Tensor) -> Vector:
    """The same memory, for a float32 or float64 tensor."""
    return tensor.numpy(force=True) if arrays.gpu_of(tensor) is None else tensor.detach()


def as_tensor(vector: Vector, dtype: torch.dtype) -> Tensor:
    """A tensor of `dtype`, which shares the vector's memory if it can."""
    if isinstance(vector, Tensor):
        return vector.to(dtype)
    return torch.from_numpy(vector.astype(arrays.numpy_dtype(dtype), copy=False))


def full(shape: tuple[int, ...], value: float, beside: Tensor) -> Vector:
    """A float64 vector on the device of `beside`."""
    if arrays.gpu_of(beside) is None:
        return np.full(shape, value, np.float64)
    return beside.new_full(shape, value, dtype=torch.float64)
