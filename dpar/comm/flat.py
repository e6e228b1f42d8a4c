"""The flat buffer: packs many tensors, averages them over the ranks, and unpacks them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.channel import Channel
from dpar.kernels import cuda
from dpar.kernels.cpu import CpuKernels
from dpar.kernels.table import DTYPES, SegmentTable

Kernels = CpuKernels | cuda.CudaKernels

_HOST_BUCKET_BYTES = 2 << 20
_GPU_BUCKET_BYTES = 25 << 20


class Bucket(NamedTuple):
    """A run of tensors, and the slice of the flat buffer that holds them."""

    tensors: slice
    kernels: Kernels
    offset: int


def flat_dtype_for(dtypes: Collection[np.dtype], wire_dtype: np.dtype | None = None) -> np.dtype:
    if unsupported := [dtype for dtype in dtypes if dtype not in DTYPES]:
        raise TypeError(f"gradients must be fp16, bf16, fp32 or fp64, not {unsupported[0]}")
    if wire_dtype is not None:
        return wire_dtype
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def make_kernels(
    channel: Channel, counts: Sequence[int], dtypes: Sequence[np.dtype], flat: np.dtype, gpu: bool
) -> Kernels:
    if gpu:
        table = SegmentTable(
            counts, dtypes, chunk_elements=cuda.CHUNK_ELEMENTS, alignment=cuda.ALIGNMENT
        )
        return cuda.CudaKernels(table, flat)
    table = SegmentTable(counts, dtypes, chunk_elements=channel.window_bytes // flat.itemsize)
    return CpuKernels(table, flat)


def allocate(
    channel: Channel, elements: int, dtype: np.dtype, gpu: int | None
) -> tuple[Buffer, object]:
    """Zeroed memory, and the object that owns it."""
    if gpu is not None:
        return channel.gpu_at(gpu).zeros(elements, dtype)
    owner = np.zeros(elements, dtype)
    return buffer_of(owner), owner


class FlatBuffer:
    """Address lists run over a bucket's tensors, with 0 for a missing one.

    The caller has checked that all ranks make the same calls, and has entered `channel.scope`.
    """

    def __init__(
        self,
        channel: Channel,
        tensors: Sequence[Buffer],
        wire_dtype: np.dtype | None = None,
        *,
        bucketed: bool = False,
    ) -> None:
        self._channel = channel
        self.gpu = tensors[0].gpu
        counts, dtypes = [each.elements for each in tensors], [each.dtype for each in tensors]
        self.dtype = flat_dtype_for(set(dtypes), wire_dtype)
        on_gpu = self.gpu is not None
        limit = (_GPU_BUCKET_BYTES if on_gpu else _HOST_BUCKET_BYTES) // self.dtype.itemsize

        self.buckets: list[Bucket] = []
        self._elements = 0
        for run in _runs(counts, limit) if bucketed else [slice(0, len(counts))]:
            kernels = make_kernels(channel, counts[run], dtypes[run], self.dtype, on_gpu)
            self.buckets.append(Bucket(run, kernels, self._elements))
            self._elements += kernels.table.flat_elements
        self._memory: tuple[Buffer, object] | None = None

    def mean(self, bucket: Bucket, sources: Sequence[int], targets: Sequence[int]) -> None:
        kernels, streaming = bucket.kernels, self._channel.streaming
        if streaming is not None and isinstance(kernels, CpuKernels):
            streaming.allreduce_packed(kernels, sources, targets, 1 / self._channel.size)
            return
        packed = self.gather(bucket, sources)
        self._channel.backend_for(self.gpu).allreduce(packed, "sum")
        self.scatter(bucket, targets)

    def gather(self, bucket: Bucket, sources: Sequence[int]) -> Buffer:
        """Pack one bucket. Dividing here rather than after the sum keeps the sum in range."""
        packed = self._slice(bucket)
        bucket.kernels.memcpy_gather(sources, packed.address, 1 / self._channel.size)
        return packed

    def scatter(self, bucket: Bucket, targets: Sequence[int]) -> None:
        bucket.kernels.memcpy_scatter(targets, self._slice(bucket).address)

    def _slice(self, bucket: Bucket) -> Buffer:
        # Allocated on first use, because streaming through shared memory never needs it.
        if self._memory is None:
            self._memory = allocate(self._channel, self._elements, self.dtype, self.gpu)
        return self._memory[0].part(bucket.offset, bucket.kernels.table.flat_elements)


def _runs(counts: Sequence[int], limit: int) -> list[slice]:
    runs, start, elements = [], 0, 0
    for index, count in enumerate(counts):
        elements += count
        if elements >= limit or index == len(counts) - 1:
            runs.append(slice(start, index + 1))
            start, elements = index + 1, 0
    return runs
