"""What backward does at the result of one of the communicator's collectives.

It passes through `allgather`, and raises at any other. Raising in forward would refuse a program
that only logs the result.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.nn.cat import attach_gathered
from dpar.util.torch_private import allow_writes, base_of, sparing_siblings


def allgathered(group: Group, mine: Tensor, result: Tensor) -> Tensor:
    """`result`, which is every rank's `mine` stacked, with `global_cat`'s gradient."""
    return mine[None].clone() if group.is_plain else attach_gathered(group, mine[None], result)


def refuse_backward(collective: str, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Make backward raise if it reaches a later use of the `results`.

    `inputs` are those of a collective that does not work in place.
    """
    sources = [each for each in inputs if isinstance(each, Tensor)]
    by_base = defaultdict(list)
    for each in results:
        if isinstance(each, Tensor) and not (each.is_inference() or _is_parameter(base_of(each))):
            by_base[base_of(each)].append(each)

    def attach(target: Tensor, is_part: bool) -> None:
        others = [each for each in sources if each is not target]
        # Backward must come here even if only another rank's input requires a gradient.
        _NoGradient.apply(target, collective, is_part, torch.empty(0, requires_grad=True), *others)

    for base, written in by_base.items():
        if sum(each.numel() for each in written) < base.numel():
            for each in written:
                with sparing_siblings(each):
                    attach(each, is_part=True)
            continue
        for each in written:
            allow_writes(each)
        if sources:
            base.detach_()  # Or an output that is reused would keep every step's graph.
        attach(base, is_part=False)


def unpickled(tensor: Tensor) -> Tensor:
    """What `allgather_object` gives for a tensor that had a graph on its own rank."""
    refuse_backward("allgather_object", [], [tensor])
    return tensor


def _is_parameter(tensor: Tensor) -> bool:
    """One just has new values."""
    return tensor.is_leaf and tensor.requires_grad


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, collective: str, is_part: bool, *_: Tensor) -> Tensor:
        ctx.collective, ctx.is_part = collective, is_part
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_part and not gradient.any():  # The loss uses only the rest of the tensor.
            # Given None in place of these zeros, torch would drop the gradient of the rest too.
            return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
        raise JobError(
            f"backward has reached a result of comm.{ctx.collective}, which has no gradient. In a "
            "loss, use dpar.global_mean, dpar.global_cat or comm.allgather(tensor). If the result "
            "is meant to be a constant, detach the tensor before the call."
        )
