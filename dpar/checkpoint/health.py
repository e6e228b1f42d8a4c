"""Finds the tensors of a checkpoint that training has made NaN or infinite.

In a module or an optimizer, both count. A dict also holds the program's records, such as a best
loss so far, so there only NaN counts, and not in a single number. Other objects are not judged.
What an object held when it was given to `restore` is there by design, as a mask is.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint.differences import shared_name
from dpar.checkpoint.pieces import Part
from dpar.nn.fingerprints import has_values
from dpar.util.finite import NonFinite, non_finite_by_name, non_finite_in


class Health:
    """Knows what each object may hold. `spoiled` runs on the writer's thread."""

    def __init__(self) -> None:
        self._is_dict: dict[str, bool] = {}  # By the name of each object that is judged.
        self._by_design: dict[str, NonFinite] = {}  # By the name of a tensor.

    def meet(self, objects: Mapping[str, Any], *, is_as_built: bool) -> None:
        """Take note of those that are new. If they may have been trained, no NaN is by design."""
        self.accept({n: o for n, o in objects.items() if n not in self._is_dict}, nans=is_as_built)

    def accept(self, objects: Mapping[str, Any], *, nans: bool = True) -> None:
        """What they hold now is there by design."""
        for name, each in objects.items():
            if isinstance(each, nn.Module | Optimizer | dict):
                self._is_dict[name] = isinstance(each, dict)
            # An optimizer is built with no state, and a sharded one's `state_dict` would gather.
            if not isinstance(each, nn.Module | dict):
                continue
            state = each if isinstance(each, dict) else each.state_dict()
            for path, found in non_finite_by_name(dict(_leaves(state, name))).items():
                new = found if nans else found._replace(nans=0)
                self._by_design[path] = new.joined(self._by_design.get(path, new))

    def spoiled(self, part: Part) -> Iterator[str]:
        """The names of those among these pieces that are worse than by design."""
        for piece in part:
            path = shared_name(piece.name)
            owner = next((name for name in self._is_dict if path.startswith(f"{name}/")), None)
            if owner is None or (self._is_dict[owner] and not piece.values.ndim):
                continue
            found = non_finite_in(piece.values)
            if self._is_dict[owner]:
                found = NonFinite(found.nans)
            if found.exceeds(self._by_design.get(path, NonFinite())):
                yield path


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors and arrays, with the names that a checkpoint gives them."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fc":
        yield path, torch.from_numpy(np.array(value))
    elif isinstance(value, Tensor) and has_values(value):
        yield path, value
