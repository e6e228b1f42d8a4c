"""A wrapped optimizer's `step()`, as a graphed step takes it.

Stock SGD, Adam and AdamW run torch's fused kernel, which reads the learning rate from the GPU and
can skip an overflow there. Any other update runs eagerly, between two graphs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, optim

from dpar.communicator import Communicator, group_of
from dpar.optim.wrapper import Wrapper
from dpar.util.fused import FusedOptimizer, can_fuse, patched
from dpar.util.torch_private import (
    HANDLES_LOSS_SCALING,
    has_step_hooks,
    tensors_among,
    unseen_by_modes,
)

_SCALING = ("grad_scale", "found_inf")  # GradScaler sets these on the optimizer for one step.
Scaling = dict[str, Tensor | None]


class Update:
    """The settings that capture needs hold only during `step`, so no checkpoint has them."""

    def __init__(self, optimizer: Any, comm: Communicator) -> None:
        self.optimizer, self.wrapper, self._comm = optimizer, Wrapper.of(optimizer), comm
        self.parameters: list[Tensor] = []
        self.is_capturable = False  # Whether a graph can hold it.
        self.is_settling = False  # Whether it makes or moves state, which later steps will not.
        self._has_hooks = False
        self._fused: FusedOptimizer | None = None
        self._made_for: list[object] = []
        self._settings, self._changes_in_a_row = "", 0
        self._rates: list[Tensor] = []
        self._written_rates: list[object] = []
        self._own_step: Callable[..., Any] | None = None

        @torch.compiler.disable
        @wraps(optimizer.step)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return self._handler(self, args, kwargs)

        self._stand_in = stand_in

    @contextmanager
    def diverted_to(self, handler: Callable[["Update", Any, Any], Any]) -> Iterator[None]:
        """A block in which `optimizer.step()` calls `handler`, even after an overflow."""
        self._handler, self._own_step = handler, self.optimizer.step
        try:
            with patched(vars(self.optimizer), step=self._stand_in, **HANDLES_LOSS_SCALING):
                yield
        except BaseException:
            for key in _SCALING:  # GradScaler has not got as far as deleting them.
                vars(self.optimizer).pop(key, None)
            raise
        finally:
            self._own_step = None
            del self._handler

    def own_step(self, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's `step()`, whether or not that is diverted now."""
        return (self._own_step or self.optimizer.step)(*args, **kwargs)

    def decide(self) -> None:
        """How to apply the gradients, once they are global. Collective."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        self.parameters = [each for group in groups for each in group["params"]]
        choices = [each.get("fused") for each in groups]
        made_for = [id(optimizer.state), *map(id, self.parameters), choices]
        if made_for != self._made_for:
            self._made_for, self._state = made_for, optimizer.state  # This keeps its id taken.
            fuses = can_fuse(optimizer)
            self._fused = FusedOptimizer(optimizer, self._comm.allreduce) if fuses else None
            self._rates = [*torch.zeros(len(groups), dtype=torch.float32, device=self._comm.device)]
            self._written_rates = [None] * len(groups)
        # A hook that only logs may be on one rank alone.
        check = group_of(self._comm).check("a graphed update", has_step_hooks(optimizer))
        self._has_hooks = bool(check.high)
        self.is_capturable = self._fused is not None and self._suits_a_graph()
        self.is_settling = self._fused is not None and self._fused.is_settling()

    def scaling(self) -> Scaling:
        return {key: value for key, value in vars(self.optimizer).items() if key in _SCALING}

    def gradients(self) -> list[Tensor]:
        return [each.grad for each in self.parameters if each.grad is not None]

    def write_rates(self) -> None:
        """Put the groups' learning rates where the kernel reads them."""
        for index, group in enumerate(self.optimizer.param_groups):
            if (rate := float(group["lr"])) != self._written_rates[index]:
                self._rates[index].fill_(rate)
                self._written_rates[index] = rate

    def step(self, scaling: Scaling) -> Any:
        optimizer = self.optimizer
        fuses = self._fused is not None and self._fused.can_skip_on_device()
        if not fuses or self._has_hooks:  # Hooks must not run on a step that is skipped.
            if (found_inf := scaling.get("found_inf")) is not None and found_inf.item():
                return None
            if (scale := scaling.get("grad_scale")) is not None:
                for gradient in self.gradients():
                    gradient.div_(scale)
            scaling = dict.fromkeys(scaling)
        with ExitStack() as settings:
            settings.enter_context(patched(vars(optimizer), **scaling))
            if self._fused is not None:
                settings.enter_context(self._fused.choosing(fuses))
            if fuses and self.is_capturable:
                # Outside a capture, torch would warn of `capturable`.
                if not (capturable := torch.cuda.is_current_stream_capturing()):
                    with unseen_by_modes():
                        self.write_rates()
                for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
                    settings.enter_context(patched(group, lr=rate, capturable=capturable))
            return self.own_step()

    def _suits_a_graph(self) -> bool:
        """The kernel takes only the rate from the GPU, and only in float32."""
        optimizer = self.optimizer
        groups = optimizer.param_groups
        settings = [v for each in groups for k, v in each.items() if k not in ("lr", "params")]
        if tensors_among([settings, [each["lr"] for each in groups]]):
            return False
        if self._changes_in_a_row < 3:  # More is a schedule, such as OneCycleLR's for momentum.
            before, self._settings = self._settings, repr(settings)
            self._changes_in_a_row = (self._changes_in_a_row + 1) * (before != self._settings)
        return (
            self._changes_in_a_row < 3
            and not isinstance(optimizer, optim.Adagrad)
            and not self._has_hooks
            and all(each.dtype is not torch.float64 for each in self.parameters)
        )
