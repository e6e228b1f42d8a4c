"""The allgather of a sharded optimizer: each rank passes the pieces it updated to the rest."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.sync import sizes
from dpar.sync.arriving import Arrivals, Transfer, wait_for_all
from dpar.sync.communicating import Communicating
from dpar.sync.exchange import Exchange
from dpar.sync.shards import GatherBucket
from dpar.sync.spans import padding_factor, parts_of
from dpar.sync.tracked import Piece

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
        self._exchange, self._arrivals = group.shared(Exchange), Arrivals()
        self._buckets: list[GatherBucket] = []
        self._key: list[object] = []
        self.finish = self._arrivals.finish
        # Weakly, so that a model which the program has dropped is freed.
        close = weakref.WeakMethod(self._close)
        group.on_close(lambda: (close() or wait_for_all)())

    def run(self, updated: list[Tensor]) -> None:
        """Overwrite this rank's copy of the others' pieces of `updated`. Collective."""
        with Communicating(self._group, "parameter gather"):
            key: list[object] = [(id(p), p.dtype, p.device, p.shape, p.stride()) for p in updated]
            if key != self._key:
                self._buckets, self._key = self._plan(updated), key
                self._arrivals.start_over()
            self._group.begin(f"gathering {len(updated)} updated parameters")
            transfers = []
            for bucket in self._buckets:
                parameters = [updated[index] for index in bucket.indices]
                addresses = [each.data_ptr() for each in parameters]
                background = self._overlaps(bucket.gpu)
                handle = self._exchange.start(bucket, addresses, background=background)
                if background:
                    transfers.append(Transfer(handle, parameters, addresses))
                else:
                    handle.wait(addresses)
            self._arrivals.add(transfers)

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

        buckets, total = [], sum(each.nbytes for each in updated)
        flats = {gpu: sizes.shared_flat(self._group, gpu, total) for gpu, _ in kinds}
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
                    flat = flats[gpu]
                    buckets.append(
                        GatherBucket(self._group, tensors, dtype, flat=flat, parts=parts)
                    )
                    tensors = {}
        return buckets

    def _close(self) -> None:
        self.finish()
        self._buckets, self._key = [], []


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


def rows_are_dense(tensor: Tensor) -> bool:
    """Whether each run of rows of a dense tensor is one block of memory."""
    return tensor.numel() > 1 and tensor.stride(0) * len(tensor) == tensor.numel()
