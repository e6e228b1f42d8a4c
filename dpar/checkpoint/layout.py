"""Places tensors one after another in a block of bytes."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 64

Forms = Sequence[tuple[torch.dtype, Sequence[int]]]


class Layout:
    """Aligned places for tensors of these dtypes and shapes, in a block of `nbytes`."""

    def __init__(self, forms: Forms) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in forms]
        padded = (size + _ALIGNMENT - size % _ALIGNMENT for size in sizes)
        *starts, self.nbytes = accumulate(padded, initial=0)
        self._places = list(zip(starts, sizes, forms, strict=True))

    def views_of(self, block: Tensor) -> list[Tensor]:
        return [
            block[start : start + size].view(dtype).view(shape)
            for start, size, (dtype, shape) in self._places
        ]
