"""Averages gradients as each backward pass ends. naive.py gives the same result in a few lines.

The first gradient of a pass asks autograd for a call at its end. There the ranks tell each other
whether the pass was like the last. If so, they finish its plan. If not, they take the plain path:
look at each gradient, agree on which exist, and average those by a new plan.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from dpar.comm.arrays import buffer_of
from dpar.comm.group import Group
from dpar.comm.label import StepLabel
from dpar.errors import JobError
from dpar.sync import sizes
from dpar.sync.communicating import Communicating
from dpar.sync.hooks import Hooks
from dpar.sync.layout import Layout
from dpar.sync.parameters import (
    DROPPED,
    GLOBAL,
    IN_PIECES,
    MISFIT,
    Holds,
    OptimizerState,
    ParameterState,
    gradient_of,
    not_plainly_global,
)
from dpar.sync.plan import Plan
from dpar.sync.shards import ScatterBucket
from dpar.sync.sparse import mean_sparse
from dpar.sync.survey import survey_all_ranks
from dpar.util.torch_private import (
    after_outermost_backward,
    compiled_graphs_split,
    current_backward_id,
    is_about_to_accumulate,
    versions,
)

# A rank's news at an exchange. The check gives the largest, so `_UNUSUAL` is the highest bit.
_WANTS_DRIFT_CHECK, _LATE, _NEEDS_LAYOUT, _UNUSUAL = 1, 2, 4, 8


class NoReducer:
    """What a wrapped optimizer asks of a reducer, for gradients that are global without one."""

    def __init__(self) -> None:
        self.wants_drift_check = False  # Set it on any rank, and the next step is checked on all.
        self.paused: Set[ParameterState] = set()  # Those inside no_sync().
        # What to call after the exchange of each backward pass that every rank has run.
        self.after_backward: dict[OptimizerState, Callable[[], None]] = {}

    def track(self, parameter: Tensor, name: str, optimizer: OptimizerState) -> ParameterState:
        return ParameterState(parameter, name)

    def no_sync(self, optimizer: OptimizerState) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_step(self, optimizer: OptimizerState) -> None: ...

    def prepare(self, optimizer: OptimizerState) -> None: ...

    def forget(self, optimizer: OptimizerState, *, zeroing: bool = False) -> None: ...


class Reducer(NoReducer):
    """Get it with `group.shared`: one pass may reach different optimizers on different ranks."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group, self._label = group, group.shared(StepLabel)
        self._layout, self._hooks = (
            Layout(group),
            Hooks(group, self._on_gradient, self.expect_gradients),
        )
        self._plan = Plan(group, self._hooks, self._layout)
        self._users: dict[ParameterState, set[OptimizerState]] = {}
        # Only those without users have weak references, since torch cannot swap a tensor with one.
        self._orphans: dict[ParameterState, weakref.ref[Tensor]] = {}
        self._backward_ids: set[int] = set()  # The passes whose end is awaited.
        self.exchanges = 0
        self._is_expected = self._needs_layout = self._is_holding_orphans = False
        # Where all ranks share memory, the cores that would communicate are those that compute.
        self._overlaps = group.gpu is not None or group.shm is None
        group.on_close(self._close)
        if self._overlaps:
            # A compiled graph's gradients all come at its end, when nothing is left to overlap.
            splitting = ExitStack()
            splitting.enter_context(compiled_graphs_split(sizes.GPU_BUCKET_BYTES))
            group.on_close(splitting.close)

    def track(
        self, parameter: Tensor, name: str, optimizer: OptimizerState, *, is_member: bool = True
    ) -> ParameterState:
        """Average the gradient of `parameter` for `optimizer`. Call it just after a collective."""
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return ParameterState(parameter, name)
        if (state := self._hooks.state_of(parameter)) is None:
            state = ParameterState(parameter, name)
            self._layout.states.append(state)
            self._hooks.attach(state)
        if (self._plan.reached or not self._users) and not self._plan.started:
            self._plan = Plan(self._group, self._hooks, self._layout)
            self._group.begin_step(self._plan)
        self._users.setdefault(state, set()).add(optimizer)
        self._orphans.pop(state, None)
        state.parameter, self._needs_layout = parameter, True
        if is_member:
            if state.holds in IN_PIECES:
                state.unscatter(self._group.rank, self._group.size)
            state.has_several_optimizers |= state.optimizer is not None
            state.optimizer = optimizer
        return state

    def release(self, optimizer: OptimizerState) -> None:
        """The program has dropped it and its model. A parameter that lives on is still averaged."""
        for state, users in list(self._users.items()):
            users.discard(optimizer)
            if not users and state not in self._orphans:
                self._orphans[state] = weakref.ref(state.parameter)
        if not self._is_holding_orphans:
            self._hold_orphans(False)

    def state_of(self, parameter: Tensor) -> ParameterState | None:
        return self._hooks.state_of(parameter)

    def abandon_pass(self) -> None:
        """Forget the pass and the plan of a failed capture, wherever it stopped. Collective."""
        self._backward_ids.clear()
        self._is_expected, self._plan = False, Plan(self._group, self._hooks, self._layout)
        self._end_pass(set())
        self._group.begin_step(self._plan)

    def restore_order(self, optimizer: OptimizerState, arrivals: Sequence[int]) -> None:
        """Lay the buckets out as a saved run did, since the layout decides how sums are rounded."""
        if self._overlaps and len(arrivals) == len(optimizer.members):
            for each, arrival in zip(optimizer.members, arrivals, strict=True):
                self._needs_layout |= each.arrival != arrival
                each.arrival = arrival

    @contextmanager
    def no_sync(self, optimizer: OptimizerState) -> Iterator[None]:
        unowned = (each for each in optimizer.bystanders if each.optimizer is None)
        added = {*optimizer.members, *unowned} - self.paused
        self._pause(self.paused | added)
        try:
            yield
        finally:
            self._pause(self.paused - added)

    def expect_gradients(self) -> None:
        """Exchange at the end of the running backward pass, whatever it reaches on this rank."""
        if self._layout.states and not self.paused:
            self._is_expected = True
            self._await_the_end()

    def begin_step(self, optimizer: OptimizerState) -> None:
        """Other ranks may run backward in this step, so this one must join even if it runs none."""
        optimizer.exchanges_before = self.exchanges

    def prepare(self, optimizer: OptimizerState) -> None:
        """Before an update, average what no backward pass has: hand-made or unsynchronised."""
        members, arrivals = optimizer.members, self._hooks.arrivals()
        is_needed = optimizer.exchanges_before == self.exchanges
        if is_needed:
            _require_unwritten(self._hooks.follow_swaps(self._layout.states))
        for each in not_plainly_global(members):
            gradient = gradient_of(each)
            if each.holds is Holds.LEFT_OVER:
                each.unscatter(self._group.rank, self._group.size)
            is_broken, each.is_sealed = each.is_seal_broken(gradient), False
            if is_broken:
                raise JobError(
                    f"the gradient of {each.name} was clipped or scaled before it was global "
                    "on every rank. Run the last backward before step() on every rank, "
                    "outside no_sync(), on a loss from dpar.global_mean."
                )
            if not (each.is_marked(gradient) and each.holds in GLOBAL):
                each.holds, is_needed = Holds.LOCAL, True
        if is_needed or (arrivals and not arrivals.keys().isdisjoint(members)):
            self._exchange(self.paused - set(members), is_late=True)

    def forget(self, optimizer: OptimizerState, *, zeroing: bool = False) -> None:
        """Whatever is in `.grad` at the next update may have been written there by hand."""
        if zeroing:
            self._hooks.follow_swaps(self._layout.states)
            if self._backward_ids or self._plan.started:
                self._plan.discard(optimizer)
        keeps_pieces, unknown = optimizer.pieces and not zeroing, Holds.UNKNOWN
        for each in optimizer.members:
            if keeps_pieces and each.holds in IN_PIECES and each.is_marked(each.parameter.grad):
                each.holds = Holds.LEFT_OVER
                each.seal()
            else:
                each.holds, each.is_sealed = unknown, False

    def _on_gradient(self, parameter: Tensor) -> float | None:
        self._await_the_end()
        if not self._overlaps or len(self._plan.buckets) == 1:
            return None
        if self._hooks.gpu is not None and parameter.is_cpu:  # The GPU's thread starts its buckets.
            return 0
        return self._plan.advance(parameter)

    def _before_gradient(self, state: ParameterState) -> None:
        self._plan.make_way(state)
        if state.holds in IN_PIECES and is_about_to_accumulate():
            state.unscatter(self._group.rank, self._group.size)

    def _await_the_end(self) -> None:
        if (backward_id := current_backward_id()) not in self._backward_ids:
            self._backward_ids.add(backward_id)
            self._hold_orphans(True)
            after_outermost_backward(self._on_backward_end, self._hooks.listen)

    def _on_backward_end(self) -> None:
        if not self._backward_ids:  # Nested passes each ask for a call, and one serves them all.
            return
        self._backward_ids.clear()
        is_expected, self._is_expected = self._is_expected, False
        if not is_expected and self.paused and self._hooks.arrivals().keys() <= self.paused:
            self._end_pass(self.paused)
        elif self._exchange(self.paused, is_late=False):
            for callback in list(self.after_backward.values()):
                callback()

    @torch.no_grad()
    def _exchange(self, paused: Set[ParameterState], *, is_late: bool) -> bool:
        """Returns whether every rank is at the end of a pass. One that is late is in `step()`."""
        group, plan, states = self._group, self._plan, self._layout.states
        with Communicating(group, "gradient exchange"):
            self._hold_orphans(True)
            # Those that this pass has reached still have their hooks.
            is_whole = len(self._hooks.arrivals()) == len(states)
            for each in () if is_whole else self._hooks.follow_swaps(states):
                each.holds = Holds.LOCAL
            label = f"gradient exchange of {len(states)} tensors for {self._label}"
            news = _WANTS_DRIFT_CHECK if self.wants_drift_check else 0
            plan.is_ending = True
            try:
                if not plan.is_repeated(paused) or is_late or self._needs_layout:
                    news |= _UNUSUAL | _LATE * is_late | _NEEDS_LAYOUT * self._needs_layout
                agreed = group.begin(label, news).high
            finally:
                plan.is_ending = False
            try:
                if agreed & _UNUSUAL:
                    agreed = self._plan_again(paused, news)
                self._finish(agreed, is_late)
            finally:
                group.begin_step(self._plan, self._plan.key)
            self._end_pass(paused)
            self.exchanges += 1
            return not agreed & _LATE

    def _plan_again(self, paused: Set[ParameterState], news: int) -> int:
        """The plain path. Returns all the ranks' `news` together."""
        layout, old, arrivals = self._layout, self._plan, self._hooks.arrivals()
        self._plan = Plan(self._group, self._hooks, layout)
        if self._overlaps and any(each.arrival < 0 for each in arrivals):
            news |= _NEEDS_LAYOUT
        flags, news = survey_all_ranks(layout, old, arrivals, paused, news)
        news |= _NEEDS_LAYOUT * any(flag & MISFIT for flag in flags)
        if news & _NEEDS_LAYOUT:
            self._needs_layout = True  # In case this fails.
            flags = layout.rebuild(flags, arrivals if self._overlaps else {})
            self._follow_layout()
        self._plan = Plan(self._group, self._hooks, layout, flags)
        self._pause(self.paused)
        for each in self._plan.buckets:
            each.fill()
        return news

    def _finish(self, news: int, is_late: bool) -> None:
        plan = self._plan
        plan.finish()
        for each in plan.sparse:
            mean_sparse(self._group, each)
        if news & _WANTS_DRIFT_CHECK:
            self.wants_drift_check = False
            for optimizer in filter(None, (each.optimizer for each in self._layout.states)):
                optimizer.is_being_checked = True
        for bucket in plan.buckets:
            if bucket.leaves is Holds.SCATTERED and self._group.capture is None:
                self._complete_if_checked(bucket.members)
        if news & _LATE:
            for each in () if is_late else plan.reached:  # That rank has gone past any clipping.
                each.seal()
        elif self._overlaps and (news & _NEEDS_LAYOUT or not news & _UNUSUAL):
            plan.allow_overlap()  # A first pass is likely to repeat, as is one that has.

    def _complete_if_checked(self, states: list[ParameterState]) -> None:
        """Whole gradients can be compared between the ranks. Adding zeros changes no bit."""
        optimizer, group = states[0].optimizer, self._group
        for each in states if optimizer is not None and optimizer.is_being_checked else ():
            buffer = buffer_of(each.clear_foreign_pieces(gradient_of(each).data, group.rank))
            with group.scope(buffer.gpu, torch_stream=True):
                group.backend_for(buffer.gpu).allreduce(buffer, "sum")
            each.holds = Holds.COMPLETED

    def _follow_layout(self) -> None:
        layout, self._needs_layout = self._layout, False
        for each in self._users.keys() - set(layout.states):
            del self._users[each]
            self._orphans.pop(each, None)
        self._hooks.keep_only(layout.states)
        for bucket in layout.buckets:
            if bucket.flat.is_shared or isinstance(bucket, ScatterBucket):
                for index in bucket.indices:
                    self._hooks.attach_before(layout.states[index], self._before_gradient)

    def _end_pass(self, paused: Set[ParameterState]) -> None:
        for each in self._hooks.arrivals().keys() & paused if paused else ():
            if each.holds not in IN_PIECES:
                each.holds = Holds.LOCAL
            each.seal()
        self._hooks.end_pass()
        self._hold_orphans(bool(self._backward_ids))

    def _hold_orphans(self, holds: bool) -> None:
        """Only while a pass or an exchange needs them."""
        self._is_holding_orphans = holds
        for state, reference in list(self._orphans.items()) if self._orphans else ():
            parameter = reference() if holds else None
            state.parameter = DROPPED if parameter is None else parameter

    def _pause(self, paused: Set[ParameterState]) -> None:
        self.paused, self._plan.is_paused = paused, not self._plan.reached.isdisjoint(paused)

    def _close(self) -> None:
        self._hooks.keep_only(())
        self._users, self._layout.states, self._layout.buckets = {}, [], []
        self._plan = Plan(self._group, self._hooks, self._layout)


def _require_unwritten(swapped: list[ParameterState]) -> None:
    """Backward has run without their hooks, so nothing has averaged their gradients."""
    for each, version in zip(swapped, versions(list(map(gradient_of, swapped))), strict=True):
        if version:
            raise JobError(
                f"{each.name} was loaded or converted by swapping tensors, and its gradient was "
                "then changed before it was global. Call optimizer.zero_grad() after such a swap."
            )
