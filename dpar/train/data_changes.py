"""Notices a callback's change to the training set, which workers hold only copies of."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from dpar import Loader
from dpar.util.reachable import is_long, parts_of, reachable
from dpar.util.torch_private import versions

# NumPy does not count writes, so arrays are copied. A larger one's change waits for the next epoch.
_LARGEST_ARRAY_BYTES = 1 << 14


class DataWatch:
    """Watches all that the data set of `loader` leads to, but of a long list only its length."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._find_objects()

    @contextmanager
    def passing_changes_on(self) -> Iterator[None]:
        """If the block changes the data set, batches that were read before are read again."""
        values, contents = self._values(), self._contents()
        yield
        if not (_are_same(values, self._values()) and contents == self._contents()):
            self._loader.refresh()
            self._find_objects()

    def _find_objects(self) -> None:
        objects = [each for _, each in reachable(self._loader.dataset, is_long)]
        self._long = [each for each in objects if is_long(each) or type(each) is set]
        self._holders = [each for each in objects if not is_long(each) and any(parts_of(each))]
        values = self._values()
        self._tensors = [each for each in values if isinstance(each, Tensor)]
        arrays = [each for each in values if type(each) is np.ndarray]
        self._arrays = [each for each in arrays if each.nbytes <= _LARGEST_ARRAY_BYTES]

    def _values(self) -> list[Any]:
        return [value for _, value in chain.from_iterable(map(parts_of, self._holders))]

    def _contents(self) -> list[Any]:
        arrays = [each.tobytes() for each in self._arrays]
        return [versions(self._tensors), arrays, list(map(len, self._long))]


def _are_same(before: list[Any], after: list[Any]) -> bool:
    """A callback may well set a number that is there already."""
    if len(before) != len(after):
        return False
    return all(map(operator.is_, before, after)) or all(
        one is other or (isinstance(one, int | float | str) and one == other)
        for one, other in zip(before, after, strict=True)
    )
