"""GPU arrays through a host back end, so that several ranks can share one GPU."""

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Backend
from dpar.comm.gpu import Gpu


class StagedBackend:
    """Copies to pinned memory, runs the collective on `host`, and copies back to `gpu`."""

    def __init__(self, gpu: Gpu, host: Backend) -> None:
        self._gpu, self._host = gpu, host

    def allreduce(self, buffer: Buffer, op: str) -> None:
        (staged,) = self._gpu.download(buffer)
        self._host.allreduce(staged, op)
        self._gpu.upload(staged, buffer)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        (staged,) = self._gpu.download(buffer)
        self._host.broadcast(staged, root)
        self._gpu.upload(staged, buffer)

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        source, result = self._gpu.download(mine, room_for=everyones)
        self._host.allgather(source, result)
        self._gpu.upload(result, everyones)

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None:
        source, result = self._gpu.download(whole, room_for=mine)
        self._host.reduce_scatter(source, result, op)
        self._gpu.upload(result, mine)
