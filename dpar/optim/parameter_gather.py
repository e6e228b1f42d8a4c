"""The allgather of a sharded optimizer: each rank passes the pieces it updated to the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.sync import arriving, sizes
from dpar.sync.bucket import Flat
from dpar.sync.communicating import Communicating, current_stream
from dpar.sync.exchange import Exchange
from dpar.sync.shards import GatherBucket, Piece, padding_factor, parts_of

# A bucket whose parts are less even than this is joined with the next.
_MOST_PADDING = 1.25


class ParameterGather:
    """With `arrival`, a parameter's place in backward, the transfers overlap the next forward."""

    def __init__(
        self,
        group: Group,
        pieces: Mapping[Tensor, list[Piece]],
        arrival: Callable[[Tensor], int] | None,
    ) -> None:
        self._group, self._pieces, self._arrival = group, pieces, arrival
        self._exchange = group.shared(Exchange)
        self._buckets: list[GatherBucket] = []
        self._key: list[object] = []
        self._safe: set[int] = set()  # See arriving.py.

    def run(self, updated: list[Tensor]) -> None:
        """Overwrite this rank's copy of the others' pieces of `updated`. Call it after a check."""
        group, transfers = self._group, []
        with Communicating(group, "parameter gather"):
            key: list[object] = [(id(p), p.dtype, p.device, p.shape, p.stride()) for p in updated]
            if is_new := key != self._key:
                self._buckets, self._key, self._safe = self._plan(updated), key, set()
            stream = current_stream(group)
            for bucket in self._buckets:
                parameters = [updated[index] for index in bucket.indices]
                addresses = list(map(Tensor.data_ptr, parameters))
                if self._overlaps(bucket.gpu):
                    handle = self._exchange.start_in_place(bucket, addresses, stream)
                    transfers.append(
                        arriving.Transfer(group, handle, parameters, addresses, stream)
                    )
                else:
                    self._exchange.start(bucket, addresses, stream).wait(addresses, stream)
            arriving.watch(transfers, self._safe, is_trial=is_new)

    def _overlaps(self, gpu: int | None) -> bool:
        return self._arrival is not None and (gpu is not None or self._group.shm is None)

    def _plan(self, updated: list[Tensor]) -> list[GatherBucket]:
        order, arrival = list(range(len(updated))), self._arrival
        if arrival is not None:  # Forward needs first what backward reaches last.
            order.sort(key=lambda index: -arrival(updated[index]))
        kinds: dict[tuple[int | None, np.dtype], dict[int, Buffer]] = defaultdict(dict)
        for index in order:
            parameter = updated[index]
            if not is_dense(parameter) or (
                len(self._pieces[parameter]) > 1 and not rows_are_dense(parameter)
            ):
                raise JobError(
                    f"a sharded parameter of shape {list(parameter.shape)} has changed its "
                    "strides; lay the model out before wrapping its optimizer"
                )
            buffer = buffer_of(parameter).as_real()
            kinds[buffer.gpu, buffer.dtype][index] = buffer

        buckets, window = [], int(sizes.GATHER_SHARE * sizes.SPARE_BYTES)
        flats = {gpu: Flat(self._group, gpu, None if gpu is None else window) for gpu, _ in kinds}
        for (gpu, dtype), members in kinds.items():
            runs = [list(members)]
            if self._overlaps(gpu):
                nbytes = {index: each.nbytes for index, each in members.items()}
                runs = sizes.cut(nbytes, on_gpu=gpu is not None, small_ends=True)
            tensors: dict[int, Buffer] = {}
            for run in runs:
                tensors |= {index: members[index] for index in run}
                owned = ((each.elements, self._pieces[updated[i]]) for i, each in tensors.items())
                parts = parts_of(owned, self._group.size)
                if run is runs[-1] or padding_factor(parts) <= _MOST_PADDING:
                    buckets.append(GatherBucket(self._group, tensors, dtype, flats[gpu], parts))
                    tensors = {}
        return buckets


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


def rows_are_dense(tensor: Tensor) -> bool:
    """Whether each run of rows of a dense tensor is one block of memory."""
    return tensor.numel() > 1 and tensor.stride(0) * len(tensor) == tensor.numel()
