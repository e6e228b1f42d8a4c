"""The buckets that one backward pass needs, kept for the passes that repeat it.

Once a pass has repeated, the next starts its first buckets while backward still runs. A wrong guess
costs time but never correctness, because the mean of the ranks' `.grad` is right at every moment:

- A bucket is packed into the flat buffer, and unpacked only after the ranks have agreed that the
  pass was as planned. If it was not, the result is discarded.
- A large model's buckets take turns in that buffer, so most must be unpacked during backward. That
  happens on the stream that backward runs on, so no read of a gradient can race with it. Every rank
  then holds the mean so far, plus whatever comes later, and a second exchange averages that.
"""

import math
from collections.abc import Callable, Set
from enum import Enum, IntEnum, auto
from itertools import count, takewhile
from operator import is_

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.sync.bucket import Bucket, Stream
from dpar.sync.exchange import Exchange, Handle
from dpar.sync.hooks import Hooks
from dpar.sync.layout import Layout
from dpar.sync.parameters import (
    DENSE,
    IN_PIECES,
    MISFIT,
    SPARSE,
    Holds,
    OptimizerState,
    ParameterState,
    TensorSpec,
    gradient_of,
    mark,
)
from dpar.sync.shards import ScatterBucket
from dpar.util.torch_private import (
    current_backward_id,
    has_aliases,
    hooks_after_gradient,
    same_forms,
    version,
)

_plan_numbers = count()


class Overlap(IntEnum):
    """How much a rank lets happen during backward. The last that any rank gives is taken."""

    OVERWRITING = auto()
    WITHOUT_OVERWRITING = auto()  # Only the buckets that fit into the flat buffer together leave.
    NONE = auto()


class BucketState(Enum):
    """Where a bucket stands in the running pass."""

    WAITING = auto()
    IN_FLIGHT = auto()
    UNPACKED = auto()  # Its gradients have been overwritten with the mean.
    ADDED_TO = auto()  # And autograd has added to them since.
    DISCARDED = auto()  # Its result is not used. If it has yet to leave, it sends zeros.


class PlannedBucket:
    """A bucket, its `members` that have a dense gradient on some rank, and its state."""

    def __init__(
        self, group: Group, bucket: Bucket, states: list[ParameterState], flags: bytes
    ) -> None:
        self._group, self._exchange, self.bucket = group, group.shared(Exchange), bucket
        dense = [index for index in bucket.indices if flags[index] & DENSE]
        self.members = [states[index] for index in dense]
        self.member_set = set(self.members)
        # For each of the bucket's tensors, its place among the members, or -1.
        places = {index: place for place, index in enumerate(dense)}
        self._places = [places.get(index, -1) for index in bucket.indices]
        self.leaves = Holds.SCATTERED if isinstance(bucket, ScatterBucket) else Holds.MEAN
        self._may_be_in_pieces = any(
            each.optimizer and each.optimizer.pieces for each in self.members
        )
        self.state = BucketState.WAITING
        self.gradients: list[Tensor] = []
        self.ready_at = math.inf  # How many gradients the pass has given when it can leave.
        self.displaces: list[PlannedBucket] = []  # Earlier ones in its part of the flat buffer.
        self._fit: Callable[..., bool] | None = None
        self._handle: Handle | None = None

    def read(self) -> bool:
        """Take up the members' gradients. Returns whether all are there, and fit their places."""
        self.gradients = list(map(gradient_of, self.members))
        if self._fit is not None and self._fit(*self.gradients):
            return True
        if any(each.survey() != DENSE for each in self.members):
            return False
        self.gradients = list(map(gradient_of, self.members))
        self._fit = same_forms(self.gradients)
        return True

    def fill(self) -> list[ParameterState]:
        """As `read` after a survey, with zeros for the missing ones, which it returns."""
        missing = [each for each in self.members if each.parameter.grad is None]
        for each in self.members:
            if (gradient := each.parameter.grad) is None or gradient.layout is not torch.strided:
                each.make_dense()
        self.gradients = list(map(gradient_of, self.members))
        return missing

    def start(self, stream: Stream, *, background: bool) -> None:
        """Send the gradients that were last taken up, or zeros if it has been discarded."""
        self._addresses = [0] * len(self._places)
        if self.state is BucketState.WAITING:
            for each in self.members if self._may_be_in_pieces else ():
                if each.holds in IN_PIECES:
                    each.unscatter(self._group.rank, self._group.size)
            addresses = [*map(Tensor.data_ptr, self.gradients), 0]
            self._addresses = list(map(addresses.__getitem__, self._places))
            self._versions = list(map(version, self.gradients)) if background else []
            self.state = BucketState.IN_FLIGHT
        self._handle = self._exchange.start(
            self.bucket, self._addresses, stream, background=background
        )

    def is_intact(self) -> bool:
        """Whether nothing has written or replaced its gradients since it left."""
        return (
            self.state is not BucketState.DISCARDED
            and all(map(is_, map(gradient_of, self.members), self.gradients))
            and list(map(version, self.gradients)) == self._versions
        )

    def finish(self, stream: Stream, *, keep: bool) -> None:
        """Wait for the transfer, if there is one, and unpack or discard its result."""
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.wait(self._addresses if keep else None, stream)
            self.state = BucketState.UNPACKED if keep else BucketState.DISCARDED
            if keep:
                mark(self.members, self.gradients, self.leaves)


