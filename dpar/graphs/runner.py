"""Calls the user's step in Python, whether to run it or to capture it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpar.communicator import Communicator, group_of
from dpar.graphs.trace import Trace
from dpar.graphs.update import Scaling, Update
from dpar.optim.drift import Replicas
from dpar.optim.optimizer import WrappedOptimizers
from dpar.optim.wrapper import Wrapper
from dpar.sync.arriving import wait_for_all
from dpar.util.batches import map_batch
from dpar.util.current_gpu import on_gpu, on_stream

# Takes the place of an optimizer's step.
OnUpdate = Callable[[Update, Scaling], Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_needs_eager_step = attrgetter("needs_eager_step")


class Runner:
    """The step, and what its calls have shown of its optimizers.

    Attributes:
        updates: Those of the optimizers that `function` has stepped.
        stepped: Those that its latest call stepped, in order.
    """

    def __init__(self, function: Callable[..., Any], comm: Communicator) -> None:
        self.function, self.comm, self.group = function, comm, group_of(comm)
        self.optimizers = self.group.shared(WrappedOptimizers)
        self.updates: dict[Optimizer, Update] = {}
        self.stepped: list[Update] = []
        self._optimizer_count, self._replicas = 0, self.group.shared(Replicas)
        self.parameters: list[Tensor] = []  # Of `updates`.
        self.step_bytes = 0  # The most GPU memory that a capture has taken.
        self._wrappers: list[Wrapper] = []
        self._has_passed_closure, self._was_routine = False, True

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Capture needs one, and autograd needs the steps before it to have used the same."""
        current, (side, _) = torch.cuda.current_stream(self.comm.device), _side(self.comm.device)
        side.wait_stream(current)
        try:
            with on_stream(side):
                yield
        finally:
            current.wait_stream(side)

    def run(self, arguments: Arguments, on_update: OnUpdate = Update.step) -> Any:
        """The step's result, detached so that it keeps no autograd node alive."""

        def handle(update: Update, args: Any, kwargs: Any) -> Any:
            self.updates[update.optimizer] = update
            self.stepped.append(update)
            if args or kwargs:
                self._has_passed_closure = True
                return update.own_step(*args, **kwargs)
            update.optimizer.prepare_gradients()
            if self.group.capture is None:  # A capture follows the eager step before it.
                update.decide()
            self._was_routine &= not update.is_settling
            return on_update(update, update.scaling())

        self.stepped, self._has_passed_closure, self._was_routine = [], False, True
        if self._optimizer_count != self.optimizers.count:  # A newer one may have taken over.
            self._optimizer_count, self.updates = self.optimizers.count, {}
        comparisons = self._replicas.comparisons
        with ExitStack() as stack:
            for each in list(self.optimizers.alive):
                update = self.updates.get(each) or Update(each, self.comm)
                stack.enter_context(update.diverted_to(handle))
            # Neither a cast weight nor a transfer of parameters may outlive the step.
            stack.callback(torch.clear_autocast_cache)
            torch.clear_autocast_cache()
            result = self.function(*arguments[0], **arguments[1])
            wait_for_all()
        self._was_routine &= comparisons == self._replicas.comparisons
        self.parameters = [p for each in self.updates.values() for p in each.parameters]
        self._wrappers = [each.wrapper for each in self.updates.values() if each.wrapper]
        return map_batch(Tensor.detach, result)

    def parameters_in(self, trace: Trace) -> list[Tensor]:
        """All whose gradients the step may change."""
        return list(dict.fromkeys([*self.parameters, *trace.trainable]))

    def needs_eager_step(self) -> bool:
        """Whether the next step has more to do than a graph holds."""
        return True in map(_needs_eager_step, self._wrappers)

    def is_drift_check_due(self) -> bool:
        """In the next step, which is then unlike the others. The same on every rank."""
        return any(each.wrapper and each.wrapper.is_checking_drift for each in self.stepped)

    def was_routine(self) -> bool:
        """Whether the latest step did only what the later ones will, on every rank. Collective."""
        was_routine = self._was_routine and not self.needs_eager_step()
        return bool(self.group.check("judging a graphed step", was_routine).low)

    def obstacle(self) -> str:
        """What the latest step did that no graph can hold, beside its operations."""
        if self.group.nccl is None and not self.group.is_plain:
            return "communicates through the host, and a graph needs the nccl back end"
        if any(each.is_stale for each in self._wrappers):
            return "leaves gradients in flight, with double_buffering"
        if self._has_passed_closure:
            return "passes a closure to the optimizer's step()"
        return "" if self.stepped else "does not call step() on a wrapped optimizer"

    def on_any_rank(self, text: str) -> str:
        """The first of the ranks' texts that is not empty. Collective."""
        return next(filter(None, self.group.allgather_object(text, "comparing graphed steps")), "")


@cache
def _side(device: str) -> tuple[torch.cuda.Stream, Any]:
    """With its owner. torch's own streams come from a pool, so the loader might get the same."""
    import cupy

    with on_gpu(torch.device(device).index):
        owner = cupy.cuda.Stream(non_blocking=True)
    return torch.cuda.ExternalStream(owner.ptr, device), owner
