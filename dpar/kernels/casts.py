"""Casts between float32 and 16-bit floats on the host."""

import sys
from typing import Any

import numpy as np

_WORTH_A_TORCH_CALL = 2048


def cast(source: np.ndarray, target: np.ndarray) -> None:
    """NumPy converts 16-bit floats one by one, so use torch's vector code if it is loaded."""
    torch = sys.modules.get("torch")
    if (
        torch is not None
        and source.size >= _WORTH_A_TORCH_CALL
        and {source.itemsize, target.itemsize} == {2, 4}
    ):
        _as_tensor(torch, target).copy_(_as_tensor(torch, source))
    else:
        target[...] = source


def as_float32(source: np.ndarray) -> np.ndarray:
    """A new float32 copy."""
    wide = np.empty(source.shape, np.float32)
    cast(source, wide)
    return wide


def _as_tensor(torch: Any, array: np.ndarray) -> Any:
    if array.itemsize == 4:
        return torch.from_numpy(array)
    half = torch.float16 if array.dtype == np.float16 else torch.bfloat16
    return torch.from_numpy(array.view(np.int16)).view(half)
