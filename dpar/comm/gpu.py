"""The few CUDA services that the communicator needs, through CuPy."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from dpar.comm.arrays import Buffer
from dpar.util.current_gpu import on_gpu

_CUDA_ERROR_NOT_READY = 600
_ALREADY_SELECTED = nullcontext()


class Gpu:
    """The CUDA device of this `index`: its streams, events, memory and copies.

    Create and use those inside `selected` or `scope`, because CuPy works on the current device.
    """

    def __init__(self, index: int) -> None:
        import cupy

        self.index = index
        self._cupy = cupy
        self._pinned: Any = None
        self._pinned_bytes = 0
        self._streams: dict[int, Any] = {}

    def use_on_this_thread(self) -> None:
        """Select this GPU for good."""
        self._cupy.cuda.Device(self.index).use()

    def make_current(self) -> None:
        self.use_on_this_thread()
        if torch := sys.modules.get("torch"):
            torch.cuda.set_device(self.index)

    def selected(self) -> AbstractContextManager[None]:
        """Make this GPU current. The earlier one comes back afterwards only if it has a context."""
        if self._cupy.cuda.runtime.getDevice() == self.index:
            return _ALREADY_SELECTED
        return on_gpu(self.index)

    @contextmanager
    def scope(self, *, torch_stream: bool) -> Iterator[None]:
        """Make CuPy use this GPU and, with `torch_stream`, the stream that torch is working on."""
        with self.selected(), self._torch_stream() if torch_stream else nullcontext():
            yield

    def stream(self, handle: int) -> Any:
        """The CuPy stream for a CUDA stream of this GPU, which someone else keeps alive."""
        if handle not in self._streams:
            external = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            with self.selected():  # CuPy takes the stream to be of the current device.
                self._streams[handle] = self._cupy.cuda.Stream.from_external(external)
        return self._streams[handle]

    def current_stream(self) -> Any:
        return self._cupy.cuda.get_current_stream()

    def side_stream(self) -> Any:
        # A high priority lets communication start while backward's kernels fill the GPU.
        return self._cupy.cuda.Stream(non_blocking=True, priority=-1)

    def event(self) -> Any:
        return self._cupy.cuda.Event(block=False, disable_timing=True)

    def has_finished(self, event: Any) -> bool:
        """Unlike `event.done`, this raises if the GPU has failed."""
        runtime = self._cupy.cuda.runtime
        status = runtime.eventQuery(event.ptr)
        if status and status != _CUDA_ERROR_NOT_READY:
            raise runtime.CUDARuntimeError(status)
        return not status

    def zeros(self, elements: int, dtype: np.dtype) -> tuple[Buffer, Any]:
        """New device memory for the current stream, and the object that owns it.

        It comes from that stream's pool, so the owner may be dropped while the stream uses it.
        """
        torch = sys.modules.get("torch")
        if (
            torch
            and torch.cuda.is_initialized()
            and self._torch_stream().ptr == self.current_stream().ptr
        ):
            # After backward, torch's cache may hold all the free memory, out of CuPy's reach.
            tensor = torch.zeros(elements * dtype.itemsize, dtype=torch.uint8, device=self.index)
            return Buffer(tensor.data_ptr(), elements, dtype, self.index), tensor
        owner = self._cupy.zeros(elements * dtype.itemsize, np.uint8)
        return Buffer(owner.data.ptr, elements, dtype, self.index), owner

    def download(self, source: Buffer, room_for: Buffer | None = None) -> list[Buffer]:
        """A pinned copy of `source`, then pinned room for a result. Valid until the next call."""
        aligned = -(-source.nbytes // 256) * 256
        needed = max(256, aligned + (room_for.nbytes if room_for else 0))
        if self._pinned_bytes < needed:
            self._pinned, self._pinned_bytes = self._cupy.cuda.alloc_pinned_memory(needed), needed
        staged = [Buffer(self._pinned.ptr, source.elements, source.dtype)]
        if room_for is not None:
            staged.append(Buffer(self._pinned.ptr + aligned, room_for.elements, room_for.dtype))
        self._copy(source, staged[0], self._cupy.cuda.runtime.memcpyDeviceToHost)
        return staged

    def upload(self, source: Buffer, target: Buffer) -> None:
        self._copy(source, target, self._cupy.cuda.runtime.memcpyHostToDevice)

    def _copy(self, source: Buffer, target: Buffer, direction: int) -> None:
        if source.elements:
            stream = self.current_stream()
            copy = self._cupy.cuda.runtime.memcpyAsync
            copy(target.address, source.address, source.nbytes, direction, stream.ptr)
            stream.synchronize()

    def _torch_stream(self) -> Any:
        return self.stream(sys.modules["torch"].cuda.current_stream(self.index).cuda_stream)
