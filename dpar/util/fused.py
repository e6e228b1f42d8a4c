"""Steps a stock optimizer with torch's fused kernel, which can skip a step on the GPU.

`fused` is switched on only while the optimizer steps. A checkpoint therefore holds the user's own
settings, and resumes on any device.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

# Exact classes only: a subclass may do more in its step, and would not skip that.
_CLASSES: list[type] = [optim.SGD, optim.Adam, optim.AdamW]
if torch.__version__ >= "2.13":
    _CLASSES.append(optim.Adagrad)


@contextmanager
def patched(table: dict[str, Any], **values: Any) -> Iterator[None]:
    """A block in which a group, or an optimizer's `vars`, has these values."""
    before = {key: table[key] for key in values.keys() & table.keys()}
    table.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            del table[key]
        table.update(before)


def can_fuse(optimizer: optim.Optimizer) -> bool:
    """Whether the class, the user's settings and the parameters allow the fused kernel."""
    if type(optimizer) not in _CLASSES:
        return False
    return all(
        (group["fused"] or _leaves_the_choice(group)) and all(map(_suits_kernel, group["params"]))
        for group in optimizer.param_groups
    )


class FusedOptimizer:
    """For an `optimizer` that `can_fuse`. Make it after loading any state. Collective."""

    def __init__(self, optimizer: Any, allreduce: Callable[[np.ndarray], np.ndarray]) -> None:
        self._optimizer = optimizer
        self._parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._permuted = [each for each in self._parameters if not each.is_contiguous()]
        self._state_is_for_fused: bool | None = None
        self._without_momentum: set[Tensor] = set()
        if isinstance(optimizer, optim.SGD):
            # Of a sharded optimizer, only the owners have a parameter's state.
            states = (optimizer.state.get(each, {}) for each in self._parameters)
            mine = np.array([state.get("momentum_buffer") is not None for state in states], int)
            pairs = zip(self._parameters, allreduce(mine), strict=True)
            self._without_momentum = {parameter for parameter, owners in pairs if not owners}

    def can_skip_on_device(self) -> bool:
        """Whether the fused kernel can apply the present gradients. The same on every rank.

        SGD's kernel cannot make a momentum buffer: it leaves a new one unwritten if it skips, and
        fails if only some are new.
        """
        gradients = (parameter.grad for parameter in self._parameters)
        sparse = any(each is not None and each.is_sparse for each in gradients)
        return not sparse and not self._getting_momentum()

    def is_settling(self) -> bool:
        """Whether the next step has to make or move state, which later ones will not."""
        is_moving = self._state_is_for_fused != self.can_skip_on_device()
        return is_moving or bool(self._getting_momentum())

    def _getting_momentum(self) -> list[Tensor]:
        """The parameters whose momentum buffers the next step will make."""
        if not self._without_momentum:
            return []
        return [
            parameter
            for group in self._optimizer.param_groups
            if group["momentum"]
            for parameter in group["params"]
            if parameter in self._without_momentum and parameter.grad is not None
        ]

    @contextmanager
    def choosing(self, fused: bool) -> Iterator[None]:
        """A block for one `step()`. The fused one changes nothing if `optimizer.found_inf` is 1."""
        if self._state_is_for_fused != fused:
            self._arrange_state(fused)
        for parameter in self._permuted if fused else ():
            if parameter.grad is not None:
                parameter.grad = _laid_out_like(parameter, parameter.grad)
        self._without_momentum.difference_update(self._getting_momentum())
        with ExitStack() as settings:
            for group in self._optimizer.param_groups:
                settings.enter_context(patched(group, fused=fused or None))
            yield

    def _arrange_state(self, fused: bool) -> None:
        """Only the fused kernel counts steps on the GPU, and a checkpoint keeps no strides."""
        self._state_is_for_fused = fused
        for parameter, state in self._optimizer.state.items():
            for key, value in state.items():
                if key == "step":
                    state[key] = value.to(parameter.device if fused else "cpu", torch.float32)
                elif isinstance(value, Tensor) and value.ndim and not value.is_sparse:
                    # A shard's state covers only some of the parameter's rows.
                    state[key] = _laid_out_like(parameter.detach()[: len(value)], value)


def _leaves_the_choice(group: dict[str, Any]) -> bool:
    """Settings that are tensors have other rules in the fused kernel, so they count as a choice."""
    settings = [*group.values(), *group.get("betas", ())]
    unset = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
    return unset and not any(isinstance(each, Tensor) for each in settings)


def _suits_kernel(parameter: Tensor) -> bool:
    if not (parameter.is_cuda and parameter.is_floating_point()):
        return False
    # A copy has the same strides only if the elements fill one block of memory.
    return parameter.layout is torch.strided and _same_strides(
        parameter, torch.empty_like(parameter, device="meta")
    )


def _laid_out_like(like: Tensor, tensor: Tensor) -> Tensor:
    """The kernel walks a parameter, its gradient and its state in the order of their memory."""
    return tensor if _same_strides(like, tensor) else torch.empty_like(like).copy_(tensor)


def _same_strides(a: Tensor, b: Tensor) -> bool:
    dimensions = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(length == 1 or one == other for length, one, other in dimensions)
