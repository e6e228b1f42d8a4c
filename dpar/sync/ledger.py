"""Which gradients are this rank's own, and which are the mean.

It is consulted for every tensor several times a step. So it is kept in sets and dicts, which Python
compares and clears without visiting each tensor.
"""

import weakref
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import call, is_not
from typing import Any

from torch import Tensor

from dpar.errors import JobError
from dpar.sync.tracked import Seal, Tracked, gradients_of


class Ledger:
    """The state of the gradients between one update and the next."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.local: set[Tracked] = set()  # Their gradients hold something that other ranks lack.
        self._means: dict[Tracked, weakref.ref[Tensor]] = {}
        self._seals: dict[Tracked, Seal] = {}  # Changing these gradients would break exactness.
        self._left_over: dict[Tracked, Seal] = {}  # Scattered gradients, as an update left them.

    def note_means(self, averaged: Sequence[Tracked], gradients: Sequence[Tensor]) -> None:
        self.local.difference_update(averaged)
        self._means.update(zip(averaged, map(weakref.ref, gradients), strict=True))
        _drop(self._seals, averaged)

    def seal(self, tracked: Tracked) -> None:
        """The gradient must stay as it is until the next exchange or update."""
        if (gradient := tracked.gradient()) is not None:
            self._seals[tracked] = Seal(gradient)

    def has_local(self, members: Sequence[Tracked]) -> bool:
        """Just before an update. A gradient that the program has put in place counts as local."""
        gradients = gradients_of(members)
        means = map(call, map(self._means.get, members, repeat(_no_mean)))
        self.local.update(compress(members, map(is_not, gradients, means)))
        if self._seals:
            self._check_seals(members, gradients)
        if self.local:
            self.local.difference_update(
                each for each, gradient in zip(members, gradients, strict=True) if gradient is None
            )
        return bool(self.local) and not self.local.isdisjoint(members)

    def forget(self, members: Sequence[Tracked]) -> None:
        if self.local:
            self.local.difference_update(members)
        _drop(self._means, members)
        _drop(self._seals, members)

    def end_scattering(self, members: Sequence[Tracked], *, zeroing: bool) -> None:
        """After an update, which leaves scattered gradients in `.grad`, or as they are zeroed."""
        for each in members:
            self._left_over.pop(each, None)
            if zeroing:
                each.scattered = None
            elif each.scattered is not None and (gradient := each.scattered()) is not None:
                self._left_over[each] = Seal(gradient)

    def unscatter(self, tracked: Tracked) -> None:
        """After a reduce-scatter, make the gradient a local one that has the same mean."""
        scattered, tracked.scattered = tracked.scattered, None
        gradient = None if scattered is None else scattered()
        seal = self._left_over.pop(tracked, None)
        if gradient is not None and gradient is tracked.gradient():
            if seal is not None and not seal.is_intact(gradient) and gradient.any():
                raise JobError(
                    f"the gradient of {tracked.name} was written in place after step(), when "
                    "shard_gradients had left only a part of the mean in it. Call "
                    "optimizer.zero_grad() first, or assign a new tensor to .grad."
                )
            tracked.keep_own_piece(gradient.detach(), self._rank, self._size)
            self.local.add(tracked)

    def _check_seals(self, members: Sequence[Tracked], gradients: list[Tensor | None]) -> None:
        for each, gradient in zip(members, gradients, strict=True):
            seal = self._seals.pop(each, None)
            if seal is not None and gradient is not None and not seal.is_intact(gradient):
                raise JobError(
                    f"the gradient of {each.name} was clipped or scaled before it was global "
                    "on every rank. Run the last backward before step() on every rank, "
                    "outside no_sync(), on a loss from dpar.global_mean."
                )


def _no_mean() -> None:
    """Stands for a reference to no gradient."""


def _drop(entries: dict[Tracked, Any], members: Iterable[Tracked]) -> None:
    for each in members if entries else ():
        entries.pop(each, None)
