"""Tells the NaNs and infinities that training has made from those that a tensor has by design."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpar.util.complex import as_real


class NonFinite(NamedTuple):
    """A tensor's values that are not finite. Infinities are not counted, since a mask may grow."""

    nans: int = 0
    has_inf: bool = False
    has_negative_inf: bool = False

    def exceeds(self, allowed: "NonFinite") -> bool:
        """Whether it has more NaNs, or a new kind of infinity."""
        return any(mine > theirs for mine, theirs in zip(self, allowed, strict=True))

    def joined(self, other: "NonFinite") -> "NonFinite":
        """The least that neither exceeds."""
        return NonFinite(
            max(self.nans, other.nans),
            self.has_inf or other.has_inf,
            self.has_negative_inf or other.has_negative_inf,
        )


def non_finite_in(tensor: Tensor) -> NonFinite:
    """It waits for the tensor's device."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    values = as_real(tensor.detach())
    can_be_trained = values.is_floating_point() and values.itemsize > 1
    if not can_be_trained or values.sum(dtype=torch.float32).isfinite():  # The quick way.
        return NonFinite()
    infinities = bool(values.isposinf().any()), bool(values.isneginf().any())
    return NonFinite(int(values.isnan().sum()), *infinities)


def non_finite_by_name(state: Mapping[str, Any]) -> dict[str, NonFinite]:
    """For each tensor in `state` that has any."""
    return {
        name: found
        for name, each in state.items()
        if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)
        if any(found := non_finite_in(each))
    }
