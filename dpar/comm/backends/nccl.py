"""NCCL through CuPy. Calls are queued on CuPy's current stream and return at once."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from dpar.comm.arrays import BYTE, Buffer
from dpar.comm.gpu import Gpu
from dpar.kernels import nans
from dpar.kernels.table import DTYPES as FLOATS
from dpar.monitor.waiter import Waiter
from dpar.util.current_gpu import sparing_captures

DATATYPES = {
    "bool": "NCCL_UINT8",
    "int8": "NCCL_INT8",
    "uint8": "NCCL_UINT8",
    "int32": "NCCL_INT32",
    "uint32": "NCCL_UINT32",
    "int64": "NCCL_INT64",
    "uint64": "NCCL_UINT64",
    "float16": "NCCL_FLOAT16",
    "bfloat16": "NCCL_BFLOAT16",
    "float32": "NCCL_FLOAT32",
    "float64": "NCCL_FLOAT64",
}
OPERATIONS = {"sum": "NCCL_SUM", "prod": "NCCL_PROD", "max": "NCCL_MAX", "min": "NCCL_MIN"}
_BOOLEAN_OPERATIONS = {"sum": "max", "prod": "min"}


class NcclBackend:
    """One NCCL communicator. Making it is collective; `from_rank_0` broadcasts its id."""

    _live: ClassVar["weakref.WeakSet[NcclBackend]"] = weakref.WeakSet()

    def __init__(
        self, gpu: Gpu, rank: int, size: int, waiter: Waiter, from_rank_0: Callable[[Any], Any]
    ) -> None:
        from cupy.cuda import nccl

        self._nccl, self._gpu, self._waiter, self._rank = nccl, gpu, waiter, rank
        self._float_types = {each: getattr(nccl, DATATYPES[each.name]) for each in FLOATS}
        unique_id = from_rank_0(nccl.get_unique_id() if rank == 0 else None)
        with gpu.scope(torch_stream=False), waiter.blocking():
            self._comm = nccl.NcclCommunicator(size, unique_id, rank)
            # NCCL runs a communicator's calls in order, so one event after the latest covers all.
            self._finished = gpu.event()
        self._queued_at: float | None = None
        self._seen_done: float | None = None
        self._polling = threading.Lock()  # The monitor must not poll a destroyed communicator.
        self._live.add(self)
        waiter.device_pending_since = self._pending_since

    @property
    def is_alone_on_gpu(self) -> bool:
        """Communicators that run at the same time on one GPU can deadlock."""
        return len(self._live) == 1

    def close(self) -> None:
        """Wait for the queued calls, and destroy the communicator."""
        with self._gpu.scope(torch_stream=False):
            self._waiter.wait(lambda: self._gpu.has_finished(self._finished))
            with self._polling:
                self._queued_at = self._seen_done = None
            with self._waiter.blocking():
                self._comm.destroy()
        self._live.discard(self)

    def allreduce(self, buffer: Buffer, op: str) -> None:
        if op == "sum" and buffer.dtype in self._float_types:
            self.sum(buffer, self._gpu.current_stream())
        else:
            self._reduce(self._comm.allReduce, buffer, buffer, 0, op)

    def sum(self, buffer: Buffer, stream: Any) -> None:
        """`allreduce` of floats on a given stream, by the short way that a step needs."""
        arguments = buffer.elements, self._float_types[buffer.dtype], self._nccl.NCCL_SUM
        if buffer.elements:
            self.queue(stream, self._comm.allReduce, buffer.address, buffer.address, *arguments)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        self._run(self._comm.broadcast, buffer, buffer, buffer.nbytes, self._nccl.NCCL_UINT8, root)

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        self._run(self._comm.allGather, mine, everyones, mine.nbytes, self._nccl.NCCL_UINT8)

    def reduce_scatter(self, whole: Buffer, mine: Buffer, op: str) -> None:
        self._reduce(self._comm.reduceScatter, whole, mine, self._rank * mine.elements, op)

    def all_to_all(self, outgoing: Sequence[Buffer], incoming: Sequence[Buffer]) -> None:
        """One group of sends and receives, which NCCL runs together."""

        def run_group(stream: int) -> None:
            self._nccl.groupStart()
            for peer, pair in enumerate(zip(outgoing, incoming, strict=True)):
                for call, buffer in zip((self._comm.send, self._comm.recv), pair, strict=True):
                    if buffer.elements:
                        call(buffer.address, buffer.nbytes, self._nccl.NCCL_UINT8, peer, stream)
            self._nccl.groupEnd()

        self.queue(self._gpu.current_stream(), run_group)

    def queue(self, stream: Any, call: Callable[..., None], *arguments: int) -> None:
        """Have the monitor time what `call(*arguments, stream.ptr)` puts on the stream."""
        # A communicator's first calls block while NCCL connects the ranks.
        self._waiter.waiting_since = now = time.monotonic()
        try:
            call(*arguments, stream.ptr)
        finally:
            self._waiter.waiting_since = None
        # A captured call only joins a graph, and an event recorded there could not be queried.
        # Asking the default stream can be an error while another stream captures.
        if not (stream.ptr and stream.is_capturing()):
            self._finished.record(stream)
            self._queued_at = now

    def _reduce(
        self, call: Callable[..., None], source: Buffer, target: Buffer, start: int, op: str
    ) -> None:
        """`target` gets the result for the elements of `source` from `start` on."""
        if op not in ("max", "min") or source.dtype not in FLOATS:
            self._run(call, source, target, *self._reduction(target, op))
            return
        # NCCL's max and min drop NaN, so a second reduction tells where any rank had one.
        marks, _owner = self._gpu.zeros(source.elements, BYTE)
        marked = marks.part(start, target.elements)
        nans.mark_nans(source.address, marks.address, source.elements, source.dtype)
        self._run(call, source, target, *self._reduction(target, op))
        self._run(call, marks, marked, *self._reduction(marked, "max"))
        nans.restore_nans(target.address, marked.address, target.elements, target.dtype)

    def _reduction(self, buffer: Buffer, op: str) -> tuple[int, int, int]:
        if buffer.dtype.kind == "b":
            op = _BOOLEAN_OPERATIONS.get(op, op)
        if op == "sum":
            buffer = buffer.as_real()
        if buffer.dtype.name not in DATATYPES:
            raise TypeError(f"NCCL has no {op} of {buffer.dtype}; cast the array, or use the CPU")
        datatype = getattr(self._nccl, DATATYPES[buffer.dtype.name])
        return buffer.elements, datatype, getattr(self._nccl, OPERATIONS[op])

    def _run(self, call: Callable[..., None], source: Buffer, target: Buffer, *rest: int) -> None:
        if source.elements:
            self.queue(self._gpu.current_stream(), call, source.address, target.address, *rest)

    def _pending_since(self) -> float | None:
        """Runs on the monitor's thread. After an error, NCCL's kernel usually never ends."""
        with self._polling:
            queued_at = self._queued_at
            if queued_at == self._seen_done:
                return None
            self._gpu.use_on_this_thread()
            with sparing_captures():
                self._comm.check_async_error()
                if not self._gpu.has_finished(self._finished):
                    return queued_at
            self._seen_done = queued_at
            return None
