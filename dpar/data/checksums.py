"""Cheap summaries, which show that samples differ or that a sampler has been changed."""

import zlib
from typing import Any

import numpy as np
import torch

from dpar.util.batches import map_batch

_VALUES_OF_AN_ARRAY = 1024


def checksum_of(values: Any) -> int:
    """Of the numbers and text in nested containers. Long arrays are only sampled."""
    checksum = 0

    def add(value: Any) -> None:
        nonlocal checksum
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            value = thinned(value.detach()).cpu().resolve_conj()
            value = value.clone(memory_format=torch.contiguous_format)
            value = value.view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value = thinned(value).tobytes()
        elif isinstance(value, str | int | float | np.generic):
            value = ascii(value.item() if isinstance(value, np.generic) else value).encode()
        if isinstance(value, bytes):
            checksum = zlib.crc32(value, checksum)

    map_batch(add, values, add)
    return checksum


def outline_of(source: Any) -> list[tuple[str, Any]]:
    """Of its attributes and those of a sampler inside it, to compare within one process."""
    outline: list[tuple[str, Any]] = []
    for name, value in getattr(source, "__dict__", {}).items():
        if isinstance(value, torch.Tensor | np.ndarray | str | int | float):
            outline.append((name, checksum_of(value)))
        elif type(value) in (list, dict):
            outline.append((name, (id(value), len(value))))
        else:
            outline.append((name, outline_of(value) if name == "sampler" else id(value)))
    return outline


def thinned(array: Any) -> Any:
    """Its values in a row, or if they are many, some that are evenly spaced."""
    flat = array.reshape(-1)
    return flat[:: len(flat) // _VALUES_OF_AN_ARRAY + 1]
