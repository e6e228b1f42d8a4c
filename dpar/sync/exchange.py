"""The one path by which tensors are exchanged: pack a bucket, run its collective, unpack it.

    exchange.start(bucket, sources, stream).wait(targets, stream)

The caller decides how long to hold the handle: not at all, until backward ends (overlap), or until
the next step (stale gradients). All ranks start the same buckets in the same order, and a bucket's
part of the flat buffer is free again once its handle has been waited for. For a bucket on a GPU,
the caller has selected that GPU, and `stream` is the one that uses the tensors.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dpar.comm.group import Group
from dpar.kernels.cuda import is_capturing
from dpar.sync.bucket import Bucket, Stream
from dpar.sync.worker import Worker, start_workers

Targets = Sequence[int] | None


class Handle(NamedTuple):
    """A bucket on its way."""

    # Puts the result at the targets' addresses, or with None only lets the transfer end. On a GPU
    # it is the stream that waits, and not the host.
    wait: Callable[[Targets, Stream], None]


class Exchange:
    """Moves buckets in the way that suits their device. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._workers: deque[Worker] | None = None
        self._side: Stream = None  # It uses the group's one NCCL communicator, to keep one order.
        self._packed: Any = None  # The event that it waits for.
        # Oldest first. Holding a bucket keeps its memory from being reused under that stream.
        self._in_flight: dict[Bucket, None] = {}
        group.on_close(self.drain)

    def overlaps(self, gpu: int | None) -> bool:
        """Whether transfers can run in the background. The first call for None is collective."""
        if gpu is not None:
            return self._group.nccl is not None and self._group.nccl.is_alone_on_gpu
        if self._workers is None:
            self._workers = deque(start_workers(self._group))
        return bool(self._workers)

    def start(
        self, bucket: Bucket, sources: Sequence[int], stream: Stream, *, background: bool = False
    ) -> Handle:
        """Begin to exchange the tensors at the addresses in `sources`.

        With `background`, they are packed now and travel while the caller goes on. Without it, or
        if the bucket is windowed, wait for the handle before changing them or starting another.
        """
        if bucket.gpu is not None:
            self._prepare(bucket, stream)
        if bucket.is_windowed:
            return Handle(partial(self._run_windows, bucket, sources))
        background = background and self.overlaps(bucket.gpu)
        if bucket.gpu is not None:
            return self._start_on_gpu(bucket, sources, stream, background)
        shm = self._group.shm
        if shm is not None and not background:  # This needs the targets before it can begin.
            nowhere = [0] * len(sources)
            return Handle(lambda targets, _: bucket.through(shm, sources, targets or nowhere))
        bucket.flat.allocate()
        if background and self._workers:
            self._workers.rotate()
            wait = self._workers[0].submit(partial(bucket.transfer, bucket.pack(sources, None)))
            return Handle(partial(_unpack, bucket, wait))
        bucket.transfer(bucket.pack(sources, None), self._group.host)
        return Handle(partial(_unpack, bucket, lambda: None))

    def start_in_place(self, bucket: Bucket, addresses: Sequence[int], stream: Stream) -> Handle:
        """In the background, for tensors that nothing touches until the handle is waited for.

        On a GPU they are unpacked on the side stream too, so many can share a small flat buffer.
        """
        if bucket.gpu is None:
            return self.start(bucket, addresses, stream, background=True)
        self._prepare(bucket, stream)
        if not self.overlaps(bucket.gpu):
            self._run_windows(bucket, addresses, addresses, stream)
            return Handle(lambda *_: None)
        self._run_windows(bucket, addresses, addresses, self._side_stream_after(stream))
        self._note_in_flight(bucket)
        return Handle(lambda _, stream: self._finish_on_gpu(bucket, None, stream))

    def drain(self) -> None:
        """Let every background transfer end."""
        for worker in self._workers or ():
            worker.drain()
        if (gpu := self._group.gpu) is not None and self._in_flight:
            with gpu.scope(torch_stream=True):
                self._finish_on_gpu([*self._in_flight][-1], None, gpu.current_stream())

    def abandon(self) -> None:
        """End the transfers of a capture that has failed. Its events are of no use afterwards."""
        try:
            self.drain()
        finally:
            self._in_flight.clear()

    def _prepare(self, bucket: Bucket, stream: Stream) -> None:
        if self._group.capture is not None:
            self._group.capture.buckets.add(bucket)
        elif is_capturing(stream):
            raise RuntimeError(
                "dpar cannot exchange gradients in a CUDA graph that it does not capture itself. "
                "Use dpar.graphed, or keep backward(), step() and mean_gradients() out of it."
            )
        if not bucket.flat.address:
            with stream:  # The memory comes from this stream's pool.
                bucket.flat.allocate()

    def _start_on_gpu(
        self, bucket: Bucket, sources: Sequence[int], stream: Stream, background: bool
    ) -> Handle:
        flat = bucket.pack(sources, stream)
        with self._side_stream_after(stream) if background else stream:
            bucket.transfer(flat, self._group.backend_for(bucket.gpu))
        if not background:
            return Handle(partial(_unpack, bucket, lambda: None))
        self._note_in_flight(bucket)
        return Handle(partial(self._finish_on_gpu, bucket))

    def _finish_on_gpu(self, bucket: Bucket, targets: Targets, stream: Stream) -> None:
        stream.wait_event(bucket.done)
        while bucket in self._in_flight:  # The earlier ones have ended too.
            del self._in_flight[next(iter(self._in_flight))]
        if targets is not None:
            bucket.unpack(targets, stream)

    def _run_windows(
        self, bucket: Bucket, sources: Sequence[int], targets: Targets, stream: Stream
    ) -> None:
        backend = self._group.backend_for(bucket.gpu)
        with stream:
            for window in range(bucket.table.windows):
                bucket.transfer(bucket.pack(sources, stream, window), backend)
                if targets is not None:
                    bucket.unpack(targets, stream, window)

    def _side_stream_after(self, stream: Stream) -> Stream:
        if self._side is None:
            assert self._group.gpu is not None
            self._side, self._packed = self._group.gpu.side_stream(), self._group.gpu.event()
        self._packed.record(stream)
        self._side.wait_event(self._packed)
        return self._side

    def _note_in_flight(self, bucket: Bucket) -> None:
        if bucket.done is None:
            bucket.done = self._group.gpu_at(bucket.gpu or 0).event()
        bucket.done.record(self._side)
        self._in_flight[bucket] = None


def _unpack(bucket: Bucket, wait: Callable[[], None], targets: Targets, stream: Stream) -> None:
    wait()
    if targets is not None:
        bucket.unpack(targets, None if bucket.gpu is None else stream)
