"""One form of a step, such as that of a full batch, on its way from eager calls to a graph."""

import random
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpar.graphs.capture import Capture
from dpar.graphs.graph import Graph
from dpar.graphs.guard import Guard, Probe, attribute, spelled_in, tables_of
from dpar.graphs.runner import Arguments, Runner
from dpar.graphs.signature import UnreplayableError, signature
from dpar.graphs.trace import Trace
from dpar.graphs.update import Scaling, Update
from dpar.util.reachable import instances_of
from dpar.util.torch_private import count_gradient_hooks

# The first calls compile, allocate and plan the buckets, so they are unlike the later ones.
_WARM_UP_CALLS = 2
# A capture costs many steps. After one with fewer replays than this, the warm-up doubles.
_WORTHWHILE_REPLAYS = 10
_HOST_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Stage(Enum):
    """What a variant's calls have led to so far. It is the same on every rank."""

    WARMING_UP = auto()
    TRACED_ONCE = auto()
    TRACED_TWICE = auto()
    CAPTURED = auto()
    REFUSED = auto()


class Variant:
    """The calls with one combination of the ranks' keys, of which `key` is this rank's."""

    def __init__(self, runner: Runner, number: int, key: object) -> None:
        self._runner, self.number, self.key = runner, number, key
        self.stage, self.problem = Stage.WARMING_UP, ""
        self.graph: Graph | None = None
        self.guard, self._trace = Guard(), Trace(runner.group, [])
        self._parameters: list[Tensor] = []  # Those whose gradients are its own.
        self.warm_up_calls = _WARM_UP_CALLS
        self.calls = self.replays = self.last_call = self._changed_at = 0

    def note_change(self, call: int) -> None:
        """The guard has failed. It may hold again at the next call, as after an evaluation."""
        if self._changed_at > self.last_call:
            is_wasted = self.replays < _WORTHWHILE_REPLAYS
            self.warm_up_calls = 2 * self.warm_up_calls if is_wasted else _WARM_UP_CALLS
            self.restart()
        self._changed_at = call

    def restart(self) -> None:
        if self.graph is not None:
            self.graph.destroy()
        self.stage, self.graph, self.guard = Stage.WARMING_UP, None, Guard()
        self._trace, self.calls, self.replays = Trace(self._runner.group, []), 0, 0

    def refuse(self, problem: str) -> None:
        self.restart()
        self.stage, self.problem = Stage.REFUSED, problem

    def trace(self, arguments: Arguments, inputs: list[Tensor]) -> Any:
        """Take an eager step, and see what it does. Collective."""
        runner, is_second = self._runner, self.stage is Stage.TRACED_ONCE
        gradients = {each: each.grad for each in runner.parameters_in(self._trace)}
        rates = self._fresh_rates()
        schedulers = instances_of(LRScheduler) if is_second else []
        epochs = Guard(attribute(each, "last_epoch", type(each).__name__) for each in schedulers)
        trace = Trace(runner.group, inputs)
        result = self._run_traced(trace, arguments)
        if not runner.was_routine():
            return result

        problem = runner.obstacle() or trace.problem
        if is_second and not problem:
            change = epochs.change() or self.guard.change()
            if any(group["lr"] is not rate for group, rate in rates):
                change = "the learning rate"
            problem = change and f"changes {change}, which a replay would not"
            problem = problem or trace.difference_from(self._trace)
        untouched = {each for each, before in gradients.items() if each.grad is before}
        # A gradient that it neither reads nor applies is another step's, as in a GAN.
        applied = {each for update in runner.stepped for each in update.parameters}
        foreign = {p for p in untouched - applied if p.grad is not None and not trace.uses(p.grad)}
        self._parameters = [each for each in runner.parameters_in(trace) if each not in foreign]
        self.guard, self._trace = self._guard_for(trace, untouched - foreign), trace
        self.stage = Stage.TRACED_TWICE if is_second else Stage.TRACED_ONCE
        for name, read in () if problem else spelled_in(runner.function):
            if isinstance(read(), _HOST_GENERATORS):
                problem = f"draws a random number on the host, from {name}"
        if problem := runner.on_any_rank(problem):
            self.refuse(problem)
        return result

    def capture(self, arguments: Arguments, pool: Any) -> Any:
        """Take an eager step, and make a graph that is seen to take the same. Collective."""
        graph = Graph(self._runner, arguments, pool)
        capture = Capture(self._runner, self._trace, self._parameters, graph)
        result = capture.run_eagerly()
        if self._runner.was_routine():
            self.stage, self.graph = Stage.CAPTURED, graph
            if problem := capture.make_graph():
                self.refuse(problem)
        return result

    def _run_traced(self, trace: Trace, arguments: Arguments) -> Any:
        runner = self._runner

        def on_update(update: Update, scaling: Scaling) -> Any:
            trace.add((update, update.is_capturable))
            with nullcontext() if update.is_capturable else trace.paused():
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

    def _fresh_rates(self) -> list[tuple[dict[str, Any], float]]:
        """Give each group a new float, to see whether the step assigns one, even an equal one."""
        groups = (group for each in self._runner.updates for group in each.param_groups)
        rates = [(each, each["lr"] * 1.0) for each in groups if isinstance(each.get("lr"), float)]
        for group, rate in rates:
            group["lr"] = rate
        return rates

    def _guard_for(self, trace: Trace, untouched: set[Tensor]) -> Guard:
        """The step adds to the gradients of `untouched`, or leaves them, so they must stay."""
        runner, parameters = self._runner, self._parameters
        probes = [*spelled_in(runner.function)]
        probes += [attribute(each, "grad", "a parameter") for each in untouched]
        hooks = count_gradient_hooks(parameters)
        probes.append(Probe("a gradient hook", lambda: count_gradient_hooks(parameters) == hooks))
        tables = [("a parameter", dict(enumerate(parameters)))]
        for module in dict.fromkeys(each for called in trace.modules for each in called.modules()):
            tables += tables_of(module)
            if "training" not in vars(module):  # TorchScript keeps it elsewhere.
                probes.append(attribute(module, "training", type(module).__name__))
        for update in runner.stepped:
            optimizer, name = update.optimizer, type(update.optimizer).__name__
            tables += tables_of(optimizer) if update.is_capturable else []
            for group in optimizer.param_groups:
                keys = group.keys() - {"lr"} if update.is_capturable else ["params"]
                probes += [Probe(f"{name}'s {key}", partial(group.get, key)) for key in keys]
        alive = (storage for each in trace.external if (storage := each()) is not None)
        return Guard(probes, tables, alive)
