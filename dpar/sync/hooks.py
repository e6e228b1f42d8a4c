"""The hooks that tell the reducer of each gradient, and what they have seen of the running pass.

A hook runs between two layers' kernels, with cold caches, so each line of Python in it costs about
a microsecond for each tensor. All parameters therefore share one hook. Where nothing can leave
during backward, it turns into a bare `list.append` after the first gradient.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from operator import attrgetter, is_
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dpar.comm.group import Group
from dpar.sync.bucket import Stream
from dpar.sync.parameters import DROPPED, ParameterState
from dpar.util import torch_private
from dpar.util.torch_private import current_stream_id, never_traced

_attributes_of = attrgetter("parameter.__dict__")


class Hooks:
    """Calls `wake` at a pass's first gradient, then at the count that it returns, or never."""

    def __init__(
        self,
        group: Group,
        wake: Callable[[Tensor], float | None],
        expect_gradients: Callable[[], None],
    ) -> None:
        self._device, self._wake, self.expect_gradients = group.gpu, wake, expect_gradients
        self.gpu = None if group.gpu is None else group.gpu.index
        self._by_id: dict[int, ParameterState] = {}
        self._handles: dict[ParameterState, list[RemovableHandle]] = {}
        self._attributes: dict[ParameterState, dict[str, Any]] = {}  # See `follow_swaps`.
        self._listener = self._on_gradient  # Kept, since the hook lets go of it in mid-call.
        self._hook: Any = partial(self._listener)
        self._joined: Any = None  # An event.
        self.count = 0  # Of this pass's gradients, until `wake` has had enough.
        self._wake_at = 0.0
        self._unsorted: list[Tensor] = []
        self._arrivals: dict[ParameterState, int] = {}
        self._numbers = count(1)
        self.new_gradients: set[ParameterState] = set()  # Their `.grad` was None before.
        self._streams: dict[int, None] = {}  # A layer's backward runs on its forward's stream.

    @never_traced
    def _on_gradient(self, parameter: Tensor) -> None:
        self._unsorted.append(parameter)
        self.count += 1
        if self.gpu is not None:
            self._streams[current_stream_id(self.gpu)] = None
        if self.count >= self._wake_at:
            if (wake_at := self._wake(parameter)) is None:
                self._hook.__setstate__((self._unsorted.append, (), None, None))
            else:
                self._wake_at = wake_at

    def listen(self) -> None:
        """Call `wake` at the next gradient."""
        self._wake_at = 0
        self._hook.__setstate__((self._listener, (), None, None))

    def arrivals(self) -> dict[ParameterState, int]:
        """Those that this pass has reached, each with the count at its latest gradient."""
        if taken := self._unsorted[:]:  # Parameters on the CPU are added by another thread.
            del self._unsorted[: len(taken)]
            states = map(self._by_id.__getitem__, map(id, taken))
            self._arrivals.update(zip(states, self._numbers, strict=False))
        return self._arrivals

    def end_pass(self) -> None:
        self.count, self._numbers, self._arrivals = 0, count(1), {}
        self.new_gradients, self._streams = set(), {}
        self.listen()

    def state_of(self, parameter: Tensor) -> ParameterState | None:
        """None if it has no hook. It may have the id of a parameter that has been freed."""
        state = self._by_id.get(id(parameter))
        hooks = torch_private.hooks_after_gradient(parameter)
        return state if state is not None and self._handles[state][0].id in hooks else None

    def attach(self, state: ParameterState) -> None:
        parameter = state.parameter
        register = parameter.register_post_accumulate_grad_hook
        self._handles[state] = [_while_trainable(parameter, register, self._hook)]
        self._by_id[id(parameter)], self._attributes[state] = state, vars(parameter)

    def attach_before(self, state: ParameterState, hook: Callable[[ParameterState], None]) -> None:
        """Have `hook` run before autograd adds to the gradient. Only the first call counts."""

        @never_traced
        def before_gradient(_: Tensor) -> None:
            hook(state)
            if state.parameter.grad is None:
                self.new_gradients.add(state)

        if len(handles := self._handles[state]) == 1:
            register = state.parameter.register_hook
            handles.append(_while_trainable(state.parameter, register, before_gradient))

    def keep_only(self, states: Collection[ParameterState]) -> None:
        for state in self._handles.keys() - states:
            for handle in self._handles.pop(state):
                handle.remove()
            del self._attributes[state]
        self._by_id = {key: each for key, each in self._by_id.items() if each in self._handles}

    def follow_swaps(self, states: Sequence[ParameterState]) -> list[ParameterState]:
        """Hook again, and return, those whose contents torch has swapped, as it may to load them.

        `swap_tensors` drops a tensor's hooks and tells nobody, but it swaps `__dict__` too.
        """
        known = self._attributes
        if all(map(is_, map(_attributes_of, states), map(known.__getitem__, states))):
            return []
        alive = (each for each in states if each.parameter is not DROPPED)
        swapped = [each for each in alive if vars(each.parameter) is not known[each]]
        for each in swapped:
            known[each] = vars(each.parameter)
            torch_private.attach_gradient_hooks_again(each.parameter)
        return swapped

    def may_have_readers(self, states: Collection[ParameterState]) -> bool:
        """Whether they have hooks of the user's, or backward has run on several streams."""
        ours = sum(map(len, map(self._handles.__getitem__, states)))
        parameters = [each.parameter for each in states]
        return torch_private.count_gradient_hooks(parameters) > ours or len(self._streams) > 1

    def stream(self) -> Stream:
        """torch's current stream, once it has waited for all that have made gradients."""
        if (device := self._device) is None:
            return None
        stream = device.stream(current_stream_id(device.index))
        for handle in self._streams:
            if handle != stream.ptr:
                self._joined = self._joined or device.event()
                self._joined.record(device.stream(handle))
                stream.wait_event(self._joined)
        return stream


def _while_trainable(
    parameter: Tensor, register: Callable[..., RemovableHandle], hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """torch refuses a hook on a frozen parameter, but keeps one across freezing."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = register(hook)
    parameter.requires_grad_(trainable)
    return handle
