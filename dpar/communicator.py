"""The communicator: the collectives that users call."""

import math
import pickle
import re
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dpar.comm import start
from dpar.comm.all_to_all import all_to_all
from dpar.comm.arrays import (
    Buffer,
    buffer_of,
    contiguous,
    copy_back,
    empty_like,
    is_tensor,
    on_host,
)
from dpar.comm.autograd import gradients, has_history, needs_gradient, pickled_for_allgather
from dpar.comm.backends.base import OPERATIONS
from dpar.comm.group import NO_SCOPE, Group
from dpar.comm.messages import FIRST_USER_TAG, Transfer
from dpar.errors import JobError
from dpar.monitor.membership import membership
from dpar.sync.bucket import Bucket, wire_dtype_for
from dpar.sync.exchange import Exchange
from dpar.util.uncompiled import uncompiled

if TYPE_CHECKING:
    from mpi4py import MPI

Array = TypeVar("Array")
Value = TypeVar("Value")

_BACKENDS = ("auto", "nccl", "shm", "mpi")
_DEVICES = ("auto", "cpu", "cuda")
_BUCKETS_KEPT = 4
_LARGEST_TAG = 1_000_000  # MPICH and Open MPI allow more.

_whole_job: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
_listeners: list[Callable[["Communicator"], object]] = []


def create_communicator(
    backend: str = "auto",
    *,
    mpi_comm: "MPI.Intracomm | None" = None,
    timeout: float = 600,
    device: str = "auto",
    exclude_gpus: Collection[int] = (),
    lock_gpus: bool = False,
    progress_timeout: float | None = None,
    logical_ranks: int | None = None,
) -> "Communicator":
    """Join the ranks that mpiexec started. Without it, be one rank. Collective.

    From here on, a rank that raises, exits early or stalls ends the whole job, with a message that
    names it. A job in which no rank advances gets a warning after `timeout`, with their stacks.

    Args:
        backend: "nccl" for GPUs, "shm" for shared memory in a host and MPI between hosts, "mpi"
            for plain MPI, or "auto" for nccl where there are GPUs and shm elsewhere.
        mpi_comm: An mpi4py communicator whose ranks to join, instead of all.
        timeout: The seconds that a rank waits for the others before it ends the job.
        device: "cpu", "cuda", or "auto" for a GPU if there is one, except with shm.
        exclude_gpus: CUDA device numbers that this rank must not take.
        lock_gpus: Pass over GPUs that another dpar job has locked, and lock those taken.
        progress_timeout: The seconds after which such a job is ended. The newest open
            communicator that gives this decides for the process, and math.inf means never.
        logical_ranks: Have loaders give each batch as `Parts`, of which a full one has this many.
            Training then gives the same bits on any number of ranks up to this.
    """
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    if device not in _DEVICES:
        raise ValueError(f"device must be one of {', '.join(_DEVICES)}, not {device!r}")
    if backend == "nccl" and device == "cpu":
        raise JobError('the nccl back end needs GPUs; on the CPU, set backend to "auto"')
    _check_timeout(timeout)
    if progress_timeout is not None and not progress_timeout > 0:
        raise ValueError(
            "progress_timeout must be a positive number of seconds or None, "
            f"not {progress_timeout!r}"
        )
    is_a_count = isinstance(logical_ranks, int | np.integer) and logical_ranks is not True
    if logical_ranks is not None and not (is_a_count and logical_ranks > 0):
        raise ValueError(f"logical_ranks must be a positive integer or None, not {logical_ranks!r}")

    group = start.connect(mpi_comm, timeout, shared_memory=backend != "mpi")
    group.watch_progress(progress_timeout)
    if group.size > 1:
        parts = f", logical_ranks={logical_ranks}" if logical_ranks else ""
        group.check(f"create_communicator(backend={backend!r}, device={device!r}{parts})")
        start.share_cores(group)
    if logical_ranks:
        start.use_logical_ranks(group, int(logical_ranks))
    if device == "cuda" or (device == "auto" and backend != "shm"):
        start.take_gpu(
            group,
            required=device == "cuda" or backend == "nccl",
            nccl=backend in ("auto", "nccl"),
            excluded=exclude_gpus,
            lock=lock_gpus,
        )
    comm = Communicator(group)
    if mpi_comm is None:
        _whole_job.add(comm)
        for listener in list(_listeners):
            listener(comm)
    return comm


