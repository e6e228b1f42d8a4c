"""One form of a step, such as that of a full batch, on its way from eager calls to a graph."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpar.graphs.capture import Capture
from dpar.graphs.graph import Graph
from dpar.graphs.guard import Guard, Slot, UnreplayableError, signature, slots_of
from dpar.graphs.runner import Arguments, Runner
from dpar.graphs.trace import Trace
from dpar.graphs.update import Scaling, Update
from dpar.util.reachable import instances_of

# The first calls compile, allocate and plan the buckets, so they are unlike the later ones.
_WARM_UP_CALLS = 2
# A capture costs many steps, so one with fewer replays than this was not worth it.
_WORTHWHILE_REPLAYS = 10
_MOST_WASTED_ATTEMPTS = 5


class Variant:
    """Its calls warm up, then two are traced, and then one is captured.

    The ranks move it on together, so all but its `guard` is the same on each.
    """

    def __init__(self, runner: Runner, number: int, key: object) -> None:
        self._runner, self.number, self.key, self.last_call = runner, number, key, 0
        self.problem = ""  # Why it always runs eagerly.
        self.graph: Graph | None = None
        self.guard = Guard([])
        self._trace: Trace | None = None
        self._calls = self.replays = self._wasted_attempts = self._changed_at = 0
        self.is_traced = False

    @property
    def has_begun(self) -> bool:
        """Whether it has a trace, and so has a graph or will soon."""
        return self._trace is not None

    def note_change(self, change: str, call: int) -> None:
        """The guard has failed. It may hold again at the next call, as after an evaluation."""
        if self._changed_at > self.last_call:
            is_wasted = self.replays < _WORTHWHILE_REPLAYS
            self._wasted_attempts = self._wasted_attempts + 1 if is_wasted else 0
            if self._wasted_attempts == _MOST_WASTED_ATTEMPTS:
                self.problem = f"depends on {change}, which keeps changing between its calls"
            self.restart()
        self._changed_at = call

    def restart(self) -> None:
        if self.graph is not None:
            self.graph.destroy()
        self.graph, self.guard, self._trace = None, Guard([]), None
        self._calls = self.replays = 0
        self.is_traced = False

    def needs_tracing(self) -> bool:
        """Counts a call. Until this is true, it is a plain eager one."""
        self._calls += 1
        return self._calls > _WARM_UP_CALLS and not self.problem

    def trace(self, arguments: Arguments, inputs: list[Tensor]) -> Any:
        """Take an eager step, and see what it does. Collective."""
        runner, earlier = self._runner, self._trace
        parameters = runner.parameters_in(earlier) if earlier else []
        gradients = [each.grad for each in parameters]
        schedules = self._schedules() if earlier else Guard([])
        trace = Trace(runner.group, inputs)
        result = self._run_traced(trace, arguments)

        problem = runner.obstacle() or trace.problem
        if earlier is not None and not problem:
            if change := schedules.change() or self.guard.change():
                problem = f"changes {change}, which a replay would not"
            problem = problem or trace.difference_from(earlier)
        if runner.was_routine():
            self._end_with(runner.on_any_rank(problem))
            if not self.problem:
                kept = (p for p, old in zip(parameters, gradients, strict=True) if p.grad is old)
                self.guard = Guard(self._slots(trace), runner.function, trace.external, kept)
                self._trace, self.is_traced = trace, earlier is not None
        return result

    def capture(self, arguments: Arguments, pool: Any) -> Any:
        """Take an eager step, and make a graph that is seen to take the same. Collective."""
        assert self._trace is not None
        graph = Graph(self._runner, arguments, pool)
        capture = Capture(self._runner, self._trace, graph)
        result = capture.run_eagerly()
        if self._runner.was_routine():
            self.graph = graph
            self._end_with(capture.make_graph())
        return result

    def _end_with(self, problem: str) -> None:
        if problem:
            self.restart()
            self.problem = problem

    def _run_traced(self, trace: Trace, arguments: Arguments) -> Any:
        runner = self._runner

        def on_update(update: Update, scaling: Scaling) -> Any:
            trace.add((update, update.is_captured))
            with nullcontext() if update.is_captured else trace.paused():
                return update.step(scaling)

        def after_any_update(optimizer: Any, *_: Any) -> None:
            if optimizer not in runner.updates and not trace.is_paused:
                trace.refuse("steps an optimizer that is not wrapped with this communicator at")

        with (
            runner.on_side_stream(),
            register_optimizer_step_post_hook(after_any_update),
            trace.recording(),
        ):
            result = runner.run(arguments, on_update)
        try:
            trace.add(signature(result, []))
        except UnreplayableError as error:
            trace.problem = trace.problem or str(error)
        return result

    def _slots(self, trace: Trace) -> list[Slot]:
        modules = dict.fromkeys(each for called in trace.modules for each in called.modules())
        slots = [slot for each in modules for slot in slots_of(vars(each), type(each).__name__)]
        for update in self._runner.stepped:
            optimizer, name = update.optimizer, type(update.optimizer).__name__
            if update.is_captured:
                slots += slots_of(vars(optimizer), name)
            for group in optimizer.param_groups:
                keys = group.keys() - {"lr"} if update.is_captured else ["params"]
                slots += [(group, key, f"{name}'s {key}") for key in keys]
        parameters = dict(enumerate(self._runner.parameters_in(trace)))
        slots += [(parameters, index, "a parameter") for index in parameters]
        return slots

    def _schedules(self) -> Guard:
        """The rates may change between calls, but not in one, where a replay would miss it."""
        groups = (group for each in self._runner.updates for group in each.param_groups)
        slots = [(each, "lr", "the learning rate") for each in groups]
        for each in instances_of(LRScheduler):
            slots.append((vars(each), "last_epoch", f"its {type(each).__name__}"))
        return Guard(slots)
