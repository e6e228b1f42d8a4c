"""The operations that move memory between host and device, or manage it."""

import math

import torch
from torch._C import DispatchKey, DispatchKeySet

from tests.simulated_gpu import counts, device, memory, streams
from tests.simulated_gpu.pytorch import cuda_module, shim
from tests.simulated_gpu.pytorch.operations import backing, plain_torch

_AS_ON_CPU = DispatchKeySet(DispatchKey.CPU)


def _view_and_span(tensor):
    host, *span = backing(tensor)
    return host if tensor.is_cuda else tensor.detach(), tuple(span)


@streams.locked
def copy_(self, src, non_blocking=False):
    with plain_torch():
        src = src.expand(self.shape)
        if not self.numel():
            return self
        stream = shim.current_stream((src if src.is_cuda else self).device.index)
        (target, written), (source, read) = _view_and_span(self), _view_and_span(src)
        on_host = next((each for each in (self, src) if not each.is_cuda), None)

        def work():
            with plain_torch():
                target.copy_(source)

        counts.current.uploads += on_host is src
        if on_host is None:
            device.launch("copy_", stream, [read], [written], work, is_copy=True)
        elif on_host.is_pinned():
            device.launch_pinned_copy("copy_", stream, read, written, work, on_host)
        elif on_host is src:
            if stream.capture is not None:
                raise RuntimeError("a capture cannot copy from host memory that is not pinned")
            source = source.clone()  # The driver stages pageable memory before it returns.
            device.launch("copy_", stream, [], [written], work, is_copy=True)
        else:
            device.launch("copy_", stream, [read], [], work, is_copy=True)
            non_blocking = False
        if on_host is not None and not non_blocking:
            cuda_module.host_waits_for(stream)
    return self


def resize_(self, size, *, memory_format=None):
    storage = self.untyped_storage()
    needed = (self.storage_offset() + math.prod(size)) * self.element_size()
    with torch.cuda.device(self.device), plain_torch():
        if 0 < storage.nbytes() < needed:  # The CPU's kernel would copy the old bytes itself.
            larger = torch.empty(needed, dtype=torch.uint8, device=self.device)
            larger[: storage.nbytes()] = _bytes_of(storage)
            self.set_(larger.untyped_storage(), self.storage_offset(), self.shape, self.stride())
        resize = torch.ops.aten.resize_.default
        return resize.redispatch(_AS_ON_CPU, self, size, memory_format=memory_format)


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copy_storage(storage, *, device=None, non_blocking=False):
    return _bytes_of(storage).to(device, copy=True).untyped_storage()


def _resize_storage(storage, size):
    """As in CUDA, the old block is freed, and the new one belongs to the current stream."""
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    with plain_torch():
        resized = torch.empty(size, dtype=torch.uint8, device=storage.device)
        if kept := min(size, storage.nbytes()):
            resized[:kept] = _bytes_of(storage)[:kept]
        # torch swaps storages of different sizes only if one is empty.
        storage._swap_data_ptr_(resized.new_empty(0).untyped_storage())
        storage._swap_data_ptr_(resized.untyped_storage())
    return storage


def install():
    """A CPU build of torch cannot make a CUDA storage except through a tensor."""
    torch.UntypedStorage.clone = torch.UntypedStorage.to = _copy_storage
    torch.UntypedStorage.resize_ = _resize_storage


@streams.locked
def record_stream(self, s):
    """Registered for dense tensors only, as in CUDA."""
    if address := self.untyped_storage().data_ptr():
        memory.block_at(address).recorded_streams.add(streams.find(s.device_index, s.stream_id))


KERNELS = {each.__name__: lambda name, each=each: each for each in (copy_, resize_, record_stream)}
