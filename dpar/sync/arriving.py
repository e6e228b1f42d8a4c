"""Lets the next forward pass begin while updated parameters are still on their way.

Until its bucket is waited for, a parameter has the class `_Arriving`. torch then calls us whenever
Python code uses it, in whichever module, and we wait first. Some readers bypass that: TorchScript,
C++ extensions, compiled graphs, and tensors that share the memory. So the first step is a trial. It
waits at once, and checks in the loss's graph that each parameter's first use was one that we saw.
A bucket with any doubtful parameter is never left waiting.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dpar.sync.exchange import Handle
from dpar.util.torch_private import (
    first_readers,
    has_aliases,
    has_compiled,
    next_node_number,
    tensors_among,
    without_subclass_overrides,
)

_GRADIENT: Any = Tensor.grad
_READ_NO_VALUES = (_GRADIENT.__get__, _GRADIENT.__set__)


class Transfer(NamedTuple):
    """A bucket of parameters that has been started."""

    handle: Handle
    parameters: list[Tensor]
    addresses: list[int]


class _Arriving(nn.Parameter):
    """A parameter that is in one of `waiting`'s transfers."""

    waiting: ClassVar[dict[int, tuple["Arrivals", Transfer]]] = {}  # By the parameter's id.

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        used = [] if function in _READ_NO_VALUES else tensors_among((args, kwargs))
        used = [each for each in used if type(each) is cls]
        for each in used:
            if id(each) in cls.waiting:
                arrivals, transfer = cls.waiting[id(each)]
                arrivals.before_use(transfer)
            else:  # Made by code that copies the class of a parameter.
                each.__class__ = nn.Parameter
        if any(isinstance(kind, type) and kind not in (cls, Tensor) for kind in types):
            return _without_watching(used, partial(function, *args, **kwargs or {}))
        with without_subclass_overrides():
            first_node = next_node_number()
            result = function(*args, **kwargs or {})
            if nodes := range(first_node, next_node_number()):
                for each in used:
                    if id(each) in cls.waiting:
                        cls.waiting[id(each)][0].note_use(each, nodes)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))


def wait_for_all() -> None:
    """That includes the transfers of dropped optimizers, which keep their parameters alive."""
    for arrivals in {arrivals for arrivals, _ in _Arriving.waiting.values()}:
        arrivals.finish()


def used_here(parameter: Tensor | None) -> Tensor | None:
    """For an input of a custom autograd function, whose use of it we would otherwise not see."""
    return parameter.view(parameter.shape) if type(parameter) is _Arriving else parameter


def _without_watching(parameters: list[Tensor], call: Any) -> Any:
    """Another tensor subclass is among the arguments, and must get its turn."""
    for each in parameters:
        each.__class__ = nn.Parameter
    return call()


class _Trial:
    """Finds the parameters whose first use for each loss is one that we see. All go by id."""

    running: ClassVar[set["_Trial"]] = set()

    def __init__(self) -> None:
        self.nodes_seen: dict[int, set[int]] = defaultdict(set)  # Those that our uses made.
        self.doubtful: set[int] = set()
        self._passed: set[int] = set()
        self.running.add(self)

    def check(self, loss: Tensor) -> None:
        for leaf, node in first_readers(loss).items():
            (self._passed if node in self.nodes_seen[leaf] else self.doubtful).add(leaf)

    def end(self) -> set[int]:
        self.running.discard(self)
        return self._passed - self.doubtful


def note_loss(loss: Tensor) -> None:
    """Show a trial the autograd graph that it must check."""
    for trial in _Trial.running:
        trial.check(loss)


class Arrivals:
    """The transfers of one optimizer's latest step."""

    def __init__(self) -> None:
        self._transfers: dict[int, Transfer] = {}  # By id, in the order in which they started.
        self._stream: torch.cuda.Stream | None = None  # The one that the step ran on.
        self._trial: _Trial | None = None
        self._safe: set[int] | None = None  # The ids of the parameters that may be left waiting.

    def start_over(self) -> None:
        """The parameters have changed, so the next step is a trial."""
        self._safe = None

    def add(self, transfers: list[Transfer]) -> None:
        self._trial = _Trial() if transfers and self._safe is None else None
        self._stream = None
        for transfer in transfers:
            if transfer.parameters[0].is_cuda:
                self._stream = torch.cuda.current_stream(transfer.parameters[0].device)
            may_wait = not has_compiled() and all(
                type(each) is nn.Parameter
                and (self._safe is None or id(each) in self._safe)
                and not has_aliases(each)
                for each in transfer.parameters
            )
            if self._trial is not None or not may_wait:
                transfer.handle.wait(transfer.addresses)
            if may_wait:
                self._transfers[id(transfer)] = transfer
                for each in transfer.parameters:
                    _Arriving.waiting[id(each)] = self, transfer
                    each.__class__ = _Arriving
        if self._trial is not None and not self._transfers:  # Nothing can be watched this time.
            self._trial.end()
            self._trial = None

    def before_use(self, transfer: Transfer) -> None:
        if self._trial is None:
            self._release(transfer)

    def note_use(self, parameter: Tensor, nodes: range) -> None:
        """A use of `parameter` has made autograd nodes with these numbers."""
        if self._trial is not None:
            self._trial.nodes_seen[id(parameter)].update(nodes)
            if parameter.is_cuda and torch.cuda.current_stream(parameter.device) != self._stream:
                self._trial.doubtful.add(id(parameter))

    def finish(self) -> None:
        """Wait for all that is left."""
        for transfer in list(self._transfers.values()):
            self._release(transfer)
        if self._trial is not None:
            self._safe, self._trial = self._trial.end(), None

    def _release(self, transfer: Transfer) -> None:
        del self._transfers[id(transfer)]
        for each in transfer.parameters:
            del _Arriving.waiting[id(each)]
            each.__class__ = nn.Parameter
        if self._trial is not None:
            return
        if self._stream is None:
            transfer.handle.wait(transfer.addresses)
            return
        current = torch.cuda.current_stream(self._stream.device)
        with torch.cuda.stream(self._stream):
            transfer.handle.wait(transfer.addresses)
        if current != self._stream:
            current.wait_stream(self._stream)
