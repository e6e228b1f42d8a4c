"""The allgather of a sharded optimizer: each rank passes the parameters it updated to the rest."""

from collections.abc import Sequence
from typing import cast

from dpar.comm.arrays import Buffer
from dpar.comm.group import Group
from dpar.exchange.bucket import allocate
from dpar.kernels.choose import make_kernels
from dpar.kernels.cpu import CpuKernels


class ShardGather:
    """`shards[rank]` is this process's copy of what `rank` owns, all of one dtype and device."""

    def __init__(self, group: Group, shards: Sequence[Sequence[Buffer]]) -> None:
        self._group = group
        first = next(tensor for shard in shards for tensor in shard)
        self._dtype, self._gpu = first.dtype, first.gpu
        self._addresses = [[tensor.address for tensor in shard] for shard in shards]
        self._kernels = [
            make_kernels(
                [tensor.elements for tensor in shard],
                [self._dtype] * len(shard),
                self._dtype,
                on_gpu=self._gpu is not None,
            )
            for shard in shards
        ]
        self._longest = max(kernels.table.flat_elements for kernels in self._kernels)
        self._flat: Buffer | None = None
        self._owner: object = None  # Keeps `_flat` allocated.

    def run(self) -> None:
        """Overwrite this process's copy of every other rank's shard with that rank's."""
        group, longest = self._group, self._longest
        if group.shm is not None and self._gpu is None:
            group.shm.allgather_packed(cast(list[CpuKernels], self._kernels), self._addresses)
            return
        with group.scope(self._gpu, torch_stream=True):
            if self._flat is None:
                elements = longest * group.size
                self._flat, self._owner = allocate(group, elements, self._dtype, self._gpu)
            mine = self._flat.part(group.rank * longest, longest)
            self._kernels[group.rank].memcpy_gather(self._addresses[group.rank], mine.address)
            group.backend_for(self._gpu).allgather(mine, self._flat)
            for rank, kernels in enumerate(self._kernels):
                if rank != group.rank:
                    theirs = self._flat.part(rank * longest, longest)
                    kernels.memcpy_scatter(self._addresses[rank], theirs.address)
