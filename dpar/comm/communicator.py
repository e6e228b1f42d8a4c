"""The collectives that users call."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from dpar.comm.arrays import Buffer, buffer_of, contiguous, copy_back, empty_like
from dpar.comm.backends.base import OPERATIONS
from dpar.comm.channel import Channel
from dpar.comm.flat import FlatBuffer
from dpar.comm.uncompiled import uncompiled

Array = TypeVar("Array")
Value = TypeVar("Value")

_LAYOUTS_KEPT = 4


class Communicator:
    """A group of ranks. Make one with `create_communicator`.

    Collectives take NumPy, CuPy and torch arrays, and give every rank bit-identical results. Each
    first checks that all ranks made the same call, and raises on all of them if not.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._flat_buffers: dict[tuple[object, ...], FlatBuffer] = {}
        self.rank = channel.rank
        self.size = channel.size
        self.local_rank = channel.local_ranks.index(channel.rank)
        self.local_size = len(channel.local_ranks)
        self.device = "cpu" if channel.gpu is None else f"cuda:{channel.gpu.index}"
        self.backend = "nccl" if channel.nccl else "shm" if channel.shared_memory else "mpi"

    def __repr__(self) -> str:
        return (
            f"<dpar communicator: rank {self.rank} of {self.size}, {self.backend}, {self.device}>"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Communicator":
        return self

    def __reduce__(self) -> str:
        raise TypeError("a communicator belongs to its process and cannot be pickled")

    @uncompiled
    def allreduce(self, a: Array, op: str = "sum") -> Array:
        """Combine `a` over the ranks, in place. `op` is sum, prod, max or min."""
        dense = contiguous(a, writable=True)
        buffer = buffer_of(dense)
        _check_operation(op, buffer)
        with self._channel.scope(buffer.gpu, dense):
            self._begin(f"allreduce ({op})", dense, buffer)
            self._channel.backend_for(buffer.gpu).allreduce(buffer, op)
        copy_back(a, dense)
        return a

    @uncompiled
    def broadcast(self, a: Array, root: int = 0) -> Array:
        """Overwrite `a` with the root's, in place."""
        self._check_root(root)
        dense = contiguous(a, writable=self.rank != root)
        buffer = buffer_of(dense)
        with self._channel.scope(buffer.gpu, dense):
            self._begin(f"broadcast from rank {root}", dense, buffer)
            self._channel.backend_for(buffer.gpu).broadcast(buffer, root)
        if self.rank != root:
            copy_back(a, dense)
        return a

    @uncompiled
    def allgather(self, a: Array) -> Array:
        """A new array of shape `(size, *a.shape)` that holds every rank's `a`."""
        dense = contiguous(a)
        buffer, result = buffer_of(dense), empty_like(dense, (self.size, *dense.shape))
        with self._channel.scope(buffer.gpu, dense):
            self._begin("allgather", dense, buffer)
            self._channel.backend_for(buffer.gpu).allgather(buffer, buffer_of(result))
        return result

    @uncompiled
    def reduce_scatter(self, a: Array, op: str = "sum") -> Array:
        """Combine `a` over the ranks, and return this rank's equal part of its first dimension."""
        dense = contiguous(a)
        buffer = buffer_of(dense)
        _check_operation(op, buffer)
        if not dense.ndim or dense.shape[0] % self.size:
            raise ValueError(
                f"reduce_scatter cannot split shape {tuple(dense.shape)} among {self.size} ranks; "
                "pad the first dimension to a multiple of comm.size"
            )
        result = empty_like(dense, (dense.shape[0] // self.size, *dense.shape[1:]))
        with self._channel.scope(buffer.gpu, dense):
            self._begin(f"reduce_scatter ({op})", dense, buffer)
            self._channel.backend_for(buffer.gpu).reduce_scatter(buffer, buffer_of(result), op)
        return result

    @uncompiled
    def mean_gradients(self, arrays: Iterable[Any]) -> None:
        """Replace each floating-point array by its mean over the ranks, in one packed exchange."""
        originals = list(arrays)
        dense = [contiguous(array, writable=True) for array in originals]
        by_device = defaultdict(list)
        for array in dense:
            buffer = buffer_of(array).as_real()
            by_device[buffer.gpu].append((array, buffer))
        layout = [_describe(each.dtype, each.shape, buffer_of(each).gpu is None) for each in dense]
        self._begin_mean(layout)

        for gpu, members in by_device.items():
            buffers = [buffer for _, buffer in members]
            addresses = [buffer.address for buffer in buffers]
            with self._channel.scope(gpu, members[0][0]):
                flat = self._flat_buffer_for(buffers)
                flat.mean(flat.buckets[0], addresses, addresses)
        for array, working_copy in zip(originals, dense, strict=True):
            copy_back(array, working_copy)

    @uncompiled
    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._channel.begin("barrier")

    @uncompiled
    def broadcast_object(self, value: Value, root: int = 0) -> Value:
        """The root's `value`, which may be anything that pickles."""
        self._check_root(root)
        return self._channel.broadcast_object(value, root)

    @uncompiled
    def allgather_object(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order."""
        return self._channel.allgather_object(value)

    @uncompiled
    def split(self, color: int, key: int = 0) -> "Communicator":
        """A communicator of the ranks that gave this `color`, ordered by `key` and then rank."""
        channel = self._channel
        part: Any = None
        colors = channel.allgather_object(color, "split")
        if channel.mpi is not None:
            with channel.group.blocking():
                part = channel.mpi.Split(colors.index(color), key)
        child = Channel(
            part if colors.count(color) > 1 else None,
            channel.group.timeout_s,
            channel.shared_memory,
        )
        if channel.gpu is not None:
            child.attach_gpu(channel.gpu, nccl=channel.nccl is not None)
        return Communicator(child)

    def _begin(self, verb: str, array: Any, buffer: Buffer) -> None:
        self._channel.begin(f"{verb} of {_describe(array.dtype, array.shape, buffer.gpu is None)}")

    def _begin_mean(self, layout: list[str]) -> None:
        channel = self._channel
        digest = zlib.crc32(";".join(layout).encode())
        if len(set(channel.begin(f"mean_gradients of {len(layout)} arrays", digest))) > 1:
            columns = zip(*channel.allgather_object(layout), strict=True)
            index, texts = next(each for each in enumerate(columns) if len(set(each[1])) > 1)
            raise channel.mismatch(
                f"array {index} of mean_gradients", list(texts), "Pass the same list on every rank."
            )

    def _flat_buffer_for(self, buffers: list[Buffer]) -> FlatBuffer:
        gpu = buffers[0].gpu
        # Nothing orders two streams, so they cannot share a buffer.
        stream = None if gpu is None else self._channel.gpu_at(gpu).current_stream()
        key = (stream, *(buffer[1:] for buffer in buffers))
        if key not in self._flat_buffers:
            if len(self._flat_buffers) == _LAYOUTS_KEPT:
                del self._flat_buffers[next(iter(self._flat_buffers))]
            self._flat_buffers[key] = FlatBuffer(self._channel, buffers)
        return self._flat_buffers[key]

    def _check_root(self, root: int) -> None:
        if not (isinstance(root, int | np.integer) and 0 <= root < self.size):
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}, not {root!r}")


@lru_cache(maxsize=4096)
def _describe(dtype: Any, shape: tuple[int, ...], on_host: bool) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}{'' if on_host else ' on the GPU'}"


def _check_operation(op: str, buffer: Buffer) -> None:
    if op not in OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(OPERATIONS)}, not {op!r}")
    if buffer.dtype.kind == "c" and op in ("max", "min"):
        raise ValueError(f"complex numbers have no {op}")
