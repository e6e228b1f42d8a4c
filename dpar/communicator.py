"""The communicator: the collectives that users call."""

import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dpar.comm import start
from dpar.comm.arrays import Buffer, buffer_of, contiguous, copy_back, empty_like, is_tensor
from dpar.comm.backends.base import OPERATIONS
from dpar.comm.group import NO_SCOPE, Group
from dpar.errors import JobError
from dpar.exchange.bucket import Bucket, wire_dtype_for
from dpar.exchange.exchange import Exchange
from dpar.util.text import warn
from dpar.util.uncompiled import uncompiled

if TYPE_CHECKING:
    from mpi4py import MPI

Array = TypeVar("Array")
Value = TypeVar("Value")

_BACKENDS = ("auto", "nccl", "shm", "mpi")
_DEVICES = ("auto", "cpu", "cuda")
_BUCKETS_KEPT = 4


def create_communicator(
    backend: str = "auto",
    *,
    mpi_comm: "MPI.Intracomm | None" = None,
    timeout: float = 600,
    device: str = "auto",
    exclude_gpus: Collection[int] = (),
    lock_gpus: bool = False,
    progress_timeout: float | None = None,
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
    """
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    if device not in _DEVICES:
        raise ValueError(f"device must be one of {', '.join(_DEVICES)}, not {device!r}")
    if backend == "nccl" and device == "cpu":
        raise JobError('the nccl back end needs GPUs; on the CPU, set backend to "auto"')
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if progress_timeout is not None and not progress_timeout > 0:
        raise ValueError(
            "progress_timeout must be a positive number of seconds or None, "
            f"not {progress_timeout!r}"
        )

    group = start.connect(mpi_comm, timeout, shared_memory=backend != "mpi")
    group.watch_progress(progress_timeout)
    if group.size > 1:
        group.check(f"create_communicator(backend={backend!r}, device={device!r})")
        start.share_cores(group)
    if device == "cuda" or (device == "auto" and backend != "shm"):
        start.take_gpu(
            group,
            required=device == "cuda" or backend == "nccl",
            nccl=backend in ("auto", "nccl"),
            excluded=exclude_gpus,
            lock=lock_gpus,
        )
    return Communicator(group)


class Communicator:
    """A group of ranks. Make one with `create_communicator` or `split`.

    Collectives take NumPy, CuPy and torch arrays, and give every rank bit-identical results. Each
    first checks that all ranks made the same call, and raises MismatchError on all of them if not.
    One thread may use a communicator at a time.

    Attributes:
        rank, size: This process's number, from 0, and the number of ranks.
        local_rank, local_size: The same among the ranks of this host.
        hosts: The name of each rank's host.
        device: "cpu" or "cuda:N".
        backend: "nccl", "shm" or "mpi".
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buckets: dict[tuple[object, ...], Bucket] = {}
        group.on_close(self._buckets.clear)
        self.rank, self.size, self.hosts = group.rank, group.size, tuple(group.hosts)
        self.local_rank = group.local_ranks.index(group.rank)
        self.local_size = len(group.local_ranks)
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
            from dpar.faults.supervisor import supervisor

            supervisor().expect_exit(error)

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
    def allreduce(self, a: Array, op: str = "sum") -> Array:
        """Combine `a` over the ranks, in place, and return it. `op` is sum, prod, max or min."""
        _warn_of_lost_gradient("allreduce", a, in_place=True)
        dense = contiguous(a, writable=True)
        buffer = buffer_of(dense)
        _check_operation(op, buffer)
        with self._group.guard, self._scope(dense, buffer):
            self._begin(f"allreduce ({op})", dense, buffer)
            self._group.backend_for(buffer.gpu).allreduce(buffer, op)
        copy_back(a, dense)
        return a

    @uncompiled
    def broadcast(self, a: Array, root: int = 0) -> Array:
        """Overwrite `a` with that of the rank `root`, in place, and return it."""
        self._check_root(root)
        _warn_of_lost_gradient("broadcast", a, in_place=True)
        dense = contiguous(a, writable=self.rank != root)
        buffer = buffer_of(dense)
        with self._group.guard, self._scope(dense, buffer):
            self._begin(f"broadcast from rank {root}", dense, buffer)
            self._group.backend_for(buffer.gpu).broadcast(buffer, root)
        if self.rank != root:
            copy_back(a, dense)
        return a

    @uncompiled
    def allgather(self, a: Array) -> Array:
        """A new array of shape `(size, *a.shape)` that holds every rank's `a`."""
        _warn_of_lost_gradient("allgather", a)
        dense = contiguous(a)
        buffer, result = buffer_of(dense), empty_like(dense, (self.size, *dense.shape))
        with self._group.guard, self._scope(dense, buffer):
            self._begin("allgather", dense, buffer)
            self._group.backend_for(buffer.gpu).allgather(buffer, buffer_of(result))
        return result

    @uncompiled
    def reduce_scatter(self, a: Array, op: str = "sum") -> Array:
        """Combine `a` over the ranks, and return this rank's equal part of its first dimension."""
        _warn_of_lost_gradient("reduce_scatter", a)
        dense = contiguous(a)
        buffer = buffer_of(dense)
        _check_operation(op, buffer)
        if not dense.ndim or dense.shape[0] % self.size:
            raise ValueError(
                f"reduce_scatter cannot split shape {tuple(dense.shape)} among {self.size} ranks; "
                "pad the first dimension to a multiple of comm.size"
            )
        result = empty_like(dense, (dense.shape[0] // self.size, *dense.shape[1:]))
        with self._group.guard, self._scope(dense, buffer):
            self._begin(f"reduce_scatter ({op})", dense, buffer)
            self._group.backend_for(buffer.gpu).reduce_scatter(buffer, buffer_of(result), op)
        return result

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
                bucket = self._bucket_for(gpu, buffers, is_tensor(dense[min(buffers)]))
                addresses = [buffer.address for buffer in buffers.values()]
                self._group.shared(Exchange).start(bucket, addresses).wait(addresses)
        for array, working_copy in zip(originals, dense, strict=True):
            copy_back(array, working_copy)

    @uncompiled
    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._group.check("barrier")

    @uncompiled
    def broadcast_object(self, value: Value, root: int = 0) -> Value:
        """The `value` of the rank `root`, which may be anything that pickles."""
        self._check_root(root)
        return self._group.broadcast_object(value, root)

    @uncompiled
    def allgather_object(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order."""
        _warn_of_lost_gradient("allgather_object", value)
        return self._group.allgather_object(value)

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
        self._group.journal.step = step

    @property
    def communication_s(self) -> float:
        """The seconds that this rank's host has spent waiting and exchanging gradients so far."""
        return self._group.waiter.communication_s

    def _scope(self, array: Any, buffer: Buffer) -> AbstractContextManager[None]:
        if buffer.gpu is None:
            return NO_SCOPE
        return self._group.scope(buffer.gpu, torch_stream=is_tensor(array))

    def _begin(self, verb: str, array: Any, buffer: Buffer) -> None:
        self._group.begin(f"{verb} of {_describe(array.dtype, array.shape, buffer.gpu is None)}")

    def _check_layout(self, layout: list[str]) -> None:
        group, digest = self._group, zlib.crc32(";".join(layout).encode())
        if group.begin(f"mean_gradients of {len(layout)} arrays", digest).differ:
            columns = zip(*group.allgather_object(layout), strict=True)
            index, texts = next(each for each in enumerate(columns) if len(set(each[1])) > 1)
            fix = "Pass the same list on every rank."
            raise group.mismatch(f"array {index} of mean_gradients", texts, fix)

    def _check_root(self, root: int) -> None:
        if not (isinstance(root, int | np.integer) and 0 <= root < self.size):
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}, not {root!r}")

    def _bucket_for(self, gpu: int | None, buffers: dict[int, Buffer], is_torch: bool) -> Bucket:
        group = self._group
        with group.scope(gpu, torch_stream=is_torch):
            # Nothing orders two streams, so they cannot share a bucket.
            stream = None if gpu is None else group.gpu_at(gpu).current_stream()
        key = (stream, is_torch, *((each.elements, each.dtype) for each in buffers.values()))
        if key not in self._buckets:
            if len(self._buckets) == _BUCKETS_KEPT:
                del self._buckets[next(iter(self._buckets))]
            dtype = wire_dtype_for(buffers)
            self._buckets[key] = Bucket(group, buffers, dtype, torch_stream=is_torch)
        return self._buckets[key]


def group_of(comm: Communicator) -> Group:
    """How the core's upper layers reach what lies under `comm`. No client may import this."""
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"comm must come from dpar.create_communicator(), not {type(comm).__name__}"
        )
    return comm._group  # noqa: SLF001


@lru_cache(maxsize=4096)
def _describe(dtype: Any, shape: tuple[int, ...], on_host: bool) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}{'' if on_host else ' on the GPU'}"


def _warn_of_lost_gradient(collective: str, array: Any, *, in_place: bool = False) -> None:
    """Overwriting a parameter in place is usual, and loses nothing."""
    if not (is_tensor(array) and array.requires_grad) or (in_place and array.is_leaf):
        return
    if sys.modules["torch"].is_grad_enabled():
        warn(
            f"comm.{collective} is not differentiable, but its tensor requires a gradient. In a "
            "loss, use dpar.global_cat or dpar.global_mean. If you only want the values, pass "
            "tensor.detach()."
        )


def _check_operation(op: str, buffer: Buffer) -> None:
    if op not in OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(OPERATIONS)}, not {op!r}")
    if buffer.dtype.kind == "c" and op in ("max", "min"):
        raise ValueError(f"complex numbers have no {op}")
