"""Tensors of which each rank owns some, and has to pass its own to all the others."""

from collections.abc import Sequence
from typing import cast

from dpar.comm.arrays import Buffer
from dpar.comm.channel import Channel
from dpar.comm.flat import allocate, make_kernels
from dpar.kernels.cpu import CpuKernels


class Shares:
    """`shares[rank]` is this process's copy of what `rank` owns, all of one dtype and device."""

    def __init__(self, channel: Channel, shares: Sequence[Sequence[Buffer]]) -> None:
        self._channel = channel
        first = next(tensor for share in shares for tensor in share)
        self._dtype, self._gpu = first.dtype, first.gpu
        self._addresses = [[tensor.address for tensor in share] for share in shares]
        self._kernels = [
            make_kernels(
                channel,
                [tensor.elements for tensor in share],
                [self._dtype] * len(share),
                self._dtype,
                self._gpu is not None,
            )
            for share in shares
        ]
        self._longest = max(kernels.table.flat_elements for kernels in self._kernels)
        self._memory: tuple[Buffer, object] | None = None

    def allgather(self) -> None:
        channel, longest = self._channel, self._longest
        if channel.streaming is not None and self._gpu is None:
            channel.streaming.allgather_packed(
                cast(list[CpuKernels], self._kernels), self._addresses
            )
            return
        if self._memory is None:
            self._memory = allocate(channel, longest * channel.size, self._dtype, self._gpu)
        flat = self._memory[0]
        mine = flat.part(channel.rank * longest, longest)
        self._kernels[channel.rank].memcpy_gather(self._addresses[channel.rank], mine.address)
        channel.backend_for(self._gpu).allgather(mine, flat)
        for rank, kernels in enumerate(self._kernels):
            if rank != channel.rank:
                theirs = flat.part(rank * longest, longest)
                kernels.memcpy_scatter(self._addresses[rank], theirs.address)
