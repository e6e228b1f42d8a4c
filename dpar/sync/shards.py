"""The buckets of a sharded optimizer, in which every element belongs to one rank."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Backend
from dpar.kernels.choose import Kernels, kernels_for
from dpar.kernels.cpu import CpuKernels
from dpar.kernels.table import Span
from dpar.sync.bucket import Bucket, Stream

if TYPE_CHECKING:
    from dpar.comm.backends.shm import ShmBackend


class Piece(NamedTuple):
    """The rows of a parameter that one rank updates."""

    rank: int
    rows: slice | None  # None for the whole tensor.


def parts_of(tensors: Iterable[tuple[int, Sequence[Piece]]], size: int) -> list[list[Span]]:
    """Each of `size` ranks' spans, given the number of elements and the pieces of each tensor."""
    parts: list[list[Span]] = [[] for _ in range(size)]
    for index, (elements, pieces) in enumerate(tensors):
        last = pieces[-1].rows
        row = elements if last is None else elements // last.stop
        for rank, rows in pieces:
            start, stop = (0, 1) if rows is None else (rows.start, rows.stop)
            parts[rank].append((index, start * row, (stop - start) * row))
    return parts


def padding_factor(parts: Sequence[Sequence[Span]]) -> float:
    """How many times more is sent because every part is padded to the longest."""
    lengths = [sum(count for *_, count in part) for part in parts]
    return len(lengths) * max(lengths) / max(1, sum(lengths))


class _InParts(Bucket):
    """Made with `parts`: the spans that each rank owns."""

    @cached_property
    def _own_kernels(self) -> Kernels:
        return kernels_for(
            self.table.part(self._group.rank), self._dtype, on_gpu=self.gpu is not None
        )

    @cached_property
    def _kernels_by_rank(self) -> list[CpuKernels]:
        return [CpuKernels(self.table.part(rank), self._dtype) for rank in range(self._group.size)]

    def _own_part(self, flat: Buffer) -> Buffer:
        width = flat.elements // self._group.size
        return flat.part(self._group.rank * width, width)


class ScatterBucket(_InParts):
    """A reduce-scatter: each rank gets the mean of its own spans, and keeps the rest as it was."""

    def transfer(self, flat: Buffer, backend: Backend) -> None:
        backend.reduce_scatter(flat, self._own_part(flat), "sum")

    def unpack(self, targets: Sequence[int], stream: Stream, window: int | None = None) -> None:
        own = self._own_part(self._buffer(window))
        self._own_kernels.memcpy_scatter(targets, own.address, 1.0, window, stream)

    def through(self, shm: "ShmBackend", sources: Sequence[int], targets: Sequence[int]) -> None:
        shm.reduce_scatter_packed(self._kernels_by_rank, sources, targets, self._scale)

    def _parts_in_a_slot(self) -> int:
        return self._group.size - 1


class GatherBucket(_InParts):
    """An allgather: each rank's spans overwrite the other ranks' copies of them."""

    def pack(self, sources: Sequence[int], stream: Stream, window: int | None = None) -> Buffer:
        flat = self._buffer(window)
        self._own_kernels.memcpy_gather(sources, self._own_part(flat).address, 1.0, window, stream)
        return flat

    def transfer(self, flat: Buffer, backend: Backend) -> None:
        backend.allgather(self._own_part(flat), flat)

    def through(self, shm: "ShmBackend", sources: Sequence[int], targets: Sequence[int]) -> None:
        shm.allgather_packed(self._kernels_by_rank, sources)
