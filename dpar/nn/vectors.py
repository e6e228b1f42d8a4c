"""A few numbers for each channel or loss, in the form that is cheapest to calculate with.

On the host that is a NumPy array, since a torch call costs several times as much. On a GPU it is a
tensor. Code that keeps to operators, indexing and `sum` serves both.
"""

from typing import Any

from torch import Tensor

from dpar.comm import arrays

Vector = Any


def as_vector(tensor: Tensor) -> Vector:
    """The same memory, for a float32 or float64 tensor."""
    return tensor.numpy(force=True) if arrays.gpu_of(tensor) is None else tensor.detach()