def on_communicator(listener: Callable[["Communicator"], object]) -> None:
    """Call `listener` with each open communicator of the whole job, now and as they are created."""
    _listeners.append(listener)
    for comm in list(_whole_job):
        if group_of(comm).guard.is_open:
            listener(comm)


class Communicator:
    """A group of ranks. Make one with `create_communicator` or `split`.

    Collectives take NumPy, CuPy and torch arrays, and give every rank bit-identical results. Each
    first checks that all ranks made the same call, and raises MismatchError on all of them if not.
    One thread may use a communicator at a time. `allgather` is differentiable, and backward raises
    JobError if it reaches the result of any other collective on arrays.

    Attributes:
        rank, size: This process's number, from 0, and the number of ranks.
        local_rank, local_size: The same among the ranks of this host.
        hosts: The name of each rank's host.
        device: "cpu" or "cuda:N".
        backend: "nccl", "shm" or "mpi".
        logical_ranks: As given to `create_communicator`.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buckets: dict[tuple[object, ...], Bucket] = {}
        group.on_close(self._buckets.clear)
        self.rank, self.size, self.hosts = group.rank, group.size, tuple(group.hosts)
        self.local_rank = group.local_ranks.index(group.rank)
        self.local_size, self.logical_ranks = len(group.local_ranks), group.logical_ranks
        self.device = "cpu" if group.gpu is None else f"cuda:{group.gpu.index}"
        self.backend = "nccl" if group.nccl else "shm" if group.uses_shared_memory else "mpi"

    def __repr__(self) -> str:
        return (
            f"<dpar communicator: rank {self.rank} of {self.size}, {self.backend}, {self.device}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Communicator":
        return self

    def __reduce__(self) -> str:
        raise TypeError("a communicator belongs to its process and cannot be pickled")

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Close, unless the block ends in an exception: the other ranks may then be anywhere."""
        if error is None:
            self.close()
        elif isinstance(error, SystemExit) and self.size > 1:
            membership().expect_exit(error)

    @uncompiled
    def close(self) -> None:
        """Free the MPI and NCCL communicators, threads and memory. Collective the first time.

        Communicators from `split` stay open. Optimizers that were wrapped with this one can no
        longer average gradients, and their parameters get plain local ones again.
        """
        if self._group.guard.is_open:
            self._group.close()

    @uncompiled
    def split(self, color: int, key: int = 0) -> "Communicator":
        """A communicator of the ranks that gave this `color`, ordered by `key` and then rank."""
        with self._group.guard:
            return Communicator(start.split(self._group, color, key))

    @uncompiled
    def subgroup(
        self, ranks: Sequence[int], *, timeout: float | None = None, device: str | None = None
    ) -> "Communicator":
        """A communicator of `ranks`, in that order. Unlike `split`, only those ranks call this.

        Args:
            ranks: Ranks of this communicator, with this one among them.
            timeout: In place of this communicator's. It also limits the wait for the other ranks.
            device: "cuda:N", for a GPU that this rank has chosen itself.
        """
        ranks = list(ranks)
        for rank in ranks:
            self._check_rank("each of ranks", rank)
        if self.rank not in ranks or len(set(ranks)) < len(ranks):
            raise ValueError(f"ranks must hold rank {self.rank}, and none twice, but is {ranks}")
        if not (device is None or re.fullmatch(r"cuda:\d+", device)):
            raise ValueError(f'device must be None or like "cuda:0", not {device!r}')
        timeout = self._group.waiter.timeout_s if timeout is None else timeout
        _check_timeout(timeout)
        self._group.guard.require_open()
        gpu = None if device is None else int(device.removeprefix("cuda:"))
        return Communicator(start.subgroup(self._group, ranks, timeout, gpu))

    @uncompiled
    def allreduce(self, a: Array, op: str = "sum") -> Array:
        """Combine `a` over the ranks, in place, and return it. `op` is sum, prod, max or min."""
        dense = contiguous(a, writable=True)
        buffer = buffer_of(dense)
        _check_operation(op, buffer)
        with self._group.guard, self._scope(dense, buffer):
            in_graph = self._begin(f"allreduce ({op})", dense, buffer, has_history(a))
            self._group.backend_for(buffer.gpu).allreduce(buffer, op)
        copy_back(a, dense)
        if in_graph:
            gradients().refuse_backward("allreduce", [], [a])
        return a

    @uncompiled
    def broadcast(self, a: Array, root: int = 0) -> Array:
        """Overwrite `a` with that of the rank `root`, in place, and return it."""
        self._check_rank("root", root)
        dense = contiguous(a, writable=self.rank != root)
        buffer = buffer_of(dense)
        with self._group.guard, self._scope(dense, buffer):
            in_graph = self._begin(f"broadcast from rank {root}", dense, buffer, has_history(a))
            self._group.backend_for(buffer.gpu).broadcast(buffer, root)
        if self.rank != root:
            copy_back(a, dense)
        if in_graph:
            gradients().refuse_backward("broadcast", [], [a])
        return a

    @uncompiled
    def allgather(self, a: Array, *, out: Array | None = None) -> Array:
        """Every rank's `a`, in `out` or a new array of shape `(size, *a.shape)`.

        Without `out` it is differentiable, as `global_cat` is.
        """
        dense = contiguous(a)
        buffer, result = buffer_of(dense), _room(out, dense, (self.size, *dense.shape))
        with self._group.guard, self._scope(dense, buffer):
            in_graph = self._begin("allgather", dense, buffer, needs_gradient(a))
            self._group.backend_for(buffer.gpu).allgather(buffer, buffer_of(result))
        result = _filled(out, result)
        if in_graph and out is None:
            return gradients().allgathered(self._group, a, result)
        if in_graph:
            gradients().refuse_backward("allgather(out=...)", [a], [result])
        return result

    @uncompiled
    def reduce_scatter(self, a: Array, op: str = "sum", *, out: Array | None = None) -> Array:
        """Combine `a` over the ranks, and return this rank's equal part of its first dimension."""
        dense = contiguous(a)
        buffer = buffer_of(dense)
        _check_operation(op, buffer)
        if not dense.ndim or dense.shape[0] % self.size:
            raise ValueError(
                f"reduce_scatter cannot split shape {tuple(dense.shape)} among {self.size} ranks; "
                "pad the first dimension to a multiple of comm.size"
            )
        result = _room(out, dense, (dense.shape[0] // self.size, *dense.shape[1:]))
        with self._group.guard, self._scope(dense, buffer):
            in_graph = self._begin(f"reduce_scatter ({op})", dense, buffer, needs_gradient(a))
            self._group.backend_for(buffer.gpu).reduce_scatter(buffer, buffer_of(result), op)
        result = _filled(out, result)
        if in_graph:
            gradients().refuse_backward("reduce_scatter", [a], [result])
        return result

    @uncompiled
    def all_to_all(self, outgoing: Sequence[Array], incoming: Sequence[Array]) -> None:
        """Send `outgoing[r]` to each rank r, and fill `incoming[r]` with what r has for this one.

        The arrays may differ in size, or be empty.
        """
        if not len(outgoing) == len(incoming) == self.size:
            raise ValueError(
                f"all_to_all takes two lists with an array for each of the {self.size} ranks, "
                f"not of {len(outgoing)} and {len(incoming)}"
            )
        with self._group.guard:
            all_to_all(self._group, outgoing, incoming)

    @uncompiled
    def send(self, a: Any, to: int, tag: int = 0) -> Transfer:
        """Start sending `a` to the rank `to`. The result has `wait()` and `done()`."""
        self._check_rank("to", to)
        return self._transfer(a, to, tag, sends=True)

    @uncompiled
    def recv(self, a: Any, source: int | None = None, tag: int = 0) -> Transfer:
        """Start filling `a` with the next message with `tag` from `source`, or from any rank."""
        if source is not None:
            self._check_rank("source", source)
        return self._transfer(a, source, tag, sends=False)

    @uncompiled
    def mean_gradients(self, arrays: Iterable[Any]) -> None:
        """Replace each floating-point array by its mean over the ranks, in one packed exchange."""
        originals = list(arrays)
        dense = [contiguous(array, writable=True) for array in originals]
        by_device: dict[int | None, dict[int, Buffer]] = defaultdict(dict)
        layout = []
        for index, array in enumerate(dense):
            buffer = buffer_of(array).as_real()
            by_device[buffer.gpu][index] = buffer
            layout.append(_describe(array.dtype, array.shape, buffer.gpu is None))
        with self._group.guard:
            self._check_layout(layout)
            for gpu, buffers in by_device.items():
                addresses = [buffer.address for buffer in buffers.values()]
                with self._scope(dense[min(buffers)], buffers[min(buffers)]):
                    stream = None if gpu is None else self._group.gpu_at(gpu).current_stream()
                    bucket, exchange = (
                        self._bucket_for(stream, buffers),
                        self._group.shared(Exchange),
                    )
                    exchange.start(bucket, addresses, stream).wait(addresses, stream)
        for array, working_copy in zip(originals, dense, strict=True):
            copy_back(array, working_copy)
            if has_history(array):
                gradients().refuse_backward("mean_gradients", [], [array])

    @uncompiled
    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._group.check("barrier")

    @uncompiled
    def broadcast_object(self, value: Value, root: int = 0) -> Value:
        """The `value` of the rank `root`, which may be anything that pickles."""
        self._check_rank("root", root)
        return self._group.broadcast_object(value, root)

    @uncompiled
    def allgather_object(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order."""
        return list(map(pickle.loads, self._group.allgather_object(pickled_for_allgather(value))))

    @uncompiled
    def together(self, label: str, action: Callable[[], Value]) -> Value:
        """Return `action()`. If it raises InputError or JobError on any rank, raise that on all.

        The ranks can then handle the error in step. `label` names the work in fault reports.
        """
        return self._group.together(label, action)

    def on_rank_0(self, label: str, action: Callable[[], Value]) -> Value | None:
        """As `together`, but only rank 0 runs `action`. The others wait, and get None."""
        return self.together(label, action if self.rank == 0 else lambda: None)

    @uncompiled
    def require_same(self, subject: str, items: Iterable[str], fix: str = "") -> None:
        """Raise MismatchError on all ranks unless all give the same `items`.

        The message names `subject`, shows the first item that differs, and ends with `fix`.
        """
        self._group.require_same(subject, list(items), fix)

    def set_step(self, step: int) -> None:
        """Name the running step in fault reports. Wrapped optimizers count on from it."""
        self._group.status_record.step = step

    @property
    def communication_s(self) -> float:
        """The seconds that this rank's host has spent waiting and exchanging gradients so far."""
        return self._group.waiter.communication_s

    def _scope(self, array: Any, buffer: Buffer) -> AbstractContextManager[None]:
        if buffer.gpu is None:
            return NO_SCOPE
        return self._group.scope(buffer.gpu, torch_stream=is_tensor(array))

    def _begin(self, verb: str, array: Any, buffer: Buffer, in_graph: bool) -> bool:
        """Returns whether `array` is a tensor, and any rank's is `in_graph`."""
        label = f"{verb} of {_describe(array.dtype, array.shape, buffer.gpu is None)}"
        return bool(self._group.begin(label, in_graph).high) and is_tensor(array)

    def _check_layout(self, layout: list[str]) -> None:
        group, digest = self._group, zlib.crc32(";".join(layout).encode())
        if group.begin(f"mean_gradients of {len(layout)} arrays", digest).differ:
            columns = zip(*group.allgather_object(layout), strict=True)
            index, texts = next(each for each in enumerate(columns) if len(set(each[1])) > 1)
            fix = "Pass the same list on every rank."
            raise group.mismatch(f"array {index} of mean_gradients", texts, fix)

    def _transfer(self, array: Any, peer: int | None, tag: int, *, sends: bool) -> Transfer:
        group = self._group
        if not (isinstance(tag, int | np.integer) and 0 <= tag <= _LARGEST_TAG):
            raise ValueError(f"tag must be a whole number from 0 to {_LARGEST_TAG}, not {tag!r}")
        if group.mpi is None:
            raise ValueError("send and recv need a second rank, but there is only one")
        group.guard.require_open()
        staged = on_host(array, writable=not sends)
        form = _describe(staged.dtype, staged.shape, True)
        other = "any rank" if peer is None else f"rank {peer}"
        label = f"send of {form} to {other}" if sends else f"recv of {form} from {other}"
        label += f" with tag {tag}" if tag else ""
        group.status_record.record(group.waiter.sequence, label, label.encode())
        transfer = Transfer(group, staged, peer, FIRST_USER_TAG + tag, label, sends=sends)
        if not sends:
            transfer.on_arrival(partial(copy_back, array, staged))
        return transfer

    def _check_rank(self, name: str, rank: int) -> None:
        if not (isinstance(rank, int | np.integer) and 0 <= rank < self.size):
            raise ValueError(f"{name} must be a rank from 0 to {self.size - 1}, not {rank!r}")

    def _bucket_for(self, stream: Any, buffers: dict[int, Buffer]) -> Bucket:
        # Nothing orders two streams, so they cannot share a bucket.
        key = (stream, *((each.elements, each.dtype) for each in buffers.values()))
        if key not in self._buckets:
            if len(self._buckets) == _BUCKETS_KEPT:
                del self._buckets[next(iter(self._buckets))]
            self._buckets[key] = Bucket(self._group, buffers, wire_dtype_for(buffers))
        return self._buckets[key]


def group_of(comm: Communicator) -> Group:
    """How the core's upper layers reach what lies under `comm`. No client may import this."""
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"comm must come from dpar.create_communicator(), not {type(comm).__name__}"
        )
    return comm._group  # noqa: SLF001


@lru_cache(maxsize=4096)
def _describe(dtype: Any, shape: tuple[int, ...], is_on_host: bool) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}{'' if is_on_host else ' on the GPU'}"


def _room(out: Any, like: Any, shape: tuple[int, ...]) -> Any:
    """Contiguous memory for a result: that of `out` if there is one."""
    if out is None:
        return empty_like(like, shape)
    room = contiguous(out, writable=True)
    given, needed = buffer_of(room), buffer_of(like)
    if (given.elements, given.dtype, given.gpu) != (math.prod(shape), needed.dtype, needed.gpu):
        raise ValueError(
            f"the result is {_describe(like.dtype, shape, needed.gpu is None)}, which does not "
            f"fit the output, {_describe(out.dtype, out.shape, given.gpu is None)}"
        )
    return room


def _filled(out: Any, room: Any) -> Any:
    if out is None:
        return room
    copy_back(out, room)
    return out


def _check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")


def _check_operation(op: str, buffer: Buffer) -> None:
    if op not in OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(OPERATIONS)}, not {op!r}")
    if buffer.dtype.kind == "c" and op in ("max", "min"):
        raise ValueError(f"complex numbers have no {op}")
