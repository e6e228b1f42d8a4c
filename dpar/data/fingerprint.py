"""A fingerprint of what a data set really gives, to compare between ranks and with a checkpoint.

It must not take the same data for other data. So floats may differ by rounding, as they do between
processors, a path counts by its last part, and a field that varies from read to read is left out.
"""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from dpar.data.checksums import thinned
from dpar.data.datasets import only_looks_up
from dpar.data.fetch import Failure, Fetcher, Request
from dpar.util.batches import map_batch

_SAMPLES, _DEPTH = 16, 3
_ROUNDING = 1e-3
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Steps by it do not fall in with labels that repeat in turn.

# A checksum of the integers and text, then the norm and a projection of the floats.
Summary = list[float]


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Checkpoints store its fields. A change to how they are made needs a new key there."""

    length: int
    classes: int | None  # A checksum of their names, in order.
    fields: dict[str, list[Summary]]  # For each part of a sample, a summary of each sample.
    # Reading runs the user's code, where an unseeded draw may give the same twice by chance.
    may_be_random: bool

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self.difference_from(other) is None

    def __str__(self) -> str:
        return f"{self.length} samples with fingerprint {zlib.crc32(ascii(self).encode()):08x}"

    def difference_from(self, other: "Fingerprint") -> str | None:
        """In words, or None if there is none to be seen."""
        if self.length != other.length:
            return f"the length, {self.length} against {other.length}"
        if None not in (self.classes, other.classes) and self.classes != other.classes:
            return "the classes or their order"
        for name in sorted(self.fields.keys() & other.fields.keys()):
            mine, theirs = self.fields[name], other.fields[name]
            count = sum(map(_differ, mine, theirs))
            if count and 4 * count >= len(mine) * self.may_be_random:
                return f"{name} of {count} of the {len(mine)} samples compared"
        return None


def fingerprint_of(
    dataset: Any, read: Callable[[Fetcher, list[Request]], list[Any]]
) -> Fingerprint | None:
    """`read` serves the requests where the loader would: a data set may work only in a worker."""
    if not isinstance(dataset, Sized):
        return None
    length, may_be_random = len(dataset), not only_looks_up(dataset)
    indices = np.arange(length)[:, None] if length <= _SAMPLES else _spread_over(length)
    requests = [Request(0, 0, index, index, is_empty=False) for index in indices]
    found = read(Fetcher(dataset, _summarise, seed=0), requests * (1 + may_be_random))
    # A sample that cannot be read is reported when the loop gets to it.
    samples: list[Any] = [{} if isinstance(each, Failure) else each for each in found]
    first, again = samples[: len(requests)], samples[-len(requests) :]
    fields = {}
    for name in dict.fromkeys(name for sample in first for name in sample):
        column, repeated = ([each.get(name, []) for each in read] for read in (first, again))
        if not any(map(_differ, column, repeated)):
            fields[name] = column
    return Fingerprint(length, _classes_of(dataset), fields, may_be_random)


def _spread_over(length: int) -> np.ndarray:
    return (np.arange(_SAMPLES) * _GOLDEN_RATIO % 1 * length).astype(np.int64)[:, None]


def _classes_of(dataset: Any) -> int | None:
    while isinstance(dataset, Subset) and not hasattr(dataset, "classes"):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple) and all(isinstance(c, str | int) for c in classes):
        return zlib.crc32(ascii(list(map(str, classes))).encode())
    return None


def _differ(one: Summary, other: Summary) -> bool:
    if not (one and other):
        return False
    gaps = (abs(a - b) for a, b in zip(one[1:], other[1:], strict=True))
    return one[0] != other[0] or max(gaps) > _ROUNDING * one[1]


def _summarise(samples: Any) -> dict[str, Summary]:
    """It stands in for the collate function, and so gets a list of one."""
    sample = samples[0] if isinstance(samples, list) else samples
    if isinstance(sample, Mapping):
        return {repr(key): _summary_of(value) for key, value in sample.items()}
    if isinstance(sample, tuple) or (isinstance(sample, list) and len(sample) <= _SAMPLES):
        return {f"item {index}": _summary_of(value) for index, value in enumerate(sample)}
    return {"the values": _summary_of(sample)}


def _summary_of(value: Any) -> Summary:
    checksum, floats = 0, [np.zeros(0)]
    for leaf in _leaves_of(value):
        if isinstance(leaf, bytes):
            checksum = zlib.crc32(leaf, checksum)
        elif leaf.dtype.kind == "f" or leaf.dtype == np.uint8:  # Pixels are rounded floats.
            floats.append(leaf.astype(np.float64))
        else:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
    # Without arcsinh, one large column would hide the others.
    values = np.arcsinh(np.nan_to_num(np.concatenate(floats)))
    weights = np.cos(np.arange(len(values)) ** 2 * _GOLDEN_RATIO)
    return [checksum, float(np.square(values).sum() ** 0.5), float((values * weights).sum())]


def _leaves_of(value: Any) -> Iterator[np.ndarray | bytes]:
    leaves: list[Any] = []
    map_batch(leaves.append, value, leaves.append)
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
            values = thinned(leaf.detach()).cpu()
            yield (values.double() if values.is_floating_point() else values).numpy(force=True)
        elif isinstance(leaf, str | PurePath):
            text = os.path.basename(leaf) if os.path.isabs(leaf) else str(leaf)
            yield ascii(text).encode()
        elif isinstance(leaf, bytes):
            yield leaf
        elif isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__"):
            array = np.asarray(leaf)
            yield b"" if array.dtype.hasobject else thinned(array)
        elif not isinstance(leaf, torch.Tensor):
            yield from _leaves_of(_arrays_in(leaf, _DEPTH))


def _arrays_in(value: Any, depth: int) -> list[Any]:
    """Of an object, such as a graph. Its other attributes may be handles of this process."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return [value] if getattr(value, "layout", torch.strided) is torch.strided else []
    parts = value if type(value) is dict else getattr(value, "__dict__", None)
    if not depth or type(parts) is not dict:
        return []
    return [array for each in islice(parts.values(), 64) for array in _arrays_in(each, depth - 1)]
