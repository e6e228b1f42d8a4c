"""double_buffering: each step's buckets travel while the next step computes."""

import zlib

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.comm.label import StepLabel
from dpar.errors import JobError
from dpar.sync.communicating import Communicating, current_stream
from dpar.sync.exchange import Exchange, Handle
from dpar.sync.layout import Layout
from dpar.sync.parameters import MISFIT, SPARSE, OptimizerState, ParameterState
from dpar.sync.reducer import NoReducer


class StaleReducer(NoReducer):
    """Takes the place of `Reducer` for one optimizer, and holds each handle for a whole step."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group, self._exchange = group, group.shared(Exchange)
        self._layout = Layout(group, is_stale=True)
        # Each handle, with the parameters that it brings a gradient for and None for the others.
        self._in_flight: list[tuple[Handle, list[ParameterState | None]]] = []
        self._arrived: dict[ParameterState, Tensor] = {}
        self._spare: dict[ParameterState, Tensor] = {}  # Local gradients that have been packed.
        self._is_prepared = False

    def track(self, parameter: Tensor, name: str, optimizer: OptimizerState) -> ParameterState:
        self._layout.states.append(state := ParameterState(parameter, name))
        state.optimizer = optimizer
        return state

    @torch.no_grad()
    def prepare(self, optimizer: OptimizerState) -> None:
        """Send the local gradients off, and put the previous step's mean in their place."""
        if self._is_prepared:
            return
        group, layout = self._group, self._layout
        with Communicating(group, "gradient exchange"):
            flags = bytes(map(_survey, layout.states))
            label = f"gradient exchange of {len(flags)} tensors for {group.shared(StepLabel)}"
            if group.begin(label, zlib.crc32(flags)).differ:
                flags = layout.combine(flags)
            group.begin_step()
            previous, self._arrived = self.arrived(), {}
            if any(flag & MISFIT for flag in flags):
                flags = layout.rebuild(flags, {})
            self._send(flags)
        self._is_prepared, self._spare = True, {}
        for each in layout.states:
            if (parameter := each.parameter).grad is not None:
                self._spare[each] = parameter.grad
            parameter.grad = previous[each].to(parameter) if each in previous else None

    def forget(self, optimizer: OptimizerState, *, zeroing: bool = False) -> None:
        self._is_prepared = False

    def arrived(self) -> dict[ParameterState, Tensor]:
        """The mean gradients that the next update will apply."""
        in_flight, self._in_flight = self._in_flight, []
        with self._group.selected():
            for handle, coming in in_flight:
                targets = [0 if each is None else self._make_room_for(each) for each in coming]
                handle.wait(targets, current_stream(self._group))
        return self._arrived

    def restore(self, gradients: dict[ParameterState, Tensor]) -> None:
        """Have the next update apply these instead."""
        self.arrived()
        self._arrived = gradients

    def _send(self, flags: bytes) -> None:
        states, stream = self._layout.states, current_stream(self._group)
        for bucket in self._layout.buckets:
            coming = [states[index] if flags[index] else None for index in bucket.indices]
            if any(coming):
                gradients = (states[index].parameter.grad for index in bucket.indices)
                sources = [0 if each is None else each.data_ptr() for each in gradients]
                handle = self._exchange.start(bucket, sources, stream, background=True)
                self._in_flight.append((handle, coming))

    def _make_room_for(self, state: ParameterState) -> int:
        assert state.spec is not None
        spare = self._spare.pop(state, None)
        self._arrived[state] = state.spec.new_gradient() if spare is None else spare
        return self._arrived[state].data_ptr()


def _survey(state: ParameterState) -> int:
    if (flags := state.survey()) == SPARSE:
        raise JobError(f"double_buffering cannot carry the sparse gradient of {state.name}")
    return flags
