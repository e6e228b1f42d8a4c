"""The one path by which tensors are exchanged: pack a bucket, run its collective, unpack it.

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
from dpar.sync.bucket import Bucket
from dpar.sync.worker import Worker, start_workers


class Handle:
    """A bucket on its way. `finish` returns once later work may read the result."""

    def __init__(self, bucket: Bucket, finish: Callable[[], object] = lambda: None) -> None:
        self._bucket, self._finish = bucket, finish

    def wait(self, targets: Sequence[int] | None = None) -> None:
        """Put the result at the addresses in `targets`, or with None, only let the transfer end.

        On a GPU it is the current stream that waits, and not the host.
        """
        with self._bucket.scope():
            self._finish()
            if targets is not None and not self._bucket.is_streamed:
                self._bucket.unpack(targets)


class _AllAtOnce(Handle):
    """For strategies that must know the targets before they can begin."""

    def __init__(self, run: Callable[[Sequence[int]], object], tensors: int) -> None:
        self._run, self._tensors = run, tensors

    def wait(self, targets: Sequence[int] | None = None) -> None:
        self._run(targets or [0] * self._tensors)


class Exchange:
    """Starts buckets by the strategy that suits their device. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._blocking = Blocking(group)
        self._on_host = self._blocking if group.shm is None else ThroughSharedMemory(group)
        self._background: dict[int | None, Blocking] = {}

    def start(self, bucket: Bucket, sources: Sequence[int], *, background: bool = False) -> Handle:
        """Begin to exchange the tensors at the addresses in `sources`.

        With `background`, they are packed now and travel while the caller goes on. Without it, the
        caller waits for the handle before it changes them or starts anything else.

        A bucket that `is_streamed` has nowhere to keep its result. In the background it therefore
        overwrites its sources, which nothing may touch until the handle has been waited for.
        """
        if bucket.is_streamed:
            stream = partial(
                cast(OnSideStream, self.background(bucket.gpu)).stream, bucket, sources
            )
            if background:
                return stream(sources)
            return _AllAtOnce(lambda targets: stream(targets).wait(), len(sources))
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
            if gpu is not None:
                self._background[gpu] = OnSideStream(group, group.gpu_at(gpu))
            elif workers := start_workers(group):
                self._background[gpu] = OnThreads(group, workers)
            else:
                self._background[gpu] = self._blocking
        return self._background[gpu]

    def drain(self) -> None:
        """Let every background transfer end."""
        for strategy in self._background.values():
            strategy.drain()


class Blocking:
    """The plain strategy, which the others refine: `start` packs and sends, `wait` unpacks."""

    def __init__(self, group: Group) -> None:
        self._group = group

    @property
    def overlaps(self) -> bool:
        """Whether `start` returns before the transfer ends."""
        return False

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        bucket.transfer(bucket.pack(sources), self._group.backend_for(bucket.gpu))
        return Handle(bucket)

    def drain(self) -> None:
        """Nothing is in flight."""


class ThroughSharedMemory(Blocking):
    """On one CPU host: `wait` packs, sends and unpacks one cache-sized window after another."""

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        assert self._group.shm is not None
        return _AllAtOnce(partial(bucket.through, self._group.shm, sources), len(sources))


class OnSideStream(Blocking):
    """A GPU's second stream. It uses the group's one NCCL communicator, so calls keep one order."""

    def __init__(self, group: Group, gpu: Gpu) -> None:
        super().__init__(group)
        self._gpu = gpu
        # Oldest first, each with the event that follows its transfer. Holding a bucket keeps its
        # memory from being reused while the side stream works on it.
        self._in_flight: dict[Any, Bucket] = {}
        with gpu.scope(torch_stream=False):
            self._stream, self._ready = gpu.side_stream(), gpu.event()
        group.on_close(self.drain)

    @property
    def overlaps(self) -> bool:
        return self._group.nccl is not None and self._group.nccl.is_alone_on_gpu

    def start(self, bucket: Bucket, sources: Sequence[int]) -> Handle:
        if not self.overlaps:
            return super().start(bucket, sources)
        backend = self._group.backend_for(bucket.gpu)
        return self._queue(bucket, partial(bucket.transfer, bucket.pack(sources), backend))

    def stream(self, bucket: Bucket, sources: Sequence[int], targets: Sequence[int]) -> Handle:
        """Pack, send and unpack one window after another, all on the side stream.

        That stream orders every use of the shared buffer, so backward never waits for it to free.
        """
        backend = self._group.backend_for(bucket.gpu)

        def work() -> None:
            for window in range(bucket.table.windows):
                bucket.transfer(bucket.pack(sources, window), backend)
                bucket.unpack(targets, window)

        with bucket.scope():
            bucket.flat.address()  # From torch's pool, which only torch's stream can reach.
            handle = self._queue(bucket, work)
        if not self.overlaps:
            handle.wait()
        return handle

    def drain(self) -> None:
        for done, bucket in list(self._in_flight.items()):
            Handle(bucket, partial(self._finish, done)).wait()

    def _queue(self, bucket: Bucket, work: Callable[[], None]) -> Handle:
        self._ready.record(self._gpu.current_stream())
        self._stream.wait_event(self._ready)
        with self._stream:
            work()
        done = self._gpu.event()
        done.record(self._stream)
        self._in_flight[done] = bucket
        return Handle(bucket, partial(self._finish, done))

    def _finish(self, done: Any) -> None:
        self._gpu.current_stream().wait_event(done)
        while done in self._in_flight:  # The earlier ones have ended too.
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
        transfer = partial(bucket.transfer, bucket.pack(sources))
        return Handle(bucket, self._workers[0].submit(transfer))

    def drain(self) -> None:
        for worker in self._workers:
            worker.drain()
