"""One-step-stale gradients: each step's mean travels while the next step computes."""

import torch
from torch import Tensor

from dpar.comm.channel import Channel
from dpar.errors import JobError
from dpar.nn.gradients.layout import DENSE, MISFIT, Layout
from dpar.nn.gradients.tracked import Tracked


class DoubleBuffer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # A host's link need not wait until all is packed. A GPU packs all in one launch.
        self._layout = Layout(channel, bucketed=channel.gpu is None)
        self._swaps = 0
        self._in_flight = b""
        self._arrived: dict[Tracked, Tensor] = {}
        self._spare: dict[Tracked, Tensor] = {}

    def track(self, parameter: Tensor, name: str) -> Tracked:
        self._layout.tracked.append(Tracked(parameter, name))
        return self._layout.tracked[-1]

    def arrived(self) -> dict[Tracked, Tensor]:
        """The mean gradients that the next swap will hand to the optimizer."""
        flags, self._in_flight = self._in_flight, b""
        for part in self._layout.parts:
            if flags and any(flags[index] for index in part.indices):
                members = [(self._layout.tracked[index], flags[index]) for index in part.indices]
                targets = [self._receiver(each) if flag else 0 for each, flag in members]
                with self._layout.scope(part):
                    self._channel.lane_for(part.flat.gpu).drain()
                    part.flat.scatter(part.bucket, targets)
        return self._arrived

    def restore(self, gradients: dict[Tracked, Tensor]) -> None:
        self.arrived()
        self._arrived = gradients

    @torch.no_grad()
    def swap(self) -> None:
        """Send the local gradients off, and put the previous step's mean in their place."""
        layout = self._layout
        flags, _ = layout.combine(
            f"update {self._swaps + 1}", bytearray(map(_flag, layout.tracked))
        )
        self._swaps += 1
        previous, self._arrived = self.arrived(), {}
        if any(flag & MISFIT for flag in flags):
            flags = layout.rebuild(flags)

        for part in layout.parts:
            if any(flags[index] for index in part.indices):
                members = [layout.tracked[index] for index in part.indices]
                addresses = [each.address(each.gradient()) for each in members]
                with layout.scope(part):
                    lane = self._channel.lane_for(part.flat.gpu)
                    lane.submit(part.flat.gather(part.bucket, addresses), owner=part.flat)
        self._in_flight, self._spare = flags, {}
        for each in layout.tracked:
            if (parameter := each.parameter()) is not None:
                if parameter.grad is not None:
                    self._spare[each] = parameter.grad
                parameter.grad = previous[each].to(parameter) if each in previous else None

    def _receiver(self, tracked: Tracked) -> int:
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
