"""What a communicator with logical ranks trains, and what it refuses."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.nn.logical.means import PartMeans
from dpar.util.torch_private import before_each_backward

LOOP_OVER_PARTS = (
    "With logical_ranks, run forward and backward in a loop over each batch's parts: "
    "`for parts in loader:`, and within that `for x, y in parts:`."
)
NO_BATCH_NORM = (
    "synchronised batch norm cannot go with logical_ranks: it needs all the parts of a batch at "
    "once, but a rank runs its parts one after another. Leave batch norm as it is, and each part "
    "gets its own statistics."
)
NO_COLLECTIVE = (
    "cannot run in the loop over a batch's parts, because a rank runs its parts one after another. "
    "Use global_mean there, and anything else after the loop."
)


class LogicalRanks:
    """Get it with `group.shared`. The first time, that has torch use deterministic kernels."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # Weak, so that a model which the program has dropped is freed. Ranks free it at different
        # times, so they know each model and parameter by a number that it keeps.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._models, self._parameters = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._numbers = itertools.count()
        self.means: PartMeans | None = None  # While a loop over parts runs.
        self._is_unfinished = self.has_summed_gradients = False
        _use_deterministic_kernels()

    def adopt(self, optimizer: Optimizer, model: nn.Module) -> None:
        self._optimizers[optimizer] = None
        if model not in self._models:
            self._models[model] = next(self._numbers)
        self.parameters()

    def models(self) -> dict[int, nn.Module]:
        return {number: model for model, number in self._models.items()}

    def parameters(self) -> dict[int, Tensor]:
        """The optimizers', and the rest of their models'."""
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        known = {id(each): (number, each) for each, number in self._parameters.items()}
        for each in itertools.chain(*groups, *(model.parameters() for model in self._models)):
            if id(each) not in known:
                self._parameters[each] = number = next(self._numbers)
                known[id(each)] = number, each
        return dict(known.values())

    @contextmanager
    def running_parts(self, parts: int, samples: int, device: str) -> Iterator[PartMeans]:
        """A block in which global_mean goes to the result, and what needs the batch raises."""
        if self.means is not None:
            raise JobError("finish the loop over one batch's parts before you begin another's")
        self.means, self._is_unfinished = PartMeans(parts, samples, device), True
        try:
            with self._group.refusing(NO_COLLECTIVE), before_each_backward(self.means.inspect):
                yield self.means
            self._is_unfinished = False
        finally:
            self.means = None

    def zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Replaces the optimizer's method, as `step` does."""
        if self.means is not None:
            raise JobError("with logical_ranks, call zero_grad() before the loop over the parts")
        zero_grad(*args, **kwargs)

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_unfinished:
            raise JobError(
                "with logical_ranks, let the loop over a batch's parts run to its end, and call "
                "step() after it. To leave out a part, use `continue`."
            )
        has_closure = any(map(callable, (*args, *kwargs.values())))
        if not (self.has_summed_gradients or has_closure) and any(
            each.grad is not None for each in self.parameters().values()
        ):
            raise JobError(f"these gradients were not summed over the ranks. {LOOP_OVER_PARTS}")
        return step(*args, **kwargs)


def _use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)  # torch names any that is not.
        # Otherwise every `torch.empty` is filled too, which only slows a correct program.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
