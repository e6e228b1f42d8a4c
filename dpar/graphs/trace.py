"""Records an eager step's operations, to tell whether a replay would do the same."""

import random
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, takewhile, zip_longest
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from dpar.comm.group import Group
from dpar.graphs.signature import is_plain
from dpar.util.torch_private import DispatchMode, leaves_of, tensors_among, written_arguments

aten = torch.ops.aten
_READS = "reads the device"
Storage = weakref.ref[torch.UntypedStorage]


class Trace(DispatchMode):
    """What one call of the step did.

    Attributes:
        problem: Why the step cannot be replayed, or nothing.
        external: The GPU memory that it uses and did not allocate, apart from its `inputs`.
        written: The part of that which it writes, with the dtype.
        trainable, modules: The leaves that may get a gradient, and the modules that ran.
    """

    supports_higher_order_operators = True

    def __init__(self, group: Group, inputs: Sequence[Tensor]) -> None:
        """The function that makes it must go on to call the step."""
        super().__init__()
        self._caller = id(sys._getframe(1))  # noqa: SLF001
        self._group, self._thread = group, threading.get_ident()
        self._inputs = weakref.WeakSet(each.untyped_storage() for each in inputs)
        self._allocated: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.work: list[tuple[object, str]] = []  # Each piece, with the line that asked for it.
        self.is_paused, self._counters = False, self._host_counters()
        self.problem = ""
        self.external: set[Storage] = set()
        self.written: dict[Storage, torch.dtype] = {}
        self.trainable: dict[Tensor, None] = {}
        self.modules: dict[nn.Module, None] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Compiled code runs uncompiled here, since its kernels would hide what they use."""
        with (
            warnings.catch_warnings(),
            torch.compiler.set_stance("force_eager"),
            register_module_forward_pre_hook(lambda each, _: self.modules.update({each: None})),
            self,
        ):
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that stays outside the graph."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused, self._counters = False, self._host_counters()

    def add(self, work: object) -> None:
        """Note something that must be the same in every step."""
        self.work.append((work, self._line()))
        before, self._counters = self._counters, self._host_counters()
        if before[:2] != self._counters[:2]:
            self.refuse("draws a random number on the host, at or just before")
        elif before != self._counters:
            self.refuse("uses another communicator, or send or recv, at or just before")

    def refuse(self, reason: str) -> None:
        self.problem = self.problem or f"{reason} {self._line()}"

    def uses(self, tensor: Tensor) -> bool:
        """Whether it read or wrote the memory of this one, which it did not allocate."""
        return is_plain(tensor) and weakref.ref(tensor.untyped_storage()) in self.external

    def difference_from(self, earlier: "Trace") -> str:
        for mine, theirs in zip_longest(self.work, earlier.work):
            if mine is None or theirs is None or mine[0] != theirs[0]:
                lines = " or ".join(dict.fromkeys(each[1] for each in (mine, theirs) if each))
                return f"does other work, or uses other tensors, in each call at {lines}"
        return ""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs := kwargs or {}))
        if not (self.is_paused or self.problem):
            if not (reason := _obstacle(operation, args, kwargs, result)):
                self._record(operation, args, kwargs, result)
            # Libraries such as transformers leave such reads out of a capture, so that may work.
            elif not (reason == _READS and "-packages/" in self._line().partition(", from")[0]):
                self.refuse(f"{reason} at")
        return result

    def _record(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        work, results = list[object]([operation]), tensors_among(result)
        if operation is aten.lift_fresh.default:  # torch.tensor(values)
            work.append(repr(result.tolist()))
        elif not all(each.is_meta for each in results or tensors_among((args, kwargs))):
            work += map(self._describe, leaves_of((args, kwargs)))
        else:
            return
        for each in written_arguments(operation, args, kwargs):
            if each.untyped_storage() in self._inputs:
                self.refuse("writes to one of its arguments at")
            elif (storage := weakref.ref(each.untyped_storage())) in self.external:
                self.written[storage] = each.dtype
        for each in results:
            if weakref.ref(each.untyped_storage()) not in self.external:
                self._allocated.add(each.untyped_storage())
        self.add(work)

    def _describe(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return type(value) if callable(value) else repr(value)
        form, storage = (value.shape, value.stride(), value.dtype), value.untyped_storage()
        if storage in self._allocated or storage in self._inputs:
            return form
        if not value.is_cuda:
            self.refuse("uses a tensor that is not on the GPU at")
        if value.requires_grad and value.is_leaf:
            self.trainable[value] = None
        self.external.add(weakref.ref(storage))
        return form, weakref.ref(storage), value.storage_offset()

    def _host_counters(self) -> tuple[object, ...]:
        numpy_state: Any = np.random.get_state(legacy=False)["state"]
        words = [np.asarray(each).tolist() for each in numpy_state.values()]
        other_collectives = self._group.status_record.collectives - self._group.waiter.sequence
        return random.getstate(), words, other_collectives

    def _line(self) -> str:
        frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(None)
        if threading.get_ident() != self._thread:  # Autograd's thread works for the step's.
            caller = sys._current_frames()[self._thread]
            frames = chain(frames, traceback.walk_stack(caller))
        return line_among(takewhile(lambda each: id(each[0]) != self._caller, frames))


def line_among(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The user's innermost and outermost line, or else dpar's. `frames` go outwards."""
    own = ("torch.", "contextlib.", "dpar.graphs.")
    lines = [each for each in frames if not f"{_module(each)}.".startswith(own)]
    lines = [each for each in lines if not _module(each).startswith("dpar.")] or lines
    ends = dict.fromkeys(f"{frame.f_code.co_filename}:{n}" for frame, n in lines[:1] + lines[-1:])
    return ", from ".join(ends) or "the step's end"


def _module(line: tuple[FrameType, int]) -> str:
    return str(line[0].f_globals.get("__name__"))


def _obstacle(operation: Any, args: Any, kwargs: Any, result: Any) -> str:
    """What a graph cannot hold. Whatever this misses makes the capture fail instead."""
    inputs, tags = tensors_among((args, kwargs)), getattr(operation, "tags", ())
    tensors = inputs + tensors_among(result)
    if not all(map(is_plain, tensors)):
        return "uses a sparse or otherwise special tensor"
    if not any(each.is_cuda for each in tensors):
        return "draws a random number on the host" * (Tag.nondeterministic_seeded in tags)
    if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
        return "draws from a generator of its own"
    is_copy = operation in (aten.copy_.default, aten._to_copy.default)  # noqa: SLF001
    is_shaped_by_values = Tag.dynamic_output_shape in tags and not kwargs.get("output_size")
    if operation is aten.index.Tensor:
        is_shaped_by_values = any(each.dtype in (torch.bool, torch.uint8) for each in inputs[1:])
    if Tag.data_dependent_output in tags or is_shaped_by_values or (is_copy and result.is_cpu):
        return _READS
    from_host = any(each.is_cpu and (each.ndim or is_copy) for each in inputs)
    is_upload = operation is aten.lift_fresh.default and result.numel() > 0
    return "copies from the host" * (from_host or is_upload)
