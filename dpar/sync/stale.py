"""double_buffering: each step's buckets travel while the next step computes."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.sync.communicating import Communicating
from dpar.sync.exchange import Exchange, Handle
from dpar.sync.layout import DENSE, MISFIT, Layout
from dpar.sync.tracked import Tracked, TrackedOptimizer


class StaleReducer:
    """Takes the place of `Reducer` for one optimizer, and holds each handle for a whole step."""

    def __init__(self, group: Group) -> None:
        self._group, self._exchange = group, group.shared(Exchange)
        self._layout = Layout(group, is_stale=True)
        # Each handle, with the parameters that it brings a gradient for and None for the others.
        self._in_flight: list[tuple[Handle, list[Tracked | None]]] = []
        self._arrived: dict[Tracked, Tensor] = {}
        self._spare: dict[Tracked, Tensor] = {}  # Local gradients that have been packed.
        self._is_prepared = False

    def track(self, parameter: Tensor, name: str, optimizer: TrackedOptimizer) -> Tracked:
        self._layout.tracked.append(Tracked(parameter, name, optimizer))
        return self._layout.tracked[-1]

    def no_sync(self, optimizer: TrackedOptimizer) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_step(self, optimizer: TrackedOptimizer) -> None:
        """Backward never communicates here, so there is nothing to look out for."""

    @torch.no_grad()
    def prepare(self, optimizer: TrackedOptimizer) -> None:
        """Send the local gradients off, and put the previous step's mean in their place."""
        if self._is_prepared:
            return
        with Communicating(self._group, "gradient exchange"):
            layout = self._layout
            flags = layout.agree(bytes(map(_flag, layout.tracked))).flags
            previous, self._arrived = self.arrived(), {}
            if any(flag & MISFIT for flag in flags):
                flags = layout.rebuild(flags)
            for bucket in layout.buckets:
                coming = [layout.tracked[i] if flags[i] else None for i in bucket.indices]
                if any(coming):
                    sources = [each.address(each.gradient()) for each in layout.members(bucket)]
                    handle = self._exchange.start(bucket, sources, background=True)
                    self._in_flight.append((handle, coming))
        self._is_prepared, self._spare = True, {}
        for each in layout.tracked:
            if (parameter := each.parameter()) is not None:
                if parameter.grad is not None:
                    self._spare[each] = parameter.grad
                parameter.grad = previous[each].to(parameter) if each in previous else None

    def forget(self, optimizer: TrackedOptimizer, *, zeroing: bool = False) -> None:
        self._is_prepared = False

    def arrived(self) -> dict[Tracked, Tensor]:
        """The mean gradients that the next update will apply."""
        in_flight, self._in_flight = self._in_flight, []
        for handle, coming in in_flight:
            handle.wait([0 if each is None else self._make_room_for(each) for each in coming])
        return self._arrived

    def restore(self, gradients: dict[Tracked, Tensor]) -> None:
        """Have the next update apply these instead."""
        self.arrived()
        self._arrived = gradients

    def _make_room_for(self, tracked: Tracked) -> int:
        assert tracked.form is not None
        spare = self._spare.pop(tracked, None)
        self._arrived[tracked] = tracked.form.new_gradient() if spare is None else spare
        return self._arrived[tracked].data_ptr()


def _flag(tracked: Tracked) -> int:
    gradient = tracked.gradient()
    if gradient is None:
        return 0
    if gradient.layout is not torch.strided:
        raise JobError(f"double_buffering cannot carry the sparse gradient of {tracked.name}")
    return DENSE | MISFIT if tracked.address(gradient) < 0 else DENSE
