"""graphed: decides with the other ranks, for each call, whether to replay it or run it."""

import hashlib
from collections import Counter
from collections.abc import Callable
from functools import update_wrapper
from itertools import count, repeat
from operator import attrgetter, is_
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from dpar.comm.label import StepLabel
from dpar.communicator import Communicator, group_of
from dpar.graphs.runner import Arguments, Runner
from dpar.graphs.signature import UnreplayableError, signature
from dpar.graphs.variant import Stage, Variant
from dpar.nn.batch_norm_function import Layers
from dpar.sync.arriving import arriving, wait_for_all
from dpar.util.text import warn

Step = TypeVar("Step", bound=Callable[..., Any])

_MOST_GRAPHS = 4  # Each keeps its own gradients.
_MOST_REFUSALS = 8  # Tracing is slow, and other shapes would most likely be refused too.
_REMEMBERED_CALLS = 500  # A variant that has not come for this long gives up its graph.
_CALLS_WITHOUT_A_WORD = 100
_gradient = attrgetter("grad")


def graphed(step: Step, comm: Communicator) -> Step:
    """`step`, replayed from a CUDA graph once it has repeated. On a CPU it is just called.

    Every rank must call the result equally often. A call that the graph does not fit runs eagerly.
    A step that cannot be replayed always does, and a warning says why.

    Args:
        step: Runs one whole training step, with the `step()` of an optimizer that was wrapped with
            `comm`. It takes and returns tensors on the GPU, numbers and strings, in any containers.
            A replay runs none of its Python, so pass whatever changes as an argument.
        comm: The ranks.
    """
    group = group_of(comm)
    if group.gpu is None:
        return step
    if group.logical_ranks:
        if comm.rank == 0:
            warn("the step runs eagerly, because a CUDA graph cannot hold logical ranks.")
        return step
    return cast(Step, update_wrapper(GraphedStep(step, comm), step, updated=()))


class GraphedStep:
    """Keeps a `Variant` for each combination of the ranks' arguments that has come lately."""

    def __init__(self, step: Callable[..., Any], comm: Communicator) -> None:
        self._runner, self._group = Runner(step, comm), group_of(comm)
        self._label, self._layers = self._group.shared(StepLabel), self._group.shared(Layers)
        self._variants: dict[tuple[bytes, ...], Variant] = {}
        self._guesses: dict[object, tuple[bytes, ...]] = {}  # What the others had with each key.
        self._numbers, self._calls, self._warnings = count(), 0, set[str]()
        self.replays = 0
        self._hindrance = "gets other shapes or values, or is checked for drift, in every call"

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runner, arguments = self._runner, (args, kwargs)
        inputs: list[Tensor] = []
        self._calls += 1
        if arriving.is_active:
            wait_for_all()
        variant = self._agree(self._key_of(arguments, inputs))
        if variant is not None and variant.graph is not None:
            if self._layers.borrowing.loans:
                self._layers.borrowing.take_into_account()
            self.replays, variant.replays = self.replays + 1, variant.replays + 1
            return variant.graph.replay(inputs)

        self._forget_old_variants()
        if variant is None or not self._is_ready(variant):
            with runner.on_side_stream():
                result = runner.run(arguments)
        elif variant.stage is Stage.TRACED_TWICE:
            pools = (each.graph.pool for each in self._variants.values() if each.graph)
            result = variant.capture(arguments, next(pools, torch.cuda.graph_pool_handle()))
        else:
            result = variant.trace(arguments, inputs)
        if variant is not None:
            variant.calls += 1
        if variant is not None and variant.stage is Stage.REFUSED:
            self._warn(variant.problem)
        elif self._calls == _CALLS_WITHOUT_A_WORD and not (self.replays or self._warnings):
            self._warn(self._hindrance)
        return result

    def _is_ready(self, variant: Variant) -> bool:
        """For its next stage. The answer is the same on every rank."""
        if variant.stage is Stage.REFUSED or self._runner.is_drift_check_due():
            return False
        stages = Counter(each.stage for each in self._variants.values())
        begun = len(self._variants) - stages[Stage.WARMING_UP] - stages[Stage.REFUSED]
        has_room = begun < _MOST_GRAPHS and stages[Stage.REFUSED] < _MOST_REFUSALS
        is_warm = variant.calls >= variant.warm_up_calls
        return variant.stage is not Stage.WARMING_UP or (is_warm and has_room)

    def _key_of(self, arguments: Arguments, inputs: list[Tensor]) -> object:
        """Equal for calls that one graph can serve on this rank.

        It is None for a call that must be eager, and for arguments that no graph takes, the reason.
        """
        runner, layers = self._runner, self._layers
        is_borrowed = layers.borrowing.loans and layers.borrowing.is_borrowed
        if layers.exclusions or is_borrowed or runner.needs_eager_step():
            return None
        try:
            form = signature(arguments if arguments[1] else arguments[0], inputs)
        except UnreplayableError as error:
            return error.args[0]
        autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
        absent = bytes(map(is_, map(_gradient, runner.parameters), repeat(None)))
        return form, torch.is_grad_enabled(), autocast, absent, runner.optimizers.count

    def _agree(self, key: object) -> Variant | None:
        """Once the ranks' calls repeat, this takes one round between the hosts."""
        group, variants = self._group, self._variants
        for optimizer in self._runner.updates:
            self._label.note_rates(optimizer.param_groups)
        everyones = self._guesses.get(key, ())
        variant = variants.get(everyones)
        guess = -1 if variant is None or variant.guard.change() else variant.number
        if group.check(f"graphed step for {self._label}", guess).differ or guess < 0:
            mine = b"" if key is None else hashlib.blake2b(repr(key).encode()).digest()
            everyones = tuple(group.allgather_object(mine, "comparing graphed steps"))
            if not all(everyones):
                return None
            self._guesses[key] = everyones
            if (variant := variants.get(everyones)) is None:
                variant = variants[everyones] = Variant(self._runner, next(self._numbers), key)
                if problem := self._runner.on_any_rank(key if isinstance(key, str) else ""):
                    variant.refuse(problem)
            elif change := self._runner.on_any_rank(variant.guard.change()):
                variant.note_change(self._calls)
                self._hindrance = f"depends on {change}, which keeps changing between its calls"
                return None
        assert variant is not None
        variant.last_call = self._calls
        return variant

    def _forget_old_variants(self) -> None:
        for keys, variant in list(self._variants.items()):
            if variant.last_call <= self._calls - _REMEMBERED_CALLS:
                self._variants.pop(keys).restart()
                self._guesses.pop(variant.key, None)

    def _warn(self, problem: str) -> None:
        if self._group.rank == 0 and problem not in self._warnings:
            self._warnings.add(problem)
            warn(f"the step runs eagerly, without a CUDA graph, because it {problem}.")
