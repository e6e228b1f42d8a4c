"""Which gradients exist on which ranks, and where each goes in a flat buffer."""

import zlib
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch

from dpar.comm.arrays import buffer_of
from dpar.comm.channel import Channel
from dpar.comm.flat import Bucket, FlatBuffer
from dpar.nn.gradients.tracked import Form, Tracked
from dpar.nn.replicas import require_same

# What a rank can say about a gradient. The ranks' answers are combined with OR.
DENSE = 1
SPARSE = 2
RESEND = 4  # It changed after its bucket had left.
MISFIT = 8  # It has no place in the flat buffer, or no longer fits its place.
LATE = 16  # A rank joins the exchange only in step().

_ANY_TENSOR = torch.empty(0)


class Part(NamedTuple):
    """A bucket, and the positions of its parameters in `Layout.tracked`."""

    flat: FlatBuffer
    bucket: Bucket
    indices: list[int]


class Layout:
    def __init__(self, channel: Channel, *, bucketed: bool) -> None:
        self._channel, self._bucketed = channel, bucketed
        self.tracked: list[Tracked] = []
        self.parts: list[Part] = []

    def scope(self, part: Part) -> AbstractContextManager[None]:
        return self._channel.scope(part.flat.gpu, _ANY_TENSOR)

    def combine(self, update: str, flags: bytearray) -> tuple[bytes, bool]:
        """All ranks' flags together, and whether they were the same. Collective."""
        channel = self._channel
        label = f"gradient exchange for {update} of {len(flags)} tensors{channel.batch}"
        if len(set(channel.begin(label, zlib.crc32(flags) << 31 ^ zlib.adler32(flags)))) == 1:
            return bytes(flags), True
        bits = np.unpackbits(np.frombuffer(flags, np.uint8))
        channel.host.allreduce(buffer_of(bits), "max")
        return np.packbits(bits).tobytes(), False

    def rebuild(self, flags: bytes) -> bytes:
        """Lay out every gradient that may come, forgetting dropped parameters. Collective.

        Returns `flags` for the parameters that remain.
        """
        parameters = [each.parameter() for each in self.tracked]
        # Garbage collection and requires_grad are local matters, so the ranks vote.
        votes = np.array([(p is None, p is not None and p.requires_grad) for p in parameters])
        self._channel.begin("laying out the flat buffer")
        self._channel.host.allreduce(buffer_of(votes), "max")

        kept: list[Tracked] = []
        kept_flags = bytearray()
        places = defaultdict(list)
        for each, parameter, flag, (dropped, trainable) in zip(
            self.tracked, parameters, flags, votes, strict=True
        ):
            placed = flag & DENSE or (not flag & SPARSE and (trainable or each.form is not None))
            each.form = None
            if dropped or parameter is None:
                continue
            if placed:
                each.form = Form.of(parameter)
                buffer = each.form.buffer(parameter)
                places[each.optimizer, buffer.gpu].append((len(kept), buffer))
            kept.append(each)
            kept_flags.append(flag)
        self.tracked = kept
        require_same(
            self._channel,
            "the model",
            [f"{each.name} is {each.form}, sent as {each.wire_dtype}" for each in kept],
            "Move and cast the model in the same way on every rank.",
        )

        # Backward reaches the last parameters first.
        self.parts = []
        for members in reversed(places.values()):
            indices, buffers = zip(*reversed(members), strict=True)
            flat = FlatBuffer(
                self._channel, buffers, kept[indices[0]].wire_dtype, bucketed=self._bucketed
            )
            self.parts += [Part(flat, each, list(indices[each.tensors])) for each in flat.buckets]
        return bytes(kept_flags)
