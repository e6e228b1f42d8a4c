"""Which bucket each gradient goes into."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.group import Group
from dpar.sync import sizes
from dpar.sync.bucket import Bucket, Flat, wire_dtype_for
from dpar.sync.parameters import DENSE, DROPPED, SPARSE, ParameterState, TensorSpec
from dpar.sync.shards import ScatterBucket, padding_factor, parts_of


class Layout:
    """A list of parameters, and buckets whose `indices` point into it. All ranks have the same."""

    def __init__(self, group: Group, *, is_stale: bool = False) -> None:
        """With `is_stale`, the buckets must hold their means for a whole step."""
        self._group, self._is_stale = group, is_stale
        self.states: list[ParameterState] = []
        self.buckets: list[Bucket] = []

    def combine(self, flags: bytes) -> bytes:
        """The OR of the ranks' flags. The caller has called `group.begin`."""
        bits = np.unpackbits(np.frombuffer(flags, np.uint8))
        self._group.host.allreduce(buffer_of(bits), "max")
        return np.packbits(bits).tobytes()

    def rebuild(self, flags: bytes, arrivals: Mapping[ParameterState, int]) -> bytes:
        """Find a place for every gradient that may come, forgetting dropped parameters. Collective.

        `arrivals` has their places in the latest pass. Returns `flags` for those that remain.
        """
        parameters = [each.parameter for each in self.states]
        # Garbage collection, requires_grad and the order are local matters, so the ranks vote.
        votes = np.array(
            [
                (
                    parameter is DROPPED,
                    parameter.requires_grad,
                    each.arrival,
                    arrivals.get(each, -1),
                )
                for each, parameter in zip(self.states, parameters, strict=True)
            ],
            np.int64,
        )
        self._group.begin("laying out the buckets")
        self._group.host.allreduce(buffer_of(votes), "max")
        # A place in the order is kept for good, so that every pass sums in the same way.
        first_free = int(votes[:, 2].max()) + 1

        kept: dict[ParameterState, int] = {}
        buffers: dict[int, Buffer] = {}
        for each, parameter, flag, (dropped, trainable, arrival, position) in zip(
            self.states, parameters, flags, votes.tolist(), strict=True
        ):
            may_come = not flag & SPARSE and (trainable or each.spec is not None)
            each.spec = None
            each.arrival = first_free + position if arrival < 0 <= position else arrival
            if not dropped:
                if flag & DENSE or may_come:
                    each.spec = TensorSpec.of(parameter)
                    buffers[len(kept)] = each.spec.buffer(parameter)
                kept[each] = flag
        self.states, self.buckets = list(kept), []
        self._group.require_same(
            "the model",
            [f"{each.name} is {each.spec}, sent as {_wire_dtype(each)}" for each in kept],
            "Move and cast the model in the same way on every rank.",
        )
        self._fill_buckets(buffers)
        return bytes(kept.values())

    def _fill_buckets(self, buffers: dict[int, Buffer]) -> None:
        """Fill them in the order of arrival, or failing that from the last parameter backwards."""
        states = self.states
        order = sorted(buffers, key=lambda i: (states[i].arrival < 0, states[i].arrival, -i))
        kinds: dict[tuple[object, int | None, bool, bool], dict[int, Buffer]] = defaultdict(dict)
        for index in order:
            each, buffer = states[index], buffers[index]
            kind = each.optimizer, buffer.gpu, each.arrival >= 0, self._can_scatter(each)
            kinds[kind][index] = buffer

        runs, largest = [], 0
        for (_, gpu, has_arrived, scatters), members in kinds.items():
            dtype = wire_dtype_for(members, _wire_dtype(states[min(members)]))
            wire = {index: each.elements * dtype.itemsize for index, each in members.items()}
            cut = sizes.cut(wire, on_gpu=gpu is not None, small_ends=has_arrived)
            # Stale gradients leave together. A host's link still gains by an early start.
            for run in [list(members)] if self._is_stale and self._group.gpu else cut:
                runs.append((gpu, run, dtype, scatters))
                largest = max(largest, sum(wire[index] for index in run))

        flats = {gpu: self._flat(gpu, buffers, largest) for gpu, *_ in runs}
        place = {index: position for position, index in enumerate(order)}
        # Those on the GPU come first, since only they can leave during backward.
        runs.sort(key=lambda each: (each[0] is None, place[each[1][-1]]))
        for gpu, run, dtype, scatters in runs:
            tensors = {index: buffers[index] for index in run}
            self.buckets.append(self._bucket(tensors, dtype, flats[gpu], scatters=scatters))

    def _flat(self, gpu: int | None, buffers: dict[int, Buffer], largest_bucket: int) -> Flat:
        if gpu is None or self._is_stale:
            return Flat(self._group, gpu)
        capacity = sizes.spare_bytes(sum(each.nbytes for each in buffers.values()), largest_bucket)
        if any(each.optimizer and each.optimizer.is_sharded for each in self.states):
            capacity -= int(sizes.GATHER_SHARE * sizes.SPARE_BYTES)
        return Flat(self._group, gpu, capacity)

    def _can_scatter(self, state: ParameterState) -> bool:
        group, spec, pieces = self._group, state.spec, state.pieces
        if spec is None or pieces is None:
            return False
        if len(pieces) > 1 and spec.strides[0] * spec.shape[0] != math.prod(spec.shape):
            return False  # A run of rows is not one block of memory.
        # Between CPU hosts, an allreduce first sums within each, and so sends less.
        sums_by_host = group.uses_shared_memory and 1 < len(set(group.hosts)) < group.size
        return not (sums_by_host and spec.device.type == "cpu")

    def _bucket(
        self, tensors: dict[int, Buffer], dtype: np.dtype, flat: Flat, *, scatters: bool
    ) -> Bucket:
        if scatters:
            owned = ((each.elements, self.states[i].pieces or []) for i, each in tensors.items())
            parts = parts_of(owned, self._group.size)
            if padding_factor(parts) < 2:  # An allreduce sends twice as much.
                return ScatterBucket(self._group, tensors, dtype, flat, parts)
        return Bucket(self._group, tensors, dtype, flat)


def _wire_dtype(state: ParameterState) -> np.dtype | None:
    return None if state.optimizer is None else state.optimizer.wire_dtype
