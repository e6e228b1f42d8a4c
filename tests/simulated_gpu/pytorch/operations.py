"""Runs a torch operation on the simulated GPU: checks it, queues it, and returns its outputs.

The outputs must exist before the operation has run. A rehearsal on zeros, remembered for each
combination of shapes, tells what they look like.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from tests.simulated_gpu import device, streams
from tests.simulated_gpu.pytorch import cuda_module, shim, twins

_TAKE_HOST_INDICES = ("index", "_index_put_impl_")
_NEED_THE_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_ALSO_NEED_THE_VALUES = ("_coalesce", "_to_sparse")
_USE_CUBLAS = ("mm", "addmm", "bmm")
_REHEARSALS_KEPT = 200

backing = torch.ops.simulated_gpu.backing.default._op
_INCLUDED = DispatchKeySet(DispatchKey.BackendSelect)
_EXCLUDED = DispatchKeySet(DispatchKey.ADInplaceOrView)
_AUTOGRAD = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
for _key in (*_AUTOGRAD, "AutocastCPU", "AutocastCUDA", "Python"):
    _EXCLUDED = _EXCLUDED.add(getattr(DispatchKey, _key))


class plain_torch:
    """Queued work may run on any thread, and must not meet its autograd, autocast or modes.

    Every operation enters this twice, and a generator would be slower.
    """

    def __enter__(self):
        self._keys = torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)
        self._functions = torch._C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *exception):
        self._functions.__exit__(*exception)
        self._keys.__exit__(*exception)


def find(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [_mapped(function, item) for item in value]
    return value


def _map_outputs(function, outputs):
    """A closure that called itself would keep its tensors until the next garbage collection."""
    if type(outputs) in (list, tuple):
        return type(outputs)(_map_outputs(function, each) for each in outputs)
    return function(outputs)


def _parts(sparse):
    if sparse.layout is torch.sparse_coo:
        return sparse._indices(), sparse._values()
    return sparse.crow_indices(), sparse.col_indices(), sparse.values()


def _with_parts(sparse, function):
    parts = list(map(function, _parts(sparse)))
    options = {"size": sparse.shape, "device": parts[0].device, "check_invariants": False}
    if sparse.layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=sparse.is_coalesced(), **options)
    return torch.sparse_csr_tensor(*parts, **options)


class _Fresh(NamedTuple):
    """An output that needs memory of its own."""

    shape: tuple
    strides: tuple
    dtype: torch.dtype


class _Call:
    """One call's arguments, by name, with the host's view of each tensor."""

    def __init__(self, operation, arguments, options):
        self.operation = operation
        self.values = dict(zip(operation.parameters, arguments, strict=False), **options)
        self.tensors, self.written, description = [], [], []
        for name, value in self.values.items():
            is_list = isinstance(value, list | tuple)
            for item in value if is_list else [value]:
                if isinstance(item, Tensor):
                    self.tensors.append((name, item))
                    strides = item.stride() if item.layout is torch.strided else None
                    description.append((item.shape, strides, item.dtype))
                    if name in operation.written:
                        self.written.append(item)
                else:
                    # A learning rate changes at every step, and changes no output's shape.
                    is_amount = type(item) is float and "out" not in self.values
                    description.append(float if is_amount else (type(item), item))
            description.append(name)
        self.description = tuple(description)
        self.device = self._common_device()

    def _common_device(self):
        places = {
            tensor.device
            for name, tensor in self.tensors
            if tensor.is_cuda or not self.operation.takes_from_host(name, tensor)
        }
        if len(places) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.operation.name} found "
                f"{' and '.join(sorted(map(str, places)))}"
            )
        return places.pop() if places else self.values["device"]

    def on_host(self):
        """The arguments as the kernel sees them, and the ranges that it reads and writes."""
        reads, writes, values = [], [], {}
        for name, value in self.values.items():
            ranges = writes if name in self.operation.written else reads

            def view(tensor, ranges=ranges):
                if not tensor.is_cuda:
                    return tensor.clone()
                if tensor.layout is not torch.strided:
                    return _with_parts(tensor, view)
                host, *span = backing(tensor)
                ranges.append(span)
                return host

            values[name] = "cpu" if name == "device" else _mapped(view, value)
        return values, reads, writes


class Operation:
    def __init__(self, name):
        overload = find(name)
        self.name, self._family = name, name.partition(".")[0]
        # A number that stood for a tensor arrives as a number, which may need another overload.
        takes_numbers = torch.Tag.pointwise in overload.tags
        self._function = twins.TWINS.get(
            name, overload.overloadpacket if takes_numbers else overload
        )
        arguments = overload._schema.arguments
        self.parameters = [each.name for each in arguments]
        self._positional = [each.name for each in arguments if not each.kwarg_only]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        if "batch_norm" in name and "backward" not in name:
            self.written |= {"running_mean", "running_var"}  # Their schemas do not say so.
        self._is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self._waits = bool(_NEED_THE_VALUES & set(overload.tags))
        self._waits |= self._family.startswith(_ALSO_NEED_THE_VALUES)
        self._rehearsals = {}

    def takes_from_host(self, name, tensor):
        if name == "indices" and self._family in _TAKE_HOST_INDICES:
            return True
        return tensor.ndim == 0 and name not in self.written

    @streams.locked
    def __call__(self, *arguments, **options):
        with plain_torch():
            return self._issue(_Call(self, arguments, options))

    def _issue(self, call):
        stream = shim.current_stream(cuda_module.index_of(call.device))
        seed = cuda_module.next_seed(stream) if self._is_random else None
        waits = self._waits
        if self._family in _TAKE_HOST_INDICES:
            waits = any(name == "indices" and t.dtype is torch.bool for name, t in call.tensors)
        is_dense = all(tensor.layout is torch.strided for _, tensor in call.tensors)
        rehearsal = self._rehearsal(call) if is_dense and not waits else None
        if rehearsal is None:
            return self._run_now(call, stream, seed, waits)

        shapes, outputs = rehearsal
        for tensor, (shape, strides) in zip(call.written, shapes, strict=True):
            if tensor.shape != shape:
                tensor.resize_(shape).as_strided_(shape, strides)
        values, reads, writes = call.on_host()
        targets = []
        if self._family in _USE_CUBLAS and stream.handle:  # The default stream is never captured.
            writes.append(backing(cuda_module.cublas_workspace(stream))[1:])

        def make(output):
            if isinstance(output, _Fresh):
                tensor = torch.empty_strided(*output[:2], dtype=output.dtype, device=call.device)
                host, *span = backing(tensor)
                targets.append(host)
                writes.append(span)
                return tensor
            targets.append(None)
            return None if output is None else call.written[output]

        results = _map_outputs(make, outputs)

        def work():
            with plain_torch():
                found = _flattened(self._compute(values, seed))
                for target, result in zip(targets, found, strict=True):
                    if target is not None:
                        target.copy_(result)

        device.launch(self.name, stream, reads, writes, work)
        return results

    def _compute(self, values, seed):
        options = dict(values)
        if self._is_random:
            options["generator"] = torch.Generator().manual_seed(seed())
        arguments = []
        for name in self._positional:
            if name not in options:
                break
            arguments.append(options.pop(name))
        return self._function(*arguments, **options)

    def _rehearsal(self, call):
        if call.description not in self._rehearsals:
            if len(self._rehearsals) == _REHEARSALS_KEPT:
                self._rehearsals.clear()
            self._rehearsals[call.description] = self._rehearse(call)
        return self._rehearsals[call.description]

    def _rehearse(self, call):
        """The written arguments' shapes and the outputs, or None if zeros cannot tell."""
        values = {name: _mapped(_zeros_like, value) for name, value in call.values.items()}
        if "device" in values:
            values["device"] = "cpu"
        written = _flattened([value for name, value in values.items() if name in self.written])
        written = [tensor for tensor in written if tensor is not None]
        try:
            results = self._compute(values, lambda: 0)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return None  # Running it for real raises again, if the arguments are at fault.

        def describe(result):
            if isinstance(result, list | tuple):
                return (list if isinstance(result, list) else tuple)(map(describe, result))
            if result is None:
                return None
            same = (index for index, tensor in enumerate(written) if tensor is result)
            return next(same, _Fresh(result.shape, result.stride(), result.dtype))

        if all(each is None or _is_dense_tensor(each) for each in _flattened(results)):
            return [(tensor.shape, tensor.stride()) for tensor in written], describe(results)
        return None

    def _run_now(self, call, stream, seed, waits):
        """For outputs that depend on the values. Only `waits` tells the program of any order."""
        values, reads, writes = call.on_host()
        device.launch(self.name, stream, reads, writes, lambda: None)
        if waits or stream.capture is not None:
            cuda_module.host_waits_for(stream)
        else:
            streams.run_until(stream.point())

        def place(result):
            is_dense = result.layout is torch.strided
            return place_dense(result) if is_dense else _with_parts(result, place_dense)

        def place_dense(result):
            tensor = torch.empty_like(result, device=call.device)
            host, *span = backing(tensor)
            device.record_accesses(self.name, stream, [], [span])
            host.copy_(result)
            return tensor

        copies = {name: _mapped(Tensor.clone, values[name]) for name in self.written & set(values)}
        results = self._compute(values | copies, seed)
        originals = {}
        for name, copy in copies.items():
            for original, result in zip(*map(_flattened, (call.values[name], copy)), strict=True):
                if original is not None:
                    originals[id(result)] = original
                    dense = original.layout is torch.strided
                    (original.resize_(result.shape) if dense else original).copy_(place(result))
        placed = _mapped(lambda r: originals[id(r)] if id(r) in originals else place(r), results)
        return tuple(placed) if isinstance(results, tuple) else placed


