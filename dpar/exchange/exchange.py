"""The one path by which tensors are averaged: pack a bucket, sum it over the ranks, unpack it.

    handle = exchange.start(bucket, sources)
    handle.wait(targets)

A strategy decides when each part happens, and the caller decides how long to hold the handle: not
at all, until backward ends (overlap), or until the next step (stale gradients).

All ranks start the same buckets in the same order; the caller has checked that. A bucket can be
started again only after its last handle was waited for.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from dpar.comm.gpu import Gpu
from dpar.comm.group import Group
from dpar.exchange.bucket import Bucket
from dpar.exchange.worker import Worker, start_workers
from dpar.kernels.cpu import CpuKernels


class Handle:
    """A bucket on its way. `finish` returns once later work may read the sum."""

    def __init__(self, bucket: Bucket, finish: Callable[[], object] = lambda: None) -> None:
        self._bucket, self._finish = bucket, finish

    def wait(self, targets: Sequence[int] | None = None) -> None:
        """Put the mean at the addresses in `targets`, or with None, only let the transfer end.

        On a GPU it is the current stream that waits, and not the host.
        """
        with self._bucket.scope():
            self._finish()
            if targets is not None:
                self._bucket.unpack(targets)


class Exchange:
    """Starts buckets by the strategy that suits their device. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._blocking = Blocking(group)
        self._on_host = self._blocking if group.shm is None else ThroughSharedMemory(group)
        self._background: dict[int | None, Blocking] = {}

    def start(self, bucket: Bucket, sources: Sequence[int], *, background: bool = False) -> Handle:
        """Begin to average the tensors at the addresses in `sources`.

        With `background`, they are packed now and travel while the caller goes on. Without it, the
        caller waits for the handle before it changes them or starts anything else.
        """
        if background:
            strategy = self.background(bucket.gpu)
        else:
            strategy = self._on_host if bucket.gpu is None else self._blocking
        with bucket.scope():
            return strategy.start(bucket, sources)

    def background(self, gpu: int | None) -> "Blocking":
        """The strategy for background transfers on `gpu`. The first call for it is collective."""
        if gpu not in self._background:
            group = self._group
            if gpu is not None and group.nccl is not None:
                self._background[gpu] = OnSideStream(group, group.gpu_at(gpu))
            elif gpu is None and (workers := start_workers(group)):
                self._background[gpu] = OnThreads(group, workers)
            else:
                self._background[gpu] = self._blocking
        return self._background[gpu]

    def drain(self) -> None:
        """Let every background transfer end."""
        for strategy in self._background.values():
            strategy.drain()


class Blocking:
    """The plain strategy, which the others refine: `start` packs and sums, `wait` unpacks."""

    def __init__(self, group: Group) -> None:
        self._group = group

    @property
    def overlaps(self) -> bool:
        """Whether `start` returns before the transfer ends."""
        return False

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        self._group.backend_for(bucket.gpu).allreduce(bucket.pack(sources), "sum")
        return Handle(bucket)

    def drain(self) -> None:
        """Nothing is in flight."""


class ThroughSharedMemory(Blocking):
    """On one CPU host: `wait` packs, sums and unpacks one cache-sized window after another."""

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        return _StreamingHandle(self._group, bucket, sources)


class _StreamingHandle(Handle):
    def __init__(self, group: Group, bucket: Bucket, sources: Sequence[int]) -> None:
        self._shm, self._bucket, self._sources = group.shm, bucket, sources

    def wait(self, targets: Sequence[int] | None = None) -> None:
        assert self._shm is not None
        kernels = cast(CpuKernels, self._bucket.kernels)
        targets = targets or [0] * len(self._sources)
        self._shm.allreduce_packed(kernels, self._sources, targets, self._bucket.scale)


class OnSideStream(Blocking):
    """NCCL on a stream of its own. It is the group's one communicator, so calls keep one order."""

    def __init__(self, group: Group, gpu: Gpu) -> None:
        super().__init__(group)
        self._gpu = gpu
        # Oldest first, each with the event that follows its sum. Holding a bucket keeps its memory
        # from being reused while the side stream works on it.
        self._in_flight: dict[Any, Bucket] = {}
        with gpu.scope(torch_stream=False):
            self._stream, self._packed = gpu.side_stream(), gpu.event()
        group.on_close(self.drain)

    @property
    def overlaps(self) -> bool:
        return self._group.nccl is not None and self._group.nccl.is_alone_on_gpu

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        if not self.overlaps:
            return super().start(bucket, sources)
        flat, summed = bucket.pack(sources), self._gpu.event()
        self._packed.record(self._gpu.current_stream())
        self._stream.wait_event(self._packed)
        with self._stream:
            self._group.backend_for(bucket.gpu).allreduce(flat, "sum")
        summed.record(self._stream)

        self._in_flight[summed] = bucket
        return Handle(bucket, partial(self._finish, summed))

    def drain(self) -> None:
        for summed, bucket in list(self._in_flight.items()):
            Handle(bucket, partial(self._finish, summed)).wait()

    def _finish(self, summed: Any) -> None:
        self._gpu.current_stream().wait_event(summed)
        while summed in self._in_flight:  # The earlier ones have ended too.
            del self._in_flight[next(iter(self._in_flight))]


class OnThreads(Blocking):
    """Threads with host back ends of their own, which take the buckets in turn."""

    def __init__(self, group: Group, workers: Sequence[Worker]) -> None:
        super().__init__(group)
        self._workers = deque(workers)

    @property
    def overlaps(self) -> bool:
        return True

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        self._workers.rotate()
        return Handle(bucket, self._workers[0].submit(bucket.pack(sources), owner=bucket))

    def drain(self) -> None:
        for worker in self._workers:
            worker.drain()
