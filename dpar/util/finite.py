"""Tells the NaNs and infinities that training has made from those that a tensor has by design."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpar.util.complex import as_real


class NonFinite(NamedTuple):
    """A tensor's values that are not finite. Infinities are not counted, since a mask may grow."""

    nans: int = 0
    has_inf: bool = False
    has_negative_inf: bool = False


class AllowedValues:
    """The values that are not finite which each named tensor may hold. By default, none."""

    def __init__(self) -> None:
        self._allowed: dict[str, NonFinite] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._allowed

    def allow(self, tensors: Mapping[str, Tensor], *, nans: bool = True) -> None:
        """Also allow what they hold now, or without `nans`, only their infinities."""
        for name, each in tensors.items():
            old, new = self._allowed.get(name, NonFinite()), non_finite_in(each)
            self._allowed[name] = NonFinite(
                max(old.nans, new.nans if nans else 0),
                old.has_inf or new.has_inf,
                old.has_negative_inf or new.has_negative_inf,
            )

    def is_exceeded(self, name: str, tensor: Tensor, *, infinities: bool = True) -> bool:
        """Whether it has more NaNs than allowed, or with `infinities`, a new kind of infinity."""
        found, allowed = non_finite_in(tensor), self._allowed.get(name, NonFinite())
        found = found if infinities else NonFinite(found.nans)
        return any(mine > most for mine, most in zip(found, allowed, strict=True))


def non_finite_in(tensor: Tensor) -> NonFinite:
    """It waits for the tensor's device."""
    if nn.parameter.is_lazy(tensor):
        return NonFinite()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    values = as_real(tensor.detach())
    can_be_trained = values.is_floating_point() and values.itemsize > 1
    if not can_be_trained or values.sum(dtype=torch.float32).isfinite():  # The quick way.
        return NonFinite()
    infinities = bool(values.isposinf().any()), bool(values.isneginf().any())
    return NonFinite(int(values.isnan().sum()), *infinities)