def _is_dense_tensor(value):
    return isinstance(value, Tensor) and value.layout is torch.strided


def _flattened(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flattened(item)]
    return [value]


def _zeros_like(tensor):
    zeros = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros


def on_lists(name):
    """A `_foreach_` operation: one launch if the tensors are alike, else one for each."""
    fused, overload = Operation(name), find(name)

    def kernel(*arguments, **options):
        lists = [a for a in arguments if isinstance(a, list) and a and isinstance(a[0], Tensor)]
        with plain_torch():
            alike = all(
                tensor.is_cuda
                and tensor.layout is torch.strided
                and tensor.dtype is tensors[0].dtype
                and (tensor.shape, tensor.stride()) == (first.shape, first.stride())
                for tensors in lists
                for tensor, first in zip(tensors, lists[0], strict=False)
            )
            # A number on the device must have the list's dtype too.
            numbers = [a for a in arguments if isinstance(a, Tensor) and a.is_cuda]
            alike = alike and all(number.dtype is lists[0][0].dtype for number in numbers)
            alike = alike and not (name.startswith("_foreach_norm") and lists[0][0].is_complex())
        if not alike:
            return overload.redispatch(DispatchKeySet(DispatchKey.CPU), *arguments, **options)
        if fused.written:  # For these, the kernel does it rather than the dispatcher.
            torch.autograd.graph.increment_version(lists[0])
        return fused(*arguments, **options)

    return kernel
