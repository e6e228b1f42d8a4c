"""The functions and classes of torch.cuda, over the simulated GPU."""

import itertools
import warnings
from collections import defaultdict
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.simulated_gpu import counts, device, driver, memory, streams
from tests.simulated_gpu.graphs import Graph
from tests.simulated_gpu.pytorch import shim
from tests.simulated_gpu.streams import locked

_POOL_SIZE = 32  # torch hands out the same streams in turn.
_CAPTURE_MODES = ("global", "thread_local", "relaxed")

_state = SimpleNamespace(is_initialized=False, sync_debug_mode="default", captured_draws=None)
_generators = defaultdict(lambda: [0, 0])  # A seed and an offset for each GPU, as Philox has.
_streams_made = itertools.count()
_workspaces = {}


def index_of(place=None):
    index = place if place is None or isinstance(place, int) else torch.device(place).index
    return shim.library.get_torch_device() if index is None else index


def host_waits_for(stream):
    """The wait inside `.item()` and its like."""
    if _state.sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if _state.sync_debug_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    device.synchronize(stream.point())


def next_seed(stream):
    """A function that gives the seed when the kernel runs."""
    if (draws := _state.captured_draws) is None:
        _generators[stream.device][1] += 4
        return partial(_seed_at, *_generators[stream.device])
    if stream.capture is None:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
    offset = draws.offset = draws.offset + 4
    return lambda: _seed_at(draws.start[0], draws.start[1] + offset)


def _seed_at(seed, offset):
    return hash((seed, offset)) % (1 << 63)


def cublas_workspace(stream):
    """A stream keeps it until they are all cleared, or a graph that it captured is reset."""
    if stream not in _workspaces:
        _workspaces[stream] = torch.empty(1, device=f"cuda:{stream.device}")
    return _workspaces[stream]


@cache
def _pooled_stream(index, turn):
    return streams.create(index).handle


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, *, handle=None):
        index = index_of(device)
        if handle is None:
            handle = _pooled_stream(index, next(_streams_made) % _POOL_SIZE)
            counts.current.streams_created += 1
            driver.has_context[index] = True
        return super().__new__(cls, stream_id=handle, device_index=index, device_type=1)

    @property
    def cuda_stream(self):
        return self.stream_id

    def __cuda_stream__(self):
        return 0, self.stream_id

    @property
    def _queue(self):
        return streams.find(self.device_index, self.stream_id)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    @locked
    def query(self):
        return _has_finished(self._queue.point())

    @locked
    def synchronize(self):
        device.synchronize(self._queue.point())


def _has_finished(point):
    if (status := device.query(point)) not in (device.SUCCESS, device.NOT_READY):
        raise RuntimeError(f"CUDA error {status}")
    return status == device.SUCCESS


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._point = None
        counts.current.events_created += 1

    @locked
    def record(self, stream=None):
        self._point = (stream or current_stream())._queue.point()

    @locked
    def wait(self, stream=None):
        if self._point is not None:
            (stream or current_stream())._queue.wait_for(self._point)

    @locked
    def query(self):
        if self._point is not None:
            device.use_current()  # torch selects no device for this, nor for `synchronize`.
        return _has_finished(self._point)

    @locked
    def synchronize(self):
        if self._point is not None:
            device.use_current()
        device.synchronize(*filter(None, [self._point]))


