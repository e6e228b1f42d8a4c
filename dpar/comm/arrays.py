"""One view of NumPy, CuPy and torch arrays, without importing CuPy or torch."""

import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dpar.kernels.cpu import host_array
from dpar.kernels.table import BFLOAT16
from dpar.util.current_gpu import on_gpu

BYTE = np.dtype(np.uint8)


class Buffer(NamedTuple):
    """Contiguous memory that someone else keeps alive."""

    address: int
    elements: int
    dtype: np.dtype
    gpu: int | None = None

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def host(self) -> np.ndarray:
        if not self.elements:
            return np.empty(0, self.dtype)
        return host_array(self.address, self.elements, self.dtype)

    def part(self, start: int, elements: int) -> "Buffer":
        return Buffer(self.address + start * self.dtype.itemsize, elements, self.dtype, self.gpu)

    def as_real(self) -> "Buffer":
        if self.dtype.kind != "c":
            return self
        return Buffer(self.address, 2 * self.elements, np.finfo(self.dtype).dtype, self.gpu)


def is_tensor(array: Any) -> bool:
    """Whether `array` is torch's."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


@cache
def numpy_dtype(dtype: Any) -> np.dtype:
    """The NumPy dtype for a torch or NumPy dtype that can be communicated."""
    try:
        result = dtype if isinstance(dtype, np.dtype) else np.dtype(str(dtype).split(".")[-1])
    except TypeError:
        result = np.dtype(object)
    if not (result == BFLOAT16 or (result.kind in "biufc" and result.isnative)):
        raise TypeError(f"dpar cannot communicate dtype {dtype}; cast to a plain numeric dtype")
    return result


def gpu_of(tensor: Any) -> int | None:
    """The index of a torch tensor's GPU, or None on the CPU."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise TypeError(f"dpar needs tensors on the CPU or a CUDA GPU, not on {tensor.device}")
    return tensor.get_device()


def buffer_of(array: Any) -> Buffer:
    """The memory of an array that `contiguous` returned."""
    dtype = numpy_dtype(array.dtype)
    if isinstance(array, np.ndarray):
        return Buffer(array.__array_interface__["data"][0], array.size, dtype)
    if is_tensor(array):
        buffer = Buffer(array.data_ptr(), array.numel(), dtype, gpu_of(array))
        if buffer.elements and not buffer.address:
            raise TypeError(
                f"this {type(array).__name__} has no memory of its own to communicate; "
                "for a DTensor, pass .to_local()"
            )
        return buffer
    return Buffer(array.data.ptr, array.size, dtype, array.device.id)


def contiguous(array: Any, *, writable: bool = False) -> Any:
    """`array` itself if its memory holds its values in C order, else such a copy."""
    if isinstance(array, np.ndarray):
        if writable and not array.flags.writeable:
            raise ValueError("this collective works in place, but the array is read-only; copy it")
        return array if array.flags.c_contiguous else np.ascontiguousarray(array)
    if is_tensor(array):
        if array.layout is not sys.modules["torch"].strided:
            raise TypeError("collectives take dense tensors; call .to_dense() first")
        if array.is_contiguous() and not (array.is_conj() or array.is_neg()):
            return array
        return array.detach().resolve_conj().resolve_neg().contiguous()
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(array, cupy.ndarray):
        if array.flags.c_contiguous:
            return array
        with on_gpu(array.device.id):
            return cupy.ascontiguousarray(array)
    raise TypeError(
        f"expected a NumPy, CuPy or torch array, not {type(array).__name__}; "
        "broadcast_object and allgather_object take other values"
    )


def on_host(array: Any, *, writable: bool = False) -> Any:
    """As `contiguous`, but an array on a GPU is copied to the host."""
    dense = contiguous(array, writable=writable)
    if isinstance(dense, np.ndarray) or (is_tensor(dense) and dense.is_cpu):
        return dense
    if is_tensor(dense):
        return dense.detach().cpu()
    with on_gpu(dense.device.id):
        return dense.get()


def copy_back(array: Any, working_copy: Any) -> None:
    """Give `array` the values of what `contiguous` or `on_host` returned for it."""
    if working_copy is array:
        return
    if is_tensor(array):
        array.detach().copy_(working_copy)
    elif isinstance(array, np.ndarray):
        array[...] = working_copy
    else:
        with on_gpu(array.device.id):
            array[...] = sys.modules["cupy"].asarray(working_copy)


def empty_like(array: Any, shape: tuple[int, ...]) -> Any:
    """A new array of `shape`, with the library, dtype and device of `array`."""
    if isinstance(array, np.ndarray):
        return np.empty(shape, array.dtype)
    if is_tensor(array):
        return array.new_empty(shape)
    with on_gpu(array.device.id):
        return sys.modules["cupy"].empty(shape, array.dtype)
