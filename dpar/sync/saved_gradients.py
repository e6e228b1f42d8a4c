"""Puts `.grad` back as a step left it, for a replay, which runs none of the reducer's hooks."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dpar.comm.group import Group
from dpar.sync.reducer import Reducer
from dpar.util.torch_private import version


class SavedGradients:
    """Which tensors the `parameters` have as gradients, and what the reducer knows of those."""

    def __init__(self, group: Group, parameters: Iterable[Tensor]) -> None:
        self._reducer = None if group.is_plain else group.shared(Reducer)
        self._gradients: list[tuple[Tensor, Any]] = [(each, each.grad) for each in parameters]
        self._marks = []
        for parameter, gradient in self._gradients:
            if self._reducer and (state := self._reducer.state_of(parameter)):
                marked = gradient if state.is_marked(gradient) else None
                writes = 0 if marked is None else version(marked) - state.version
                self._marks.append(
                    (state, marked, state.holds, state.serial, state.is_sealed, writes)
                )

    def restore(self, *, as_exchanged: bool = False) -> None:
        """With `as_exchanged`, an update may follow without another exchange."""
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for state, marked, holds, serial, is_sealed, writes in self._marks:
            state.holds, state.serial, state.is_sealed = holds, serial, is_sealed
            if marked is not None:
                marked.dpar_serial, state.version = serial, version(marked) - writes
        if as_exchanged and self._reducer:
            self._reducer.exchanges += 1
