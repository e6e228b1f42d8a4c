"""Buckets: tensors that are packed into one flat buffer, so that they travel as one message."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from dpar.comm.arrays import Buffer, buffer_of
from dpar.comm.group import Group
from dpar.kernels.choose import make_kernels
from dpar.kernels.table import DTYPES

_HOST_BUCKET_BYTES = 2 << 20
_GPU_BUCKET_BYTES = 25 << 20


class Bucket:
    """The layout of some tensors of one device in a flat buffer, and that buffer.

    It knows the tensors' sizes and dtypes, but not their addresses, which change from step to step.
    So `pack` and `unpack` take an address for each, with 0 for a missing one.
    """

    def __init__(
        self, group: Group, tensors: Mapping[int, Buffer], dtype: np.dtype, *, torch_stream: bool
    ) -> None:
        """`tensors` are keyed by the caller's own indices, and travel as `dtype`.

        With `torch_stream`, GPU work is queued on torch's current stream instead of CuPy's.
        """
        self._group, self._torch_stream = group, torch_stream
        self.indices = list(tensors)
        self.gpu = tensors[self.indices[0]].gpu
        self.kernels = make_kernels(
            [each.elements for each in tensors.values()],
            [each.dtype for each in tensors.values()],
            dtype,
            on_gpu=self.gpu is not None,
        )
        # Dividing before the sum, rather than after it, keeps the sum in range.
        self.scale = 1 / group.size
        self._flat: Buffer | None = None
        self._owner: object = None  # Keeps `_flat` allocated.

    def scope(self) -> AbstractContextManager[None]:
        """Where to call `pack` and `unpack`."""
        return self._group.scope(self.gpu, torch_stream=self._torch_stream)

    def pack(self, sources: Sequence[int]) -> Buffer:
        """Fill the flat buffer with this rank's term of the mean, and return it."""
        if self._flat is None:  # Streaming through shared memory never needs it.
            elements, dtype = self.kernels.table.flat_elements, self.kernels.flat_dtype
            self._flat, self._owner = allocate(self._group, elements, dtype, self.gpu)
        self.kernels.memcpy_gather(sources, self._flat.address, self.scale)
        return self._flat

    def unpack(self, targets: Sequence[int]) -> None:
        """Copy the flat buffer into the tensors at `targets`."""
        assert self._flat is not None
        self.kernels.memcpy_scatter(targets, self._flat.address)


def make_buckets(
    group: Group,
    tensors: Mapping[int, Buffer],
    wire_dtype: np.dtype | None = None,
    *,
    several: bool,
    torch_stream: bool,
) -> list[Bucket]:
    """Put `tensors` in order into one bucket or, with `several`, into as many as travel best.

    They travel as `wire_dtype`, or else as float32, or as float64 if any of them is.
    """
    dtypes = {each.dtype for each in tensors.values()}
    if unsupported := dtypes.difference(DTYPES):
        raise TypeError(f"gradients must be fp16, bf16, fp32 or fp64, not {unsupported.pop()}")
    if wire_dtype is None:
        wire_dtype = np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)

    runs: list[dict[int, Buffer]] = []
    room = 0
    for index, tensor in tensors.items():
        if not runs or (several and room <= 0):
            runs.append({})
            room = _HOST_BUCKET_BYTES if tensor.gpu is None else _GPU_BUCKET_BYTES
        runs[-1][index] = tensor
        room -= tensor.elements * wire_dtype.itemsize
    return [Bucket(group, run, wire_dtype, torch_stream=torch_stream) for run in runs]


def allocate(
    group: Group, elements: int, dtype: np.dtype, gpu: int | None
) -> tuple[Buffer, object]:
    """Zeroed memory on `gpu`, or on the host if that is None, and the object that owns it."""
    if gpu is not None:
        return group.gpu_at(gpu).zeros(elements, dtype)
    owner = np.zeros(elements, dtype)
    return buffer_of(owner), owner
