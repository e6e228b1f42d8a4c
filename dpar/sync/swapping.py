"""Lets torch swap the contents of a tracked parameter, as it may to load or convert a model.

`torch.utils.swap_tensors` refuses a tensor with a weak reference, drops its gradient hooks, and
offers no hook of its own. So dpar wraps it, to let go of the parameter and take it up again.
"""

import weakref
from functools import cache, wraps

import torch
from torch import Tensor

from dpar.sync.arriving import wait_for_all
from dpar.sync.tracked import ParameterReference, Tracked
from dpar.util.torch_private import attach_gradient_hooks_again


@cache
def allow_swapping() -> None:
    """The first call wraps torch's function."""
    swap = torch.utils.swap_tensors

    @wraps(swap)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        holders = [(tensor, each) for tensor in (t1, t2) for each in _holders_of(tensor)]
        if holders:
            wait_for_all()
        elif _may_be_a_tracked_gradient(t1) and type(t2) is Tensor and not t2.requires_grad:
            # As torch converts a gradient when it does not swap, which keeps references valid.
            t1.data, t2.data = t2.data, t1.data
            return
        for _, each in holders:
            del each.parameter
        try:
            swap(t1, t2)
        finally:
            for tensor, each in holders:
                each.hold(tensor)
                attach_gradient_hooks_again(tensor)

    setattr(torch.utils, "swap_tensors", swap_tensors)  # noqa: B010


def _may_be_a_tracked_gradient(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.requires_grad and bool(weakref.getweakrefs(tensor))


def _holders_of(tensor: Tensor) -> list[Tracked]:
    references = weakref.getweakrefs(tensor)
    return [each.holder for each in references if isinstance(each, ParameterReference)]
