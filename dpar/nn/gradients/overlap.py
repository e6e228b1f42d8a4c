"""Sends buckets while backward still runs, on the guess that this pass is like the last one.

A wrong guess costs time but never correctness: a gradient that changes after its bucket has left
is flagged, and the bucket is sent again at the end.
"""

from collections import Counter

import torch

from dpar.comm.channel import Channel
from dpar.comm.lanes import Lane
from dpar.nn.gradients.layout import DENSE, Layout, Part
from dpar.nn.gradients.tracked import Tracked
from dpar.nn.torch_private import version


class Overlap:
    def __init__(self, channel: Channel, layout: Layout) -> None:
        self._channel, self._layout = channel, layout
        self._lane: Lane | None = None
        self._plan: list[Part] = []
        self._position: dict[Tracked, int] = {}
        self._awaited: list[int] = []
        self._arrivals: Counter[Tracked] = Counter()
        self._sent_from: dict[Tracked, tuple[int, int] | None] = {}
        # A layer's backward runs on the CUDA stream that its forward ran on.
        self._streams: set[torch.cuda.Stream] = set()
        self.started = 0
        # Where all ranks share memory, the cores that would communicate are those that compute.
        self.worthwhile = channel.gpu is not None or channel.streaming is None

    def on_gradient(self, tracked: Tracked) -> None:
        self._arrivals[tracked] += 1
        position = self._position.get(tracked)
        if position is None or self._lane is None:
            return
        if position < self.started:
            self._sent_from[tracked] = None
            return
        self._awaited[position] -= 1
        if self._channel.gpu is not None:
            self._streams.add(torch.cuda.current_stream(self._channel.gpu.index))
        if self._lane.overlaps:
            while self.started < len(self._plan) and self._awaited[self.started] <= 0:
                self._start_next(self._lane)

    def catch_up(self, started: int) -> None:
        while self._lane is not None and self.started < started:
            self._start_next(self._lane)

    def must_resend(self, tracked: Tracked, address: int) -> bool:
        return tracked in self._sent_from and self._sent_from[tracked] != _mark(tracked, address)

    def wait_for(self, part: Part) -> bool:
        """Whether `part` was sent. If so, its mean is now in the flat buffer."""
        position = self._position.get(self._layout.tracked[part.indices[0]], self.started)
        if position >= self.started or self._lane is None:
            return False
        with self._layout.scope(part):
            self._lane.drain(but_last=self.started - position - 1)
        return True

    def finish(self) -> None:
        if self.started:
            self.wait_for(self._plan[self.started - 1])
        self.started, self._plan, self._position = 0, [], {}
        self._sent_from.clear()
        self._streams.clear()

    def plan_next(self, flags: bytes, regular: bool) -> None:
        """Collective. Ranks whose passes differ would only hold each other up, so get no plan."""
        arrivals, self._arrivals = self._arrivals, Counter()
        if not (regular and self.worthwhile):
            return
        gpu = None if self._channel.gpu is None else self._channel.gpu.index
        tracked = self._layout.tracked
        self._lane = self._channel.lane_for(gpu)
        self._plan = [
            part
            for part in self._layout.parts
            if part.flat.gpu == gpu and any(flags[index] & DENSE for index in part.indices)
        ]
        self._position = {
            tracked[index]: position
            for position, part in enumerate(self._plan)
            for index in part.indices
        }
        self._awaited = [sum(arrivals[tracked[i]] for i in part.indices) for part in self._plan]

    def _start_next(self, lane: Lane) -> None:
        part = self._plan[self.started]
        members = [self._layout.tracked[index] for index in part.indices]
        addresses = [max(0, each.address(each.gradient())) for each in members]
        self._sent_from.update(zip(members, map(_mark, members, addresses), strict=True))
        for stream in self._streams:
            if stream != (current := torch.cuda.current_stream(stream.device)):
                current.wait_stream(stream)
        with self._layout.scope(part):
            lane.submit(part.flat.gather(part.bucket, addresses), owner=part.flat)
        self.started += 1


def _mark(tracked: Tracked, address: int) -> tuple[int, int]:
    """Changes if the gradient is replaced or written, as a user's own hook may do."""
    gradient = tracked.gradient()
    return address, 0 if gradient is None else version(gradient)
