"""Adds up named tensors over all the parts of a batch, along the tree."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from dpar.comm.group import Group
from dpar.nn.logical.exchange import RootExchange
from dpar.nn.logical.tree import Tree, roots_by_rank
from dpar.sync.communicating import Communicating
from dpar.util.torch_private import add_all, scale_all


class Key(NamedTuple):
    """Names one term. A part may lack any of them."""

    kind: str
    number: int
    shape: tuple[int, ...] = ()  # Unless the kind and the number decide it.
    place: str = ""  # Likewise, the device and the dtype.


Terms = dict[Key, Tensor]
_EXCHANGES_KEPT = 8


class Exchanges(dict[object, RootExchange]):
    """The latest ones, by the tensors that they are for. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def suiting(self, tensors: list[Tensor]) -> RootExchange:
        form = tensors[0].dtype, tensors[0].device, *map(Tensor.numel, tensors)
        self[form] = exchange = self.pop(form, None) or RootExchange(self._group, tensors)
        if len(self) > _EXCHANGES_KEPT:
            del self[next(iter(self))]
        return exchange


class BatchSum:
    """The sum over a batch of `parts` parts. It takes over the tensors that it is given.

    Those must be dense, and float32 or float64. `room_for` makes one that is laid out as they are.
    """

    def __init__(self, group: Group, parts: int, room_for: Callable[[Key], Tensor]) -> None:
        self._group, self._parts, self._room_for = group, parts, room_for
        self._tree: Tree[Terms] = Tree(parts, _add)

    def add(self, part: int, terms: Terms) -> None:
        self._tree.push(range(part, part + 1), terms)

    def over_ranks(self, label: str, scale: Tensor) -> Terms:
        """Every term that any part had, times `scale`, in the order of the keys. Collective."""
        group, roots = self._group, self._tree.roots
        keys, checksum = _in_order(frozenset().union(*roots))
        if group.size == 1:
            total = {key: roots[0][key] for key in keys}
            for same in _alike(total):
                into = [total[key] for key in same]
                scale_all(into, scale.to(into[0]))
            return total
        with Communicating(group, "sum of the parts"):
            if group.begin(label, checksum).differ:
                keys = sorted(set().union(*group.allgather_object(keys, label)))
            for root in roots:
                for key in keys:
                    if key not in root:  # Adding -0.0 changes no bit, while +0.0 would.
                        root[key] = self._room_for(key).zero_().neg_()
            total = {key: roots[0][key] if roots else self._room_for(key) for key in keys}
            for same in _alike(total):
                mine = [[root[key] for key in same] for root in roots]
                into = [total[key] for key in same]
                spans = roots_by_rank(self._parts, group.size)
                group.shared(Exchanges).suiting(into).run(spans, mine, into, scale.to(into[0]))
        return total


@lru_cache(maxsize=_EXCHANGES_KEPT)
def _in_order(keys: frozenset[Key]) -> tuple[list[Key], int]:
    """With a checksum, by which the ranks see whether they have the same ones."""
    ordered = sorted(keys)
    return ordered, zlib.crc32(repr(ordered).encode())


def _alike(terms: Terms) -> Iterable[list[Key]]:
    """The keys of each dtype and device."""
    alike = defaultdict(list)
    for key, tensor in terms.items():
        alike[tensor.dtype, tensor.device].append(key)
    return alike.values()


def _add(left: Terms, right: Terms) -> Terms:
    if list(left) == list(right):  # As a rule. Looking up each key would cost as much as the sum.
        add_all(list(left.values()), list(right.values()))
        return left
    both = [key for key in right if key in left]
    add_all([left[key] for key in both], [right[key] for key in both])
    return right | left
