"""Lets the next forward pass begin while updated parameters are still on their way.

Until its bucket is waited for, a parameter has the class `_Arriving`. torch then calls us whenever
Python code uses it, in whichever module, and we wait first. Some readers bypass that: TorchScript,
C++ extensions, compiled graphs, and tensors that share the memory. So the first step is a trial. It
waits at once but watches the uses, and a bucket with any doubtful parameter is never left waiting.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from dpar.exchange.exchange import Handle
from dpar.util.torch_private import (
    has_aliases,
    has_compiled,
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
            result = function(*args, **kwargs or {})
            if used and any(each.grad_fn is not None for each in tensors_among(result)):
                for each in used:
                    if id(each) in cls.waiting:
                        cls.waiting[id(each)][0].note_use(each)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))


def _without_watching(parameters: list[Tensor], call: Any) -> Any:
    """Another tensor subclass is among the arguments, and must get its turn."""
    for each in parameters:
        each.__class__ = nn.Parameter
    return call()


class Arrivals:
    """The transfers of one optimizer's latest step."""

    def __init__(self) -> None:
        self._transfers: dict[int, Transfer] = {}  # By id, in the order in which they started.
        self._stream: torch.cuda.Stream | None = None  # The one that the step ran on.
        self._is_trial = False
        self._seen: set[int] = set()
        self._used_elsewhere: set[int] = set()
        self._safe: set[int] | None = None  # The ids of the parameters that may be left waiting.

    def start_over(self) -> None:
        """The parameters have changed, so the next step is a trial."""
        self._safe = None

    def add(self, transfers: list[Transfer]) -> None:
        self._is_trial, self._stream = self._safe is None, None
        self._seen, self._used_elsewhere = set(), set()
        for transfer in transfers:
            if transfer.parameters[0].is_cuda:
                self._stream = torch.cuda.current_stream(transfer.parameters[0].device)
            may_wait = not has_compiled() and all(
                type(each) is nn.Parameter
                and (self._safe is None or id(each) in self._safe)
                and not has_aliases(each)
                for each in transfer.parameters
            )
            if self._is_trial or not may_wait:
                transfer.handle.wait(transfer.addresses)
            if may_wait:
                self._transfers[id(transfer)] = transfer
                for each in transfer.parameters:
                    _Arriving.waiting[id(each)] = self, transfer
                    each.__class__ = _Arriving

    def before_use(self, transfer: Transfer) -> None:
        if not self._is_trial:
            self._release(transfer)

    def note_use(self, parameter: Tensor) -> None:
        """Autograd has recorded a use of `parameter` in the trial."""
        self._seen.add(id(parameter))
        if parameter.is_cuda and torch.cuda.current_stream(parameter.device) != self._stream:
            self._used_elsewhere.add(id(parameter))

    def finish(self) -> None:
        """Wait for all that is left."""
        for transfer in list(self._transfers.values()):
            self._release(transfer)
        if self._is_trial:
            self._safe, self._is_trial = self._seen - self._used_elsewhere, False

    def _release(self, transfer: Transfer) -> None:
        del self._transfers[id(transfer)]
        for each in transfer.parameters:
            del _Arriving.waiting[id(each)]
            each.__class__ = nn.Parameter
        if self._is_trial:
            return
        if self._stream is None:
            transfer.handle.wait(transfer.addresses)
            return
        current = torch.cuda.current_stream(self._stream.device)
        with torch.cuda.stream(self._stream):
            transfer.handle.wait(transfer.addresses)
        if current != self._stream:
            current.wait_stream(self._stream)
