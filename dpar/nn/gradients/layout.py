"""Which gradients exist on which ranks, and which bucket each goes into."""

import hashlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.group import Group
from dpar.exchange.bucket import Bucket, make_buckets
from dpar.nn.gradients.label import StepLabel
from dpar.nn.gradients.tracked import Form, Tracked, TrackedOptimizer

# The flags that a rank can give a gradient. The ranks' flags are combined with OR.
DENSE = 1
SPARSE = 2
RESEND = 4  # It changed after its bucket had left.
MISFIT = 8  # It has no place in a bucket, or no longer fits its place.


class Agreement(NamedTuple):
    """What all the ranks said about their gradients."""

    flags: bytes
    is_unanimous: bool
    is_any_rank_late: bool  # One joined from step(), and not at the end of a backward pass.


class Layout:
    """A list of parameters, and buckets whose `indices` point into it. All ranks have the same."""

    def __init__(self, group: Group, *, several_buckets: bool) -> None:
        self._group, self._several_buckets = group, several_buckets
        self._label = group.shared(StepLabel)
        self.tracked: list[Tracked] = []
        self.buckets: list[Bucket] = []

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

    def rebuild(self, flags: bytes) -> bytes:
        """Find a place for every gradient that may come, forgetting dropped parameters. Collective.

        Returns `flags` for the parameters that remain.
        """
        parameters = [each.parameter() for each in self.tracked]
        # Garbage collection and requires_grad are local matters, so the ranks vote.
        votes = np.array([(p is None, p is not None and p.requires_grad) for p in parameters])
        self._group.begin("laying out the buckets")
        self._group.host.allreduce(buffer_of(votes), "max")

        kept: list[Tracked] = []
        kept_flags = bytearray()
        places: dict[tuple[TrackedOptimizer | None, int | None], dict[int, Buffer]]
        places = defaultdict(dict)
        for each, parameter, flag, (dropped, trainable) in zip(
            self.tracked, parameters, flags, votes, strict=True
        ):
            may_come = not flag & SPARSE and (trainable or each.form is not None)
            each.form = None
            if dropped or parameter is None:
                continue
            if flag & DENSE or may_come:
                each.form = Form.of(parameter)
                buffer = each.form.buffer(parameter)
                places[each.optimizer, buffer.gpu][len(kept)] = buffer
            kept.append(each)
            kept_flags.append(flag)
        self.tracked = kept
        self._group.require_same(
            "the model",
            [f"{each.name} is {each.form}, sent as {each.wire_dtype}" for each in kept],
            "Move and cast the model in the same way on every rank.",
        )

        self.buckets = []
        for buffers in reversed(places.values()):  # Backward reaches the last parameters first.
            self.buckets += make_buckets(
                self._group,
                dict(reversed(buffers.items())),
                kept[min(buffers)].wire_dtype,
                several=self._several_buckets,
                torch_stream=True,
            )
        return bytes(kept_flags)
