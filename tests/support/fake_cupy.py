"""A small stand-in for CuPy, whose device memory is host memory and whose streams never lag."""

import ctypes
import itertools
import re
import sys
import threading
from collections import deque
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from dpar.kernels.cpu import host_array
from dpar.kernels.table import CHUNK, DTYPES

# The latest uploads, launches and host waits, each with its `kind` and its `stream`.
calls = deque(maxlen=1000)

_C_TYPES = dict(zip(("__half", "__nv_bfloat16", "float", "double"), DTYPES, strict=True))
_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3


def install():
    """Make `import cupy` give the fake for the rest of this process, and return it."""
    fakes = modules()
    sys.modules.update(fakes)
    return fakes["cupy"]


def modules():
    """The fake's entries for `sys.modules`, for tests that must put the real ones back."""
    runtime = _module(
        "cupy.cuda.runtime",
        getDevice=lambda: _current.device,
        getDeviceCount=lambda: 1,
        memcpyAsync=memcpyAsync,
        memcpyHostToDevice=_HOST_TO_DEVICE,
        memcpyDeviceToHost=_DEVICE_TO_HOST,
        memcpyDeviceToDevice=_DEVICE_TO_DEVICE,
    )
    cuda = _module(
        "cupy.cuda",
        runtime=runtime,
        Device=Device,
        Event=Event,
        Stream=Stream,
        PinnedMemoryPointer=PinnedMemoryPointer,
        alloc_pinned_memory=alloc_pinned_memory,
        get_current_stream=get_current_stream,
    )
    cupy = _module(
        "cupy",
        cuda=cuda,
        RawModule=RawModule,
        ndarray=ndarray,
        asarray=asarray,
        ascontiguousarray=ascontiguousarray,
        empty=empty,
        zeros=zeros,
    )
    return {module.__name__: module for module in (cupy, cuda, runtime)}


def _module(name, **names):
    module = ModuleType(name)
    vars(module).update(names, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def _note(kind, stream=None, **details):
    calls.append(SimpleNamespace(kind=kind, stream=stream or get_current_stream(), **details))


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else int(device)
        self._outer = []

    def use(self):
        _current.device = self.id
        return self

    def __enter__(self):
        self._outer.append(_current.device)
        return self.use()

    def __exit__(self, *exception):
        _current.device = self._outer.pop()


class Event:
    done = True

    def __init__(self, block=False, disable_timing=False):
        pass

    def record(self, stream=None):
        if not isinstance(stream, Stream | None):
            raise TypeError(f"not a CuPy stream: {stream!r}")

    def synchronize(self):
        _note("wait")


class Stream:
    done = True
    _handles = itertools.count(0x1000, 0x10)

    def __init__(self, null=False, non_blocking=False, *, priority=None):
        self.ptr = 0 if null else next(self._handles)

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def synchronize(self):
        _note("wait", self)

    def record(self, event=None):
        return event or Event()

    def wait_event(self, event):
        if not isinstance(event, Event):
            raise TypeError(f"not a CuPy event: {event!r}")

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *exception):
        _current.streams.pop()


Stream.null = Stream(null=True)


class _Current(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = [Stream.null]


_current = _Current()


def get_current_stream():
    return _current.streams[-1]


class ndarray:
    """Wraps a NumPy array without being one, so that host code cannot read it by accident."""

    def __init__(self, host):
        self._host = host
        self.data = SimpleNamespace(ptr=host.ctypes.data if host.size else 0)
        self.device = Device()
        for name in ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"):
            setattr(self, name, getattr(host, name))

    @property
    def __cuda_array_interface__(self):
        stream = get_current_stream().ptr or 1
        return self._host.__array_interface__ | {"data": (self.data.ptr, False), "stream": stream}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a device array reaches the host only through .get()")

    def __getitem__(self, index):
        return ndarray(np.asarray(self._host[index]))

    def __setitem__(self, index, value):
        self._host[index] = value._host if isinstance(value, ndarray) else value

    def __len__(self):
        return len(self._host)

    def get(self):
        _note("wait")
        return self._host.copy()


def _allocate(nbytes):
    """Aligned as CUDA's allocations are, and full of NaNs to show up reads of unset memory."""
    raw = np.full(nbytes + 256, 0xFF, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:nbytes]


def empty(shape, dtype=float):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return ndarray(_allocate(nbytes).view(dtype).reshape(shape))


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array._host[...] = 0
    return array


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None or dtype == a.dtype else asarray(a._host, dtype)
    host = np.asarray(a, dtype)
    if host.dtype.names or host.dtype.hasobject:
        raise ValueError(f"Unsupported dtype {host.dtype}")
    array = empty(host.shape, host.dtype)
    array._host[...] = host
    _note("upload", array=array)
    return array


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else asarray(a._host)


class PinnedMemoryPointer(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data

    def size(self):
        return len(self)


def alloc_pinned_memory(size):
    # CuPy's pool rounds up too, so a view of the whole buffer is longer than was asked for.
    return PinnedMemoryPointer(size and max(512, 1 << (int(size) - 1).bit_length()))


def memcpyAsync(dst, src, size, kind, stream):
    if kind not in (_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE):
        raise ValueError(f"not a direction of copy: {kind!r}")
    if not isinstance(stream, int):
        raise TypeError(f"the stream must be given by its address, not as {stream!r}")
    ctypes.memmove(int(dst), int(src), int(size))


class RawModule:
    """Offers the two kernels of memcpy.cu, written in NumPy."""

    def __init__(self, code=None, *, options=(), name_expressions=None):
        self.code = code
        self.options = options
        self.name_expressions = name_expressions

    def get_function(self, name):
        function, c_type = re.fullmatch(r"(\w+)<(\w+)>", name).groups()
        if name not in self.name_expressions or function not in self.code:
            raise KeyError(name)

        def launch(grid, block, args):
            _note("launch", name=name, grid=grid, block=block, args=args)
            _move(function == "memcpy_gather", _C_TYPES[c_type], max(grid[0], 1), *args)

        return launch


def _argument(value, dtype):
    """Read an argument's bytes as the kernel would: CuPy checks no signature."""
    if isinstance(value, ndarray):
        value = np.uint64(value.data.ptr)
    return np.asarray(value).view(dtype).item()


def _move(gather, flat_dtype, blocks, chunks, addresses, flat, scale):
    chunks, addresses, flat = (_argument(value, np.uint64) for value in (chunks, addresses, flat))
    scale = _argument(scale, np.float64)
    chunks = host_array(chunks, blocks, CHUNK)
    addresses = host_array(addresses, int(chunks["tensor"].max()) + 1, np.dtype("u8")).tolist()
    for flat_offset, tensor_offset, tensor, count, code, _ in chunks.tolist():
        packed = host_array(flat + flat_offset * flat_dtype.itemsize, count, flat_dtype)
        if not addresses[tensor]:
            if gather:
                packed[:] = 0
            continue
        dtype = DTYPES[code]
        loose = host_array(addresses[tensor] + tensor_offset * dtype.itemsize, count, dtype)
        source, target = (loose, packed) if gather else (packed, loose)
        compute = np.float64 if 8 in (source.itemsize, target.itemsize) else np.float32
        with np.errstate(all="ignore"):
            scaled = source.astype(compute) * compute(scale)
            target[:] = scaled.astype(np.float32) if target.itemsize == 2 else scaled
