"""Selects a GPU or a stream for a while, without opening a context on any other GPU.

Since CUDA 12, selecting a device opens a context on it, which takes about 0.5 GiB. Every thread
starts on GPU 0, and the blocks of `cupy.cuda.Device` and `torch.cuda.stream` end by selecting the
earlier device again. So each rank would take that much from the rank that owns GPU 0.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_CAPTURE_MODE_RELAXED = 2


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Make a GPU current for CuPy. It stays so afterwards, if the earlier one has no context."""
    import cupy

    earlier = cupy.cuda.runtime.getDevice()
    cupy.cuda.Device(index).use()
    try:
        yield
    finally:
        if _has_context(earlier):
            cupy.cuda.Device(earlier).use()


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """As `torch.cuda.stream`. Unlike that, `torch.cuda.device` opens no context as it ends."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(stream.device), cuda.stream(stream):
        yield


def has_finished(event: Any, device: Any) -> bool:
    """Query a torch event of `device`. torch would ask from whichever GPU is current."""
    with sys.modules["torch"].cuda.device(device):
        return event.query()


@contextmanager
def sparing_captures() -> Iterator[None]:
    """A block in which this thread's queries do not invalidate another thread's graph capture."""
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def _has_context(index: int) -> bool:
    driver = ctypes.CDLL("libcuda.so.1")
    device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)
