"""Starts buckets while backward still runs, on the guess that this pass is like the last one.

A wrong guess costs time but never correctness: a gradient that changes after its bucket has left
is flagged, and the bucket is sent again at the end.
"""

from collections import Counter

import torch

from dpar.comm.group import Group
from dpar.exchange.bucket import Bucket
from dpar.exchange.exchange import Exchange, Handle
from dpar.nn.gradients.layout import DENSE, Layout
from dpar.nn.gradients.tracked import Tracked
from dpar.util.torch_private import version


class Overlap:
    """Starts the buckets of `layout` in a fixed order, each once its gradients have all come."""

    def __init__(self, group: Group, layout: Layout) -> None:
        self._exchange, self._layout, self._guard = group.shared(Exchange), layout, group.guard
        self._gpu = None if group.gpu is None else group.gpu.index
        # Where all ranks share memory, the cores that would communicate are those that compute.
        self.is_worthwhile = group.gpu is not None or group.shm is None
        self._plan: list[Bucket] = []
        self._position: dict[Tracked, int] = {}  # Of its bucket in the plan.
        self._awaited: list[int] = []  # The gradients that each planned bucket still lacks.
        self._arrivals: Counter[Tracked] = Counter()
        self._handles: dict[Bucket, Handle] = {}
        self._sent_from: dict[Tracked, tuple[int, int] | None] = {}
        # A layer's backward runs on the CUDA stream that its forward ran on.
        self._streams: set[torch.cuda.Stream] = set()
        group.keep_in_order(self)

    @property
    def started(self) -> int:
        return len(self._handles)

    def on_gradient(self, tracked: Tracked) -> None:
        self._arrivals[tracked] += 1
        position = self._position.get(tracked)
        if position is None:
            return
        if position < self.started:
            self._sent_from[tracked] = None
            return
        self._awaited[position] -= 1
        if self._gpu is not None:
            self._streams.add(torch.cuda.current_stream(self._gpu))
        if self._exchange.background(self._gpu).overlaps:
            while self.started < len(self._plan) and self._awaited[self.started] <= 0:
                with self._guard:
                    self._start_next()

    def catch_up(self, started: int) -> None:
        """Start as many buckets as another rank has, whether or not they are ready."""
        while self.started < started:
            self._start_next()

    def must_resend(self, tracked: Tracked, address: int) -> bool:
        return tracked in self._sent_from and self._sent_from[tracked] != _mark(tracked, address)

    def end_pass(self) -> dict[Bucket, Handle]:
        """Drop the plan, and return the buckets that were started. The caller waits for each."""
        handles, self._handles = self._handles, {}
        self._plan, self._position = [], {}
        self._sent_from.clear()
        self._streams.clear()
        return handles

    def plan_next(self, flags: bytes, *, ranks_were_alike: bool) -> None:
        """Collective. Ranks whose passes differ would only hold each other up, so get no plan."""
        arrivals, self._arrivals = self._arrivals, Counter()
        if not (ranks_were_alike and self.is_worthwhile):
            return
        self._exchange.background(self._gpu)  # Its set-up is collective, so no hook may do it.
        self._plan = [
            bucket
            for bucket in self._layout.buckets
            if bucket.gpu == self._gpu and any(flags[index] & DENSE for index in bucket.indices)
        ]
        members = [self._layout.members(bucket) for bucket in self._plan]
        self._position = {each: position for position, run in enumerate(members) for each in run}
        self._awaited = [sum(arrivals[each] for each in run) for run in members]

    def _start_next(self) -> None:
        bucket = self._plan[self.started]
        members = self._layout.members(bucket)
        addresses = [max(0, each.address(each.gradient())) for each in members]
        self._sent_from.update(zip(members, map(_mark, members, addresses), strict=True))
        for stream in self._streams:
            if stream != (current := torch.cuda.current_stream(stream.device)):
                current.wait_stream(stream)
        self._handles[bucket] = self._exchange.start(bucket, addresses, background=True)


def _mark(tracked: Tracked, address: int) -> tuple[int, int]:
    """Changes if the gradient is replaced or written, as a user's own hook may do."""
    gradient = tracked.gradient()
    return address, 0 if gradient is None else version(gradient)
