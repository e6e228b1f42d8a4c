"""Starts buckets while backward still runs, on the guess that this pass is like the last one.

A wrong guess costs time but never correctness: a gradient that changes after its bucket has left
is flagged, and the bucket is sent again at the end.
"""

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.sync.bucket import Bucket
from dpar.sync.exchange import Exchange, Handle
from dpar.sync.in_place import InPlace
from dpar.sync.layout import DENSE, MISFIT, RESEND, WRITTEN, Layout
from dpar.sync.ledger import Ledger
from dpar.sync.tracked import Seal, Tracked
from dpar.util.torch_private import (
    current_stream_id,
    has_aliases,
    has_several_gradient_hooks,
    version,
)


class Overlap:
    """Starts the buckets of `layout` in a fixed order, each once its gradients have all come."""

    def __init__(self, group: Group, layout: Layout, ledger: Ledger) -> None:
        self._ledger = ledger
        self._group, self._exchange, self._layout = group, group.shared(Exchange), layout
        self._gpu = None if group.gpu is None else group.gpu.index
        # Where all ranks share memory, the cores that would communicate are those that compute.
        self.is_worthwhile = group.gpu is not None or group.shm is None
        self.in_place = InPlace(group)
        # How often each gradient has come in this pass, in the order of their last coming.
        self.arrivals: dict[Tracked, int] = {}
        self._as_it_arrived: dict[Tracked, Seal] = {}
        self._new: set[Tracked] = set()  # Those whose `.grad` this pass has made.
        self._plan: list[Bucket] = []
        self._position: dict[Tracked, int] = {}  # Of its bucket in the plan.
        self._expected: set[Tracked] = set()  # Those that were dense in the last pass.
        self._awaited: list[int] = []  # The gradients that each planned bucket still lacks.
        self._handles: dict[Bucket, Handle] = {}
        self._sent_from: dict[Tracked, tuple[int, int] | None] = {}
        # A layer's backward runs on the CUDA stream that its forward ran on.
        self._streams: dict[int, torch.cuda.Stream] = {}
        group.keep_in_order(self)

    @property
    def started(self) -> int:
        return len(self._handles)

    def before_gradient(self, tracked: Tracked) -> None:
        self.in_place.wait_for(tracked)
        if self.is_worthwhile and tracked.gradient() is None:
            self._new.add(tracked)

    def on_gradient(self, tracked: Tracked, parameter: Tensor) -> None:
        """Runs for every tensor in every pass, so it does as little as it can."""
        arrivals, gpu, started = self.arrivals, self._gpu, len(self._handles)
        arrivals[tracked] = arrivals.pop(tracked, 0) + 1
        has_other_hooks = has_several_gradient_hooks(parameter)
        if gpu is not None and not has_other_hooks and parameter.grad is not None:
            self._as_it_arrived[tracked] = Seal(parameter.grad)
        position = self._position.get(tracked)
        if position is None:
            return
        if position < started:
            self._sent_from[tracked] = None
            return
        self._awaited[position] -= 1
        if gpu is not None and (stream_id := current_stream_id(gpu)) not in self._streams:
            self._streams[stream_id] = torch.cuda.current_stream(gpu)
        if self._awaited[started] <= 0 and self._exchange.background(gpu).overlaps:
            # A user's hook may still read or change this gradient, so its bucket waits.
            end = position if has_other_hooks else len(self._plan)
            while self.started < end and self._awaited[self.started] <= 0:
                with self._group.guard:
                    self._start_next()

    def catch_up(self, started: int) -> None:
        """Start as many buckets as another rank has, whether or not they are ready."""
        while self.started < started:
            self._start_next()

    def flag(self, tracked: Tracked, gradient: Tensor | None, address: int) -> int:
        """What the other ranks must know about this gradient's course through the pass."""
        flag = self.in_place.flag(tracked)
        if tracked in self._sent_from and self._sent_from[tracked] != _mark(gradient, address):
            flag |= RESEND
        if tracked.arrival < 0 and tracked in self.arrivals:
            flag |= MISFIT
        seal = self._as_it_arrived.get(tracked)
        if seal is not None and gradient is not None and not seal.is_intact(gradient):
            flag |= WRITTEN
        return flag

    def end_pass(self) -> dict[Bucket, Handle]:
        """Drop the plan, and return the buckets that were started. The caller waits for each."""
        handles, self._handles = self._handles, {}
        self._plan, self._position = [], {}
        self._sent_from.clear()
        self._as_it_arrived.clear()
        self._new.clear()
        self._streams.clear()
        return handles

    def plan_next(self, flags: bytes, *, ranks_were_alike: bool) -> None:
        """Collective. Ranks whose passes differ would only hold each other up, so get no plan."""
        arrivals, self.arrivals, layout = self.arrivals, {}, self._layout
        if not (ranks_were_alike and self.is_worthwhile):
            return
        if layout.streams and any(flag & WRITTEN for flag in set(flags)):
            return  # That write would race with the transfer.
        self._exchange.background(self._gpu)  # Its set-up is collective, so no hook may do it.
        self._expected = {t for t, flag in zip(layout.tracked, flags, strict=True) if flag & DENSE}
        self._plan = [
            bucket
            for bucket in layout.buckets
            if bucket.gpu == self._gpu and any(flags[index] & DENSE for index in bucket.indices)
        ]
        members = [layout.members(bucket) for bucket in self._plan]
        self._position = {each: position for position, run in enumerate(members) for each in run}
        self._awaited = [sum(arrivals.get(each, 0) for each in run) for run in members]

    def _start_next(self) -> None:
        bucket = self._plan[self.started]
        for stream in self._streams.values():
            if stream != (current := torch.cuda.current_stream(stream.device)):
                current.wait_stream(stream)
        members, addresses = self._layout.members(bucket), {}
        for each in members:
            self._ledger.unscatter(each)
            if bucket.is_streamed and each in self._new:
                self._give_memory_of_its_own(each)
            if each in self._expected or not bucket.is_streamed:
                addresses[each] = each.address(each.gradient())
                self._sent_from[each] = _mark(each.gradient(), max(0, addresses[each]))
            else:
                self._sent_from[each] = _mark(None, 0)
        if bucket.is_streamed:
            self._handles[bucket] = self.in_place.start(bucket, addresses, members)
        else:
            sources = [max(0, address) for address in addresses.values()]
            self._handles[bucket] = self._exchange.start(bucket, sources, background=True)

    def _give_memory_of_its_own(self, tracked: Tracked) -> None:
        """Autograd may keep, as `.grad`, a view of a gradient that backward has yet to read."""
        parameter, gradient = tracked.parameter(), tracked.gradient()
        if parameter is None or gradient is None or gradient.is_sparse:
            return
        if has_aliases(gradient):
            parameter.grad = gradient.clone()
            if (seal := self._as_it_arrived.get(tracked)) is not None and seal.is_intact(gradient):
                self._as_it_arrived[tracked] = Seal(parameter.grad)


def _mark(gradient: Tensor | None, address: int) -> tuple[int, int]:
    """Changes if the gradient is replaced or written, as a user's own hook may do."""
    return address, 0 if gradient is None else version(gradient)
