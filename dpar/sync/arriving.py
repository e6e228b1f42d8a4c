"""Lets the next forward pass begin while a sharded optimizer's parameters are still on their way.

From `step()` until the next loss, a torch function mode shows us this thread's torch calls, and
we wait for the parameters among their arguments. Some readers bypass that: TorchScript, C++
extensions, compiled graphs, and tensors that share the memory. So the first step is a trial. It
waits at once, and checks in the loss's graph that each parameter's first use was one we saw. A
bucket with any doubtful parameter is never left waiting.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpar.comm.group import Group
from dpar.sync.bucket import Stream
from dpar.sync.communicating import current_stream
from dpar.sync.exchange import Handle
from dpar.util.torch_private import (
    first_readers,
    has_aliases,
    has_compiled,
    next_node_number,
    pop_lasting_mode,
    push_lasting_mode,
    tensors_among,
)

_GRADIENT: Any = Tensor.grad
_READ_NO_VALUES = (_GRADIENT.__get__, _GRADIENT.__set__)


class Transfer(NamedTuple):
    """A bucket of parameters that was started from `stream`."""

    group: Group
    handle: Handle
    parameters: list[Tensor]
    addresses: list[int]
    stream: Stream

    def wait(self) -> None:
        """Both that stream and the current one."""
        with self.group.selected():
            for stream in {self.stream, current_stream(self.group)}:
                self.handle.wait(self.addresses, stream)


class _Arriving(TorchFunctionMode):
    """The parameters that are on their way, or on trial. All go by id."""

    def __init__(self) -> None:
        self.waiting: dict[int, Transfer] = {}
        self.on_trial: dict[int, tuple[Transfer, set[int]]] = {}  # With the set that they may join.
        self.nodes_seen: dict[int, set[int]] = defaultdict(set)  # Made by the calls that we saw.
        self.is_active = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (self.waiting or self.on_trial) or function in _READ_NO_VALUES:
            return function(*args, **kwargs)
        used = []
        for each in (*args, *kwargs.values()):
            for key in map(id, tensors_among(each) if isinstance(each, list | tuple) else [each]):
                if key in self.waiting or key in self.on_trial:
                    used.append(key)
        return (
            self._call(partial(function, *args, **kwargs), used)
            if used
            else function(*args, **kwargs)
        )

    @torch.compiler.disable
    def _call(self, call: Callable[[], Any], used: list[int]) -> Any:
        for key in used:
            self.wait_for(key)
        first_node, result = next_node_number(), call()
        for key in self.on_trial.keys() & used:
            self.nodes_seen[key].update(range(first_node, next_node_number()))
            if current_stream((transfer := self.on_trial[key][0]).group) is not transfer.stream:
                del self.on_trial[key]  # A third stream would not wait for it.
        return result

    def wait_for(self, key: int) -> None:
        if (transfer := self.waiting.get(key)) is not None:
            for each in transfer.parameters:
                del self.waiting[id(each)]
            transfer.wait()


arriving = _Arriving()


def watch(transfers: Sequence[Transfer], safe: set[int], *, is_trial: bool) -> None:
    """Leave waiting those whose parameters are all in `safe`, which a trial fills."""
    can_watch = len(transfers) > 1 and not has_compiled()
    watched = []
    for transfer in transfers:
        is_safe = all(id(each) in safe and not has_aliases(each) for each in transfer.parameters)
        if can_watch and is_safe:
            watched.append(transfer)
        else:
            transfer.wait()
    arriving.waiting |= {id(p): each for each in watched for p in each.parameters}
    if can_watch and is_trial:
        arriving.on_trial |= {id(p): (each, safe) for each in transfers for p in each.parameters}
    if arriving.waiting or arriving.on_trial:
        pop_lasting_mode(arriving)
        arriving.is_active = push_lasting_mode(arriving)
        if not arriving.is_active:
            wait_for_all()


def used_here(parameter: Tensor | None) -> Tensor | None:
    """For an input of a custom autograd function, whose use of it a trial would not see."""
    return None if parameter is None else parameter.view(parameter.shape)


def note_loss(loss: Tensor) -> None:
    """Forward is over. A trial checks this loss's graph, or waits for one that has a graph."""
    for key, node in first_readers(loss).items() if arriving.on_trial else ():
        if key in arriving.on_trial and node in arriving.nodes_seen[key]:
            arriving.on_trial[key][1].add(key)
    if loss.requires_grad or not arriving.on_trial:
        wait_for_all()


def abandon_all() -> None:
    """For transfers that only a failed capture has started."""
    arriving.waiting.clear()
    wait_for_all()


def wait_for_all() -> None:
    """That includes the transfers of dropped optimizers, which keep their parameters alive."""
    while arriving.waiting:
        arriving.wait_for(next(iter(arriving.waiting)))
    arriving.on_trial, arriving.is_active = {}, False
    arriving.nodes_seen.clear()
    pop_lasting_mode(arriving)
