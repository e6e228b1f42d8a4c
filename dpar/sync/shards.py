"""The buckets of a sharded optimizer, in which every element belongs to one rank."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Backend
from dpar.kernels.choose import Kernels
from dpar.kernels.cpu import CpuKernels
from dpar.sync.bucket import Bucket

if TYPE_CHECKING:
    from dpar.comm.backends.shm import ShmBackend


class _InParts(Bucket):
    """Made with `parts`: the spans that each rank owns."""

    @cached_property
    def _own_kernels(self) -> Kernels:
        return self._kernels_for(self.table.part(self._group.rank))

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

    def unpack(self, targets: Sequence[int], window: int | None = None) -> None:
        own = self._own_part(self._buffer(window))
        self._own_kernels.memcpy_scatter(targets, own.address, 1.0, window)

    def through(self, shm: "ShmBackend", sources: Sequence[int], targets: Sequence[int]) -> None:
        shm.reduce_scatter_packed(self._kernels_by_rank, sources, targets, self._scale)

    def _parts_in_a_slot(self) -> int:
        return self._group.size - 1


class GatherBucket(_InParts):
    """An allgather: each rank's spans overwrite the other ranks' copies of them."""

    def pack(self, sources: Sequence[int], window: int | None = None) -> Buffer:
        flat = self._buffer(window)
        self._own_kernels.memcpy_gather(sources, self._own_part(flat).address, 1.0, window)
        return flat

    def transfer(self, flat: Buffer, backend: Backend) -> None:
        backend.allgather(self._own_part(flat), flat)

    def through(self, shm: "ShmBackend", sources: Sequence[int], targets: Sequence[int]) -> None:
        shm.allgather_packed(self._kernels_by_rank, sources)
