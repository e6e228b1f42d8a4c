"""Which gradients exist on which ranks, and which bucket each goes into."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.group import Group
from dpar.sync import sizes
from dpar.sync.bucket import Bucket, Flat, wire_dtype_for
from dpar.sync.label import StepLabel
from dpar.sync.shards import ScatterBucket
from dpar.sync.spans import padding_factor, parts_of
from dpar.sync.tracked import Form, Tracked, TrackedOptimizer

# The flags that a rank can give a gradient. The ranks' flags are combined with OR.
DENSE = 1
SPARSE = 2
RESEND = 4  # It changed after its bucket had left.
MISFIT = 8  # It has no place in a bucket, or no longer fits its place.
KEPT = 16  # It was overwritten with the mean during the pass, and still counts that.
LOST = 32  # It was sent to be overwritten, but has been dropped or zeroed since.
WRITTEN = 64  # Something other than autograd or its own hooks changed it during the pass.


class Agreement(NamedTuple):
    """What all the ranks said about their gradients."""

    flags: bytes
    is_unanimous: bool
    is_any_rank_late: bool  # One joined from step(), and not at the end of a backward pass.


class Layout:
    """A list of parameters, and buckets whose `indices` point into it. All ranks have the same."""

    def __init__(self, group: Group, *, is_stale: bool = False) -> None:
        """With `is_stale`, the buckets must hold their means for a whole step."""
        self._group, self._is_stale = group, is_stale
        self._label = group.shared(StepLabel)
        self.tracked: list[Tracked] = []
        self.buckets: list[Bucket] = []
        self.scatters = self.streams = False  # Whether any of the buckets does.

    def members(self, bucket: Bucket) -> list[Tracked]:
        return [self.tracked[index] for index in bucket.indices]

    def agree(self, flags: bytes, *, is_late: bool = False) -> Agreement:
        """Combine this rank's `flags`, one for each parameter, with the others'. Collective."""
        label = f"gradient exchange of {len(flags)} tensors for {self._label}"
        message = flags + bytes([is_late])
        # The ranks nearly always agree, and a digest of that travels with the check.
        digest = int.from_bytes(hashlib.blake2b(message, digest_size=7).digest())
        if not self._group.begin(label, digest).differ:
            return Agreement(flags, True, is_late)
        bits = np.unpackbits(np.frombuffer(message, np.uint8))
        self._group.host.allreduce(buffer_of(bits), "max")
        combined = np.packbits(bits).tobytes()
        return Agreement(combined[:-1], False, bool(combined[-1]))

    def rebuild(self, flags: bytes, arrivals: Iterable[Tracked] = ()) -> bytes:
        """Find a place for every gradient that may come, forgetting dropped parameters. Collective.

        `arrivals` are in the order of the latest pass. Returns `flags` for those that remain.
        """
        parameters = [each.parameter() for each in self.tracked]
        positions = {each: position for position, each in enumerate(arrivals)}
        # Garbage collection, requires_grad and the order are local matters, so the ranks vote.
        votes = np.array(
            [
                (p is None, p is not None and p.requires_grad, t.arrival, positions.get(t, -1))
                for t, p in zip(self.tracked, parameters, strict=True)
            ],
            np.int64,
        )
        self._group.begin("laying out the buckets")
        self._group.host.allreduce(buffer_of(votes), "max")
        # A place in the order is kept for good, so that every pass sums in the same way.
        first_free = int(votes[:, 2].max()) + 1

        kept: list[Tracked] = []
        kept_flags = bytearray()
        buffers: dict[int, Buffer] = {}
        for each, parameter, flag, (dropped, trainable, arrival, position) in zip(
            self.tracked, parameters, flags, votes.tolist(), strict=True
        ):
            may_come = not flag & SPARSE and (trainable or each.form is not None)
            each.form = None
            each.arrival = first_free + position if arrival < 0 <= position else arrival
            if dropped or parameter is None:
                continue
            if flag & DENSE or may_come:
                each.form = Form.of(parameter)
                buffers[len(kept)] = each.form.buffer(parameter)
            kept.append(each)
            kept_flags.append(flag)
        self.tracked = kept
        self._group.require_same(
            "the model",
            [f"{each.name} is {each.form}, sent as {each.wire_dtype}" for each in kept],
            "Move and cast the model in the same way on every rank.",
        )
        self._fill_buckets(buffers)
        return bytes(kept_flags)

    def _fill_buckets(self, buffers: dict[int, Buffer]) -> None:
        """Fill them in the order of arrival, or failing that from the last parameter backwards."""
        tracked = self.tracked
        order = sorted(buffers, key=lambda i: (tracked[i].arrival < 0, tracked[i].arrival, -i))
        kinds: dict[tuple[TrackedOptimizer | None, int | None, bool, bool], dict[int, Buffer]]
        kinds = defaultdict(dict)
        for index in order:
            each, buffer = tracked[index], buffers[index]
            kind = each.optimizer, buffer.gpu, each.arrival >= 0, self._can_scatter(each)
            kinds[kind][index] = buffer
        on_gpu = {buffer.gpu for buffer in buffers.values()} - {None}
        nbytes = sum(buffer.nbytes for buffer in buffers.values() if buffer.gpu is not None)
        flats = {gpu: sizes.shared_flat(self._group, gpu, nbytes) for gpu in on_gpu}

        self.buckets = []
        for (optimizer, gpu, has_arrived, scatters), members in kinds.items():
            dtype = wire_dtype_for(members, optimizer.wire_dtype if optimizer else None)
            wire = {index: each.elements * dtype.itemsize for index, each in members.items()}
            runs = sizes.cut(wire, on_gpu=gpu is not None, small_ends=has_arrived)
            # Stale gradients leave together. A host's link still gains by an early start.
            for run in [list(members)] if self._is_stale and self._group.gpu else runs:
                flat = None if self._is_stale else flats.get(gpu)
                tensors = {index: members[index] for index in run}
                self.buckets.append(self._bucket(tensors, dtype, flat, scatters=scatters))
        rank = {index: position for position, index in enumerate(order)}
        self.buckets.sort(key=lambda bucket: rank[bucket.indices[-1]])
        self.scatters = any(each.pieces or each.scattered for each in tracked)
        self.streams = any(bucket.is_streamed for bucket in self.buckets)

    def _can_scatter(self, tracked: Tracked) -> bool:
        group, form, pieces = self._group, tracked.form, tracked.pieces
        if form is None or pieces is None or (len(pieces) > 1 and not form.has_dense_rows()):
            return False
        # Between CPU hosts, an allreduce first sums within each, and so sends less.
        sums_by_host = group.uses_shared_memory and 1 < len(set(group.hosts)) < group.size
        return not (sums_by_host and form.device.type == "cpu")

    def _bucket(
        self, tensors: dict[int, Buffer], dtype: np.dtype, flat: Flat | None, *, scatters: bool
    ) -> Bucket:
        if scatters:
            owned = ((each.elements, self.tracked[i].pieces or []) for i, each in tensors.items())
            parts = parts_of(owned, self._group.size)
            if padding_factor(parts) < 2:  # An allreduce sends twice as much.
                return ScatterBucket(self._group, tensors, dtype, flat=flat, parts=parts)
        return Bucket(self._group, tensors, dtype, flat=flat)