class CUDAGraph:
    """Its random numbers follow from the generator's state at each replay, as in CUDA."""

    _graph = None

    @locked
    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = current_stream()._queue
        if not stream.handle:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._graph = Graph(stream, _CAPTURE_MODES.index(capture_error_mode), pool)
        self._stream = stream
        self._draws = _state.captured_draws = SimpleNamespace(offset=0, start=None)
        shim.library.set_capturing(True)

    @locked
    def capture_end(self):
        shim.library.set_capturing(False)
        self._graph.end()
        _state.captured_draws = None  # Before torch 2.13, a failure skips this too.

    @locked
    def replay(self):
        stream, draws = current_stream()._queue, self._draws
        stream.push(partial(setattr, draws, "start", tuple(_generators[stream.device])))
        _generators[stream.device][1] += draws.offset
        self._graph.replay(stream)

    def reset(self):
        if self._graph is not None:
            if Graph.capturing is not None and Graph.capturing.forbids_this_thread():
                Graph.capturing.spoil("the destruction of another graph")
            _workspaces.pop(self._stream, None)
            self._graph.is_destroyed, self._graph = True, None

    __del__ = reset


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with torch.cuda.stream(stream or Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def current_stream(device=None):
    return Stream(device, handle=shim.library.get_stream(index_of(device)))


@locked
def synchronize(place=None):
    driver.has_context[index_of(place)] = True
    device.synchronize_all(index_of(place))


def _lazy_init():
    if not driver.visible():
        raise RuntimeError("No CUDA GPUs are available")
    _state.is_initialized = True


def _exchange_device(index):
    """On entering `torch.cuda.device`."""
    if index < 0:
        return -1
    _lazy_init()
    outer = index_of()
    shim.library.set_torch_device(index)
    return outer


def _maybe_exchange_device(index):
    """On leaving it. This opens no context."""
    if index < 0:
        return -1
    inner = device.current()
    shim.library.restore_torch_device(index)
    return inner


def set_device(place):
    if (index := index_of(place)) >= 0:
        _exchange_device(index)
        device.use_current()


def set_stream(stream):
    """It selects the stream's device too. `torch.cuda.stream` calls it on leaving as well."""
    if stream.device_index != index_of():
        shim.library.set_torch_device(stream.device_index)
        device.use_current()
    shim.library.set_stream(stream.device_index, stream.stream_id)


def is_current_stream_capturing():
    return driver.has_context[index_of()] and current_stream()._queue.capture is not None


def _seed(indices, seed):
    _generators.update({index: [int(seed) % (1 << 63), 0] for index in indices})


def _set_rng_state(new_state, device="cuda"):
    _generators[index_of(device)] = new_state.cpu().view(torch.int64).tolist()


def _properties(device=None):
    return SimpleNamespace(name=driver.NAME, major=9, minor=0, total_memory=memory.CAPACITY)


_REPLACEMENTS = {
    **{each.__name__: each for each in (Stream, Event, CUDAGraph, graph, current_stream)},
    **{each.__name__: each for each in (synchronize, _lazy_init, _exchange_device)},
    **{each.__name__: each for each in (_maybe_exchange_device, set_device, set_stream)},
    "is_current_stream_capturing": is_current_stream_capturing,
    "ExternalStream": lambda handle, device: Stream(device, handle=handle),
    "graph_pool_handle": object,
    "is_available": lambda: bool(driver.visible()),
    "is_initialized": lambda: _state.is_initialized,
    "device_count": lambda: len(driver.visible()),
    "current_device": lambda: index_of(),
    "default_stream": lambda device=None: Stream(device, handle=0),
    "set_sync_debug_mode": lambda mode: setattr(_state, "sync_debug_mode", mode),
    "manual_seed": lambda seed: _seed([index_of()], seed),
    "manual_seed_all": lambda seed: _seed(range(len(driver.visible())), seed),
    "get_rng_state": lambda device="cuda": torch.tensor(_generators[index_of(device)]).view(
        torch.uint8
    ),
    "set_rng_state": _set_rng_state,
    "get_device_properties": _properties,
    "is_bf16_supported": lambda including_emulation=True: True,
    "memory_allocated": locked(lambda device=None: counts.allocated),
    "mem_get_info": lambda device=None: (memory.CAPACITY - counts.allocated, memory.CAPACITY),
    "empty_cache": lambda: None,
}


def _place_in_backward():
    if torch._C._current_graph_task_id() < 0:
        return None
    node = torch._C._current_autograd_node()
    return "hook" if node is None or node.name().endswith("AccumulateGrad") else "layer"


def install():
    vars(torch.cuda).update(_REPLACEMENTS)
    torch._C._cuda_getCurrentRawStream = lambda index: current_stream(index).cuda_stream
    torch._C._cuda_endAllocateToPool = lambda index, pool: None
    torch._C._cuda_clearCublasWorkspaces = _workspaces.clear
    torch._C._nccl_version = lambda: 2 << 32  # torch.distributed's logger asks for it.
    torch._C._nccl_version_suffix = lambda: b""
    # A CUDA build of torch would reach for real kernels here.
    torch.backends.cudnn.enabled = False
    for kind in ("cudnn", "flash", "mem_efficient"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
    torch._C._jit_override_can_fuse_on_gpu(False)
    counts.place_in_backward = _place_in_backward
    register_optimizer_step_post_hook(locked(lambda *arguments: counts.end_step()))