class Plan:
    """The buckets and sparse gradients that the ranks' `flags` call for, and how far they are."""

    def __init__(self, group: Group, hooks: Hooks, layout: Layout, flags: bytes = b"") -> None:
        flags = flags or bytes(len(layout.states))
        self._group, self._hooks, self._exchange = group, hooks, group.shared(Exchange)
        self.buckets = [
            PlannedBucket(group, bucket, layout.states, flags)
            for bucket in layout.buckets
            if any(flags[index] & DENSE for index in bucket.indices)
        ]
        found = list(zip(layout.states, flags, strict=True))
        self.sparse = [each for each, flag in found if flag & SPARSE and not flag & DENSE]
        self.reached = {each for each, flag in found if flag & (DENSE | SPARSE)}
        self.others = [each for each in layout.states if each not in self.reached]
        self._bucket_of = {each: bucket for bucket in self.buckets for each in bucket.members}
        self.key: int | None = None  # Tells it from other plans, once buckets may leave early.
        self._own_overlap: Overlap | None = None  # What this rank allowed then.
        self._early = self._fitting = 0  # How many may leave, and how many of those fit together.
        self._overwrites = self.is_paused = self.is_ending = False
        self.started = 0
        self.stand_ins: list[ParameterState] = []  # Their `.grad` was made only to take a mean.

    def allow_overlap(self) -> None:
        """Let the next pass start buckets where this one could have. Collective the first time."""
        if self._own_overlap is None:
            self._agree_on_overlap()
        arrivals = self._hooks.arrivals()
        for each in self.buckets[: self._early]:
            if arrivals.keys() >= each.member_set:
                each.ready_at = max(map(arrivals.__getitem__, each.members))

    def advance(self, latest: Tensor) -> float:
        """Start the buckets that are ready. Returns the count of gradients to look again at."""
        hooks = self._hooks
        while self.started < self._early and not self.is_paused:
            bucket = self.buckets[self.started]
            if hooks.count < bucket.ready_at:
                return bucket.ready_at
            # A user's hook may still read or change the latest gradient.
            is_busy = len(hooks_after_gradient(latest)) > 1
            is_busy = is_busy and hooks.state_of(latest) in bucket.member_set
            is_complete = hooks.arrivals().keys() >= bucket.member_set
            if is_busy or not is_complete or self.started >= self._limit():
                return hooks.count + 1
            if (self.started == 0 and self._overlap() != self._own_overlap) or not bucket.read():
                break
            self._start_next(bucket)
        return math.inf

    def count_ready(self) -> int:
        """How many could have left by now."""
        ready = (each.ready_at <= self._hooks.count for each in self.buckets[: self._early])
        return 0 if self.is_paused else sum(takewhile(bool, ready))

    def catch_up(self, started: int) -> None:
        """Start as many buckets as the other ranks have, whether or not they are ready."""
        if self.started < started and not self.is_ending:
            if current_backward_id() < 0:  # The other ranks' pass has failed.
                self.discard(None)
            else:  # It may be one of `autograd.grad`, which must not leave stand-ins behind.
                self._hooks.expect_gradients()
        while self.started < started:
            bucket = self.buckets[self.started]
            if bucket.state is BucketState.WAITING and not bucket.read():
                if self._overwrites and all(map(_can_take_a_mean, bucket.members)):
                    self.stand_ins += bucket.fill()
                else:
                    bucket.state = BucketState.DISCARDED
            self._start_next(bucket)

    def make_way(self, state: ParameterState) -> None:
        """Autograd is about to add to this gradient, so a mean that overwrites it comes first."""
        bucket = self._bucket_of.get(state) if self._overwrites else None
        if bucket is not None and bucket.state is not BucketState.WAITING:
            with self._group.selected():
                stream, is_intact = self._hooks.stream(), bucket.is_intact()
                bucket.finish(stream, keep=is_intact)
            if bucket.state is BucketState.UNPACKED:
                bucket.state = BucketState.ADDED_TO if is_intact else BucketState.DISCARDED

    def discard(self, optimizer: OptimizerState | None) -> None:
        """A pass has failed, and the gradients of `optimizer`, or of all, are to be zeroed."""
        for each in self.buckets[: self._early]:
            if optimizer in (None, each.members[0].optimizer):
                each.state, each.gradients = BucketState.DISCARDED, []

    def is_repeated(self, paused: Set[ParameterState]) -> bool:
        """Whether this rank's pass, which has just ended, is the one that was planned."""
        if self._hooks.gpu is not None:  # Another rank's backward may be waiting for one of them.
            self.catch_up(self._limit())
        arrivals = self._hooks.arrivals().keys()
        if (arrivals - paused if paused else arrivals) != self.reached or self.stand_ins:
            return False
        for each in self.buckets:
            if not (each.read() if each.state is BucketState.WAITING else each.is_intact()):
                return False
        if [each for each in self.others if each.holds is Holds.LOCAL and each not in paused]:
            return False
        if self.sparse and any(each.survey() != SPARSE for each in self.sparse):
            return False
        return self._own_overlap is None or self._own_overlap == self._overlap()

    def finish(self) -> None:
        """Leave the mean in every bucket's gradients, which have been taken up. Collective."""
        stream = self._hooks.stream()
        for each in self.buckets:
            if each.state is BucketState.WAITING:
                each.start(stream, background=False)
            each.finish(stream, keep=True)
            each.state, each.gradients = BucketState.WAITING, []
        self.started = 0

    def abandon(self) -> dict[ParameterState, BucketState]:
        """End the transfers. Returns the fate of the gradients that some rank may overwrite."""
        stream, fates = self._hooks.stream(), {}
        for each in self.buckets[: self.started]:
            each.finish(stream, keep=self._overwrites and each.is_intact())
            for member in each.members if self._overwrites else ():
                fates[member] = each.state
                if member.holds in IN_PIECES:
                    member.unscatter(self._group.rank, self._group.size)
        self.buckets, self._bucket_of = [], {}  # A new layout's flat buffer must not join theirs.
        return fates

    def _start_next(self, bucket: PlannedBucket) -> None:
        with self._group.guard, self._group.selected():
            stream = self._hooks.stream()
            for earlier in bucket.displaces:
                earlier.finish(stream, keep=earlier.is_intact())
            if self._overwrites and bucket.state is BucketState.WAITING:
                self._separate_from_backward(bucket)
            bucket.start(stream, background=True)
            if bucket.bucket.is_windowed:
                bucket.finish(stream, keep=bucket.state is BucketState.IN_FLIGHT)
            self.started += 1

    def _separate_from_backward(self, bucket: PlannedBucket) -> None:
        """Autograd may keep, as `.grad`, a view of a gradient that backward has yet to read."""
        for place, (each, gradient) in enumerate(
            zip(bucket.members, bucket.gradients, strict=True)
        ):
            if each in self._hooks.new_gradients and has_aliases(gradient):
                each.parameter.grad = bucket.gradients[place] = gradient.clone()

    def _limit(self) -> int:
        """How many may leave before the next sum. Every rank starts those before it next waits.

        Backward may therefore wait for any of them. That is not so ahead of a sum that is checked.
        """
        schedule = self._group.schedule
        if (call := schedule.latest.expected) is not None:
            return min(self._early, call.buckets)
        return min(self._early, self._fitting) if schedule.is_learning else self._early

    def _overlap(self) -> Overlap:
        if not self._exchange.overlaps(self._hooks.gpu):
            return Overlap.NONE
        # A user's hook may read any gradient, and finds this rank's own there in a smaller model.
        if self._fitting < len(self.buckets) - 1 and self._hooks.may_have_readers(self.reached):
            return Overlap.WITHOUT_OVERWRITING
        return Overlap.OVERWRITING

    def _agree_on_overlap(self) -> None:
        gpu, in_memory = self._hooks.gpu, list[PlannedBucket]()
        candidates = [each for each in self.buckets if each.bucket.gpu == gpu]
        if gpu is not None:  # Nothing hides the last, and it is cheaper on the current stream.
            del candidates[-1:]
        self._fitting = len(self.buckets)
        for position, each in enumerate(candidates if gpu is not None else ()):
            each.displaces = [
                old for old in in_memory if old.bucket.shares_memory_with(each.bucket)
            ]
            in_memory = [*(old for old in in_memory if old not in each.displaces), each]
            if each.displaces or each.bucket.is_windowed:
                self._fitting = min(self._fitting, position)
        self._own_overlap = self._overlap()
        agreed = self._group.begin("planning the overlap", self._own_overlap).high
        self._overwrites = agreed == Overlap.OVERWRITING and self._fitting < len(candidates)
        if agreed != Overlap.NONE:
            self._early = len(candidates if self._overwrites else candidates[: self._fitting])
        self.key = next(_plan_numbers) if self._early else None


def _can_take_a_mean(state: ParameterState) -> bool:
    return TensorSpec.of(state.parameter) == state.spec and not state.survey() & MISFIT
