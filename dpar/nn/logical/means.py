"""global_mean inside a part, where it cannot wait for the other parts.

The count of the whole batch is not known until they have all run. So backward divides by the
batch's samples, and the summed gradient is corrected if the count turns out to be another.
"""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpar.errors import JobError
from dpar.nn.logical.sums import Key, Terms
from dpar.util.torch_private import node_number

MEAN, DIFFERENTIATED, OTHER_TERMS = "total and count", "differentiated", "other terms"
# What may come between a mean and backward(), beside a product with something else.
_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|Stack|Cat|ToCopy|Clone|View|Select|Slice|Unbind|Squeeze|Unsqueeze"
    r"|Expand)Backward\d"
)
_PRODUCT = re.compile(r"(Mul|Dot|Mv|Div)Backward\d")


class PartMeans:
    """The calls in the `parts` parts of a batch of `samples`."""

    def __init__(self, parts: int, samples: int, device: str) -> None:
        self._parts, self._samples, self._device = parts, samples, device
        self._has_other_terms = False
        self._terms: Terms = {}
        self._calls = 0
        self._nodes: list[Any] = []  # The places in the graph of the results that have one.

    def mean(self, total: Tensor, count: Tensor | float) -> Tensor:
        """Note a call. The results of all the parts average to the total over the samples."""
        number, terms = self._calls, self._terms
        self._calls += 1
        key = Key(MEAN, number, tuple(total.shape))
        pair = terms[key] = self.room_for(key)
        pair[:-1].copy_(total.detach().reshape(-1))
        pair[-1].fill_(count)
        result = total * (self._parts / self._samples)
        if (node := result.grad_fn) is not None:
            self._nodes.append(node)
            node.register_prehook(partial(self._on_backward, terms, number))
        return result

    def take(self) -> Terms:
        """The calls of the part that has ended."""
        terms, self._terms, self._nodes, self._calls = self._terms, {}, [], 0
        if self._has_other_terms and terms:  # Tells the ranks whose parts have no such term.
            terms[Key(OTHER_TERMS, 0)] = self.room_for(Key(OTHER_TERMS, 0))
        return terms

    def _on_backward(self, terms: Terms, number: int, gradients: object) -> None:
        if terms is not self._terms:
            raise JobError("with logical_ranks, call backward() in the loop over the parts")
        key = Key(DIFFERENTIATED, number)
        terms[key] = self.room_for(key)

    def inspect(self, roots: Sequence[Any], writes_gradients: bool) -> None:
        """Before each backward pass: refuse a function of a mean, and note a term beside them."""
        nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        if nodes == self._nodes[:1]:  # The usual loss: the first mean, and nothing else.
            return
        self._has_other_terms |= writes_gradients and None in nodes  # A parameter is its own loss.
        inputs = _inputs_since(nodes, node_number(self._nodes[0])) if self._nodes else {}
        sums: set[Any] = set()  # The means that the pass reaches, and weighted sums of them.
        terms = set(nodes)
        for node in sorted(inputs, key=node_number):
            if not sums.isdisjoint(inputs[node]):
                if node in self._nodes or not _is_linear(node, [x in sums for x in inputs[node]]):
                    raise JobError(
                        "with logical_ranks, the loss must be a weighted sum of global_mean's "
                        "results. Any other function, such as a square root, would see one part's "
                        "mean alone."
                    )
                terms.update(inputs[node])
                sums.add(node)
            elif node in self._nodes:
                sums.add(node)
        # Any other pass is like that of a gradient penalty, whose result goes into a later loss.
        if writes_gradients or sums:
            self._has_other_terms |= bool(terms - sums - {None})

    def room_for(self, key: Key) -> Tensor:
        length = math.prod(key.shape) + 1 if key.kind == MEAN else 0
        return torch.empty(length, dtype=torch.float64, device=self._device)

    def totals_and_counts(self, sums: Terms) -> list[tuple[Tensor, Tensor]]:
        keys = [key for key in sums if key.kind == MEAN]
        if [key.number for key in keys] != list(range(len(keys))):
            raise JobError(
                "the parts of a batch gave global_mean totals of different shapes. Make the same "
                "calls, in the same order, in every part.",
                on_every_rank=True,
            )
        return [(sums[key][:-1].view(key.shape), sums[key][-1]) for key in keys]

    def gradient_factor(self, sums: Terms) -> Tensor:
        """What turns the sum of the parts' gradients into the gradient of the batch's mean."""
        pairs = self.totals_and_counts(sums)
        counts = [pairs[key.number][1] for key in sums if key.kind == DIFFERENTIATED]
        if not counts:
            return torch.full((), 1 / self._parts, dtype=torch.float64, device=self._device)
        if any(each != counts[0] for each in counts[1:]):
            raise JobError(
                "with logical_ranks, the terms of a loss must have the same count, but global_mean "
                f"got {' and '.join(f'{each.item():g}' for each in counts)}. Give them one count.",
                on_every_rank=True,
            )
        if (self._has_other_terms or Key(OTHER_TERMS, 0) in sums) and counts[0] != self._samples:
            raise JobError(
                "with logical_ranks, a count that is not the number of samples rescales the whole "
                "gradient, but the loss has a term outside global_mean. Add that term to the "
                "total, times the count, or give it a backward() after the loop over the parts."
            )
        return self._samples / ((counts[0] + (counts[0] == 0)) * self._parts)


def _inputs_since(roots: list[Any], first: int) -> dict[Any, list[Any]]:
    """The graph under `roots`, without the nodes before number `first`, which cannot use it."""
    inputs: dict[Any, list[Any]] = {}
    unvisited = list(roots)
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in inputs and node_number(node) >= first:
            inputs[node] = [each for each, _ in node.next_functions]
            unvisited += inputs[node]
    return inputs


def _is_linear(node: Any, has_mean: list[bool]) -> bool:
    """Whether it is so in those of its inputs that `has_mean` marks."""
    name = node.name()
    if _PRODUCT.fullmatch(name):
        return not any(has_mean[1:]) or not (has_mean[0] or name.startswith("Div"))
    return bool(_LINEAR.fullmatch(name))
