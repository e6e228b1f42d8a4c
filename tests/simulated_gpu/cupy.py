"""The part of CuPy that dpar uses. test_cupy.py holds it to the real one's names."""

import ctypes
import itertools
import threading
import weakref
from collections import defaultdict, deque, namedtuple
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.simulated_gpu import counts, device, driver, kernels, memory, nccl, streams, violations
from tests.simulated_gpu.streams import locked

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_ARGUMENT_BYTES = 4096
_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}


def modules():
    """The entries for `sys.modules`."""
    runtime = _module(
        "cupy.cuda.runtime",
        *(CUDARuntimeError, eventQuery, memcpyAsync),
        getDevice=lambda: device.current(),
        getDeviceCount=lambda: len(driver.visible()),
        runtimeGetVersion=lambda: 13020,
        memcpyHostToDevice=_HOST_TO_DEVICE,
        memcpyDeviceToHost=_DEVICE_TO_HOST,
        memcpyDeviceToDevice=_DEVICE_TO_DEVICE,
    )
    collectives = _module(
        "cupy.cuda.nccl",
        *(nccl.NcclCommunicator, nccl.NcclError, nccl.get_unique_id, nccl.get_version),
        *(nccl.groupStart, nccl.groupEnd),
        available=True,
        **nccl.CONSTANTS,
    )
    cuda = _module(
        "cupy.cuda",
        *(Device, Event, Stream, alloc_pinned_memory, get_current_stream),
        driver=_module("cupy.cuda.driver", get_build_version=lambda: 13020),
        runtime=runtime,
        nccl=collectives,
    )
    cupy = _module(
        "cupy",
        *(RawModule, ndarray, asarray, ascontiguousarray, empty, zeros),
        cuda=cuda,
        __version__="simulated",
    )
    return {module.__name__: module for module in (cupy, cuda, runtime, collectives)}


def _module(name, *members, **names):
    module = ModuleType(name)
    vars(module).update({member.__name__: member for member in members}, **names)
    vars(module).update(__spec__=ModuleSpec(name, None), __path__=[])
    return module


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        names = {device.LAUNCH_FAILURE: "cudaErrorLaunchFailure"}
        super().__init__(names.get(status, f"CUDA error {status}"))
        self.status = status


class Device:
    def __init__(self, device=None):
        self.id = _current_device() if device is None else int(device)
        self._outer = []

    def use(self):
        device.make_current(self.id)
        return self

    def __enter__(self):
        counts.current.cupy_blocks += 1
        self._outer.append(device.current())
        return self.use()

    def __exit__(self, *exception):
        device.make_current(self._outer.pop())


def _current_device():
    return device.current()


_events = weakref.WeakValueDictionary()
_event_handles = itertools.count(1)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr, self._device, self._point = next(_event_handles), device.use_current(), None
        _events[self.ptr] = self
        counts.current.events_created += 1

    @locked
    def record(self, stream=None):
        queue = (stream or get_current_stream())._queue()
        if queue.device != self._device:
            raise CUDARuntimeError(400)  # cudaErrorInvalidResourceHandle
        self._point = queue.point()

    @property
    def done(self):
        return eventQuery(self.ptr) == device.SUCCESS  # As in CuPy, an error reads as "not yet".

    @locked
    def synchronize(self):
        device.use_current()
        device.synchronize(*filter(None, [self._point]))


@locked
def eventQuery(event):
    device.use_current()
    return device.query(_events[event]._point)


class Stream:
    def __init__(self, null=False, non_blocking=False, *, priority=None):
        self.ptr, self.device_id = 0, -1
        if not null:
            self.device_id = device.use_current()
            self.ptr = streams.create(self.device_id, not non_blocking).handle
            counts.current.streams_created += 1

    @classmethod
    def from_external(cls, obj):
        """The protocol names no device, so CuPy takes the current one."""
        stream = cls(null=True)
        version, stream.ptr = obj.__cuda_stream__()
        if version != 0 or not isinstance(stream.ptr, int):
            raise TypeError("__cuda_stream__() must return 0 and an int")
        stream.device_id = device.current()
        return stream

    def _queue(self):
        return streams.find(device.current(), self.ptr)

    @locked
    def synchronize(self):
        device.synchronize(self._queue().point())

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    @locked
    def wait_event(self, event):
        if event._point is not None:
            self._queue().wait_for(event._point)

    def is_capturing(self):
        return self._queue().capture is not None

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, Stream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        if self.device_id not in (-1, device.current()):
            raise RuntimeError(f"the stream is of GPU {self.device_id}, which is not current")
        counts.current.cupy_blocks += 1
        _entered.streams[device.current()].append(self)
        return self

    def __exit__(self, *exception):
        _entered.streams[device.current()].pop()


Stream.null = Stream(null=True)


class _Entered(threading.local):
    def __init__(self):
        self.streams = defaultdict(lambda: [Stream.null])


_entered = _Entered()


def get_current_stream():
    return _entered.streams[device.current()][-1]


class _Allocation:
    """Collection can happen in the middle of anything, so the block is freed at the next call."""

    dropped = deque()  # noqa: RUF012

    def __init__(self, nbytes):
        self.block = memory.allocate(max(nbytes, 1), get_current_stream()._queue(), "cupy")

    def __del__(self):
        self.dropped.append(self.block.start)

    @classmethod
    def free_dropped(cls):
        while cls.dropped:
            memory.free(cls.dropped.popleft())


