"""What backward does at the result of one of the communicator's collectives.

It passes through `allgather`, and raises at any other. Raising in forward would refuse a program
that only logs the result.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.nn.cat import attach_gathered
from dpar.util.torch_private import base_of


def allgathered(group: Group, mine: Tensor, result: Tensor) -> Tensor:
    """`result`, which is every rank's `mine` stacked, with `global_cat`'s gradient."""
    return mine[None].clone() if group.is_plain else attach_gathered(group, mine[None], result)


def refuse_backward(collective: str, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Make backward raise if it reaches a later use of the `results`.

    `inputs` are those of a collective that does not work in place.
    """
    sources = [each for each in inputs if isinstance(each, Tensor)]
    bases = {base_of(each): each for each in results if isinstance(each, Tensor)}
    for base, result in bases.items():
        if base.is_inference() or (base.is_leaf and base.requires_grad):
            continue  # A parameter just has new values.
        if sources and base is result:
            base.detach_()  # Or an output that is reused would keep every step's graph.
        others = [each for each in sources if each is not base]
        # Backward must come here even if only another rank's input requires a gradient.
        _NoGradient.apply(base, collective, torch.empty(0, requires_grad=True), *others)


def unpickled(tensor: Tensor) -> Tensor:
    """What `allgather_object` gives for a tensor that had a graph on its own rank."""
    refuse_backward("allgather_object", [], [tensor])
    return tensor


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, collective: str, *_: Tensor) -> Tensor:
        ctx.collective = collective
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise JobError(
            f"backward has reached a result of comm.{ctx.collective}, which has no gradient. In a "
            "loss, use dpar.global_mean, dpar.global_cat or comm.allgather(tensor). If the result "
            "is meant to be a constant, detach the tensor before the call."
        )
