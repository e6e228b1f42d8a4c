"""The plan of a regular backward pass, which the next one is likely to repeat."""

from collections.abc import Sequence
from itertools import compress
from typing import cast

from torch import Tensor

from dpar.sync.tracked import Tracked, gradients_of
from dpar.util.torch_private import same_forms


class Replay:
    """A pass that gave every rank the same well-placed dense gradients, and nothing else.

    A few native calls show that another pass is the same, where a survey examines each tensor.
    """

    def __init__(self, tracked: Sequence[Tracked], flags: bytes) -> None:
        self.flags = flags
        self.members = list(compress(tracked, flags))
        self._reached = set(self.members)
        self._absent = [each for each in tracked if each not in self._reached]
        self._has_same_forms = same_forms(cast(list[Tensor], gradients_of(self.members)))

    def gradients(self, reached: set[Tracked]) -> list[Tensor] | None:
        """Those of `members`, or None if the pass that has just ended was different."""
        if reached != self._reached or any(each is not None for each in gradients_of(self._absent)):
            return None
        gradients = cast(list[Tensor], gradients_of(self.members))
        return gradients if self._has_same_forms(*gradients) else None

    def addresses(self, gradients: list[Tensor]) -> list[int]:
        """One for each tracked parameter, with 0 where there is no gradient."""
        addresses = map(Tensor.data_ptr, gradients)
        if not self._absent:
            return list(addresses)
        return [next(addresses) if flag else 0 for flag in self.flags]