streams.before_each_call.append(_Allocation.free_dropped)


class ndarray:
    """Wraps the bytes behind device memory, without letting host code read them by accident."""

    def __init__(self, values, allocation):
        self._values, self._allocation = values, allocation
        self._range = tuple(
            end - memory.TO_BACKING for end in np.lib.array_utils.byte_bounds(values)
        )
        self.data = SimpleNamespace(ptr=values.ctypes.data - memory.TO_BACKING)
        self.device = Device(allocation.block.home.stream.device)
        for name in ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"):
            setattr(self, name, getattr(values, name))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a device array reaches the host only through .get()")

    def __getitem__(self, index):
        """Slices only."""
        return ndarray(self._values[index], self._allocation)

    def __setitem__(self, index, value):
        if isinstance(value, ndarray):
            self[index]._assign("cupy copy", value._values, [value._range])
        else:
            self[index]._assign("cupy fill", value)

    @locked
    def _assign(self, name, source, reads=()):
        values, stream = self._values, get_current_stream()._queue()
        self._allocation.block.uploaded = None
        device.launch(name, stream, reads, [self._range], lambda: values.__setitem__(..., source))

    @locked
    def get(self):
        result, stream = np.empty(self.shape, self.dtype), get_current_stream()._queue()
        device.launch("get", stream, [self._range], [], lambda: np.copyto(result, self._values))
        device.synchronize(stream.point())
        return result


@locked
def empty(shape, dtype=float):
    count = int(np.prod(shape))
    allocation = _Allocation(count * np.dtype(dtype).itemsize)
    return ndarray(memory.contents(allocation.block.start, count, dtype).reshape(shape), allocation)


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array[...] = 0
    return array


def asarray(a, dtype=None):
    if isinstance(a, ndarray) and dtype is None:
        return a
    if get_current_stream().is_capturing():
        raise RuntimeError("CuPy uploads nothing while the stream is capturing")
    staged = np.array(a, dtype, order="C")
    if staged.dtype.names or staged.dtype.hasobject:
        raise ValueError(f"Unsupported dtype {staged.dtype}")
    array = empty(staged.shape, staged.dtype)
    array._assign("upload", staged)
    counts.current.uploads += 1
    array._allocation.block.uploaded = staged
    return array


def ascontiguousarray(a):
    if a.flags.c_contiguous:
        return a
    result = empty(a.shape, a.dtype)
    result[...] = a
    return result


_pinned = weakref.WeakValueDictionary()


class _PinnedMemory(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


def alloc_pinned_memory(size):
    device.use_current()
    pinned = _PinnedMemory(size)
    _pinned[pinned.ptr] = pinned
    return pinned


@locked
def memcpyAsync(dst, src, size, kind, stream):
    sides = {_HOST_TO_DEVICE: (0, 1), _DEVICE_TO_HOST: (1, 0), _DEVICE_TO_DEVICE: (1, 1)}[kind]
    if sides != (memory.is_on_device(src), memory.is_on_device(dst)):
        raise CUDARuntimeError(1)  # cudaErrorInvalidValue
    queue = streams.find(device.current(), ctypes.c_size_t(stream).value)
    source, target = (src, src + size), (dst, dst + size)

    def work():
        memory.contents(dst, size)[:] = memory.contents(src, size)

    if kind == _DEVICE_TO_DEVICE:
        return device.launch("memcpyAsync", queue, [source], [target], work, is_copy=True)
    start, end = source if kind == _HOST_TO_DEVICE else target
    owners = [each for ptr, each in _pinned.items() if ptr <= start and end <= ptr + len(each)]
    if not owners:
        violations.report("memcpyAsync was given host memory that is not pinned")
    counts.current.uploads += kind == _HOST_TO_DEVICE
    device.launch_pinned_copy("memcpyAsync", queue, source, target, work, owners)


KernelCall = namedtuple("KernelCall", "grid block args")


class RawModule:
    def __init__(self, code=None, *, options=(), name_expressions=None):
        self.code, self.options, self.name_expressions = code, options, name_expressions

    def get_function(self, name):
        if name not in self.name_expressions or name.partition("<")[0] not in self.code:
            raise KeyError(name)
        device.use_current()  # CuPy loads the module now.

        @locked
        def launch(grid, block, args, *, stream=None):
            raw = list(map(_by_value, args))
            if (size := sum(each.nbytes for each in raw)) > _ARGUMENT_BYTES:
                violations.report(f"{name} has {size} bytes of arguments, over {_ARGUMENT_BYTES}")
            queue = streams.find(device.current(), (stream or get_current_stream()).ptr)
            reads, writes, work = kernels.prepare(name, max(grid[0], 1), raw)
            device.launch(name, queue, reads, writes, work, details=KernelCall(grid, block, raw))

        return launch


def _by_value(argument):
    """A copy of what the kernel gets. CuPy goes by the argument's type, never by the signature."""
    if isinstance(argument, ndarray):
        return np.uint64(argument.data.ptr)
    if isinstance(argument, np.ndarray) and argument.size == 1:
        return argument.copy().reshape(())[()]
    if isinstance(argument, np.generic):
        return argument.copy()
    if type(argument) not in _PYTHON_SCALARS:
        raise TypeError(f"CuPy cannot pass this {type(argument).__name__} to a kernel")
    return _PYTHON_SCALARS[type(argument)](argument)
