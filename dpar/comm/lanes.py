"""Lanes run allreduces in the order given, while the caller goes on computing."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from dpar.comm.arrays import Buffer
from dpar.comm.backends.base import Backend
from dpar.comm.backends.nccl import NcclBackend
from dpar.comm.gpu import Gpu
from dpar.comm.watch.group import Group, Wait

# The thread shares its core with backward, and only has to keep the socket buffers filled.
_BACKGROUND_NAP_S = 0.001


class Lane(Protocol):
    @property
    def overlaps(self) -> bool: ...

    def submit(self, buffer: Buffer, owner: object) -> None:
        """`owner` is kept alive, and with it the memory, until the allreduce has ended."""

    def drain(self, but_last: int = 0) -> None:
        """Order the caller's later work after everything submitted, or at least all `but_last`."""


class DirectLane:
    """For back ends that cannot work in the background."""

    overlaps = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def submit(self, buffer: Buffer, owner: object) -> None:
        self._backend.allreduce(buffer, "sum")

    def drain(self, but_last: int = 0) -> None:
        """Everything submitted has finished."""


class StreamLane:
    """A side stream on the one NCCL communicator, which thus keeps a single order of calls."""

    def __init__(self, gpu: Gpu, backend: NcclBackend) -> None:
        self._gpu, self._backend = gpu, backend
        self._owners: set[object] = set()
        with gpu.scope(None):
            self._stream, self._event = gpu.side_stream(), gpu.event()

    @property
    def overlaps(self) -> bool:
        return self._backend.is_alone_on_gpu

    def submit(self, buffer: Buffer, owner: object) -> None:
        if not self.overlaps:
            self._backend.allreduce(buffer, "sum")
            return
        self._event.record(self._gpu.current_stream())
        self._stream.wait_event(self._event)
        self._owners.add(owner)
        with self._stream:
            self._backend.allreduce(buffer, "sum")

    def drain(self, but_last: int = 0) -> None:
        self._event.record(self._stream)
        self._gpu.current_stream().wait_event(self._event)
        self._owners.clear()


class ThreadLane:
    """A thread with a host back end of its own."""

    overlaps = True

    def __init__(self, connect: Callable[[Wait], Backend], group: Group) -> None:
        self._backend, self._group = connect(self._wait), group
        self._queue: queue.SimpleQueue[Buffer | None] = queue.SimpleQueue()
        self._owners: set[object] = set()
        self._submitted = self._finished = 0
        self._idle = threading.Event()
        self._error: Exception | None = None
        self._awaited = self._closed = False
        self._thread = threading.Thread(target=self._run, name="dpar-lane", daemon=True)
        self._thread.start()

    def submit(self, buffer: Buffer, owner: object) -> None:
        self._owners.add(owner)
        self._submitted += 1
        self._queue.put(buffer)

    def drain(self, but_last: int = 0) -> None:
        self._awaited = True
        while self._finished < self._submitted - but_last and self._error is None:
            with self._group.blocking():
                self._idle.wait()
            self._idle.clear()
        self._awaited = False
        if self._error is not None:
            raise self._error
        if not but_last:
            self._owners.clear()

    def close(self) -> None:
        """Finish what is in flight, since MPI must not be finalised under it."""
        self._awaited = True
        self._queue.put(None)
        self._thread.join(self._group.timeout_s)
        self._closed = True
        self._thread.join()

    def _run(self) -> None:
        try:
            while (buffer := self._queue.get()) is not None:
                self._backend.allreduce(buffer, "sum")
                self._finished += 1
                self._idle.set()
        except Exception as error:
            self._error = error
            self._idle.set()

    def _wait(self, ready: Callable[[], object]) -> None:
        # One poll moves only one stage of an MPI transfer along.
        while not any(ready() for _ in range(8)):
            if self._closed:
                raise TimeoutError("the other ranks never joined a background allreduce")
            time.sleep(_BACKGROUND_NAP_S / 10 if self._awaited else _BACKGROUND_NAP_S)


class AlternatingLane:
    """Lanes that take turns, so that one fills the link while another is between messages."""

    overlaps = True

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = deque(lanes)  # The one that was used last comes first.

    def submit(self, buffer: Buffer, owner: object) -> None:
        self._lanes.rotate()
        self._lanes[0].submit(buffer, owner)

    def drain(self, but_last: int = 0) -> None:
        for age, lane in enumerate(self._lanes):
            lane.drain(len(range(age, but_last, len(self._lanes))))
