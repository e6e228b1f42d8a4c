"""The built-in learning-rate schedules: factors of the optimizer's rate, by step."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

Factor = Annotated[float, Field(ge=0, le=1)]


class Schedule(LambdaLR):
    """torch's LambdaLR, which on resuming takes its rates from the curve, not from the checkpoint.

    A run that resumes with more epochs thus follows the longer curve from its first step. torch's
    LinearLR, CosineAnnealingLR and StepLR derive each rate from the last, so they cannot.
    """

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": [float(rate) for rate in self.base_lrs]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self.base_lrs = list(state_dict["base_lrs"])
        self._last_lr = [rate * self.lr_lambdas[0](self.last_epoch) for rate in self.base_lrs]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate


def constant(optimizer: Optimizer, *, warmup_steps: NonNegativeInt = 0) -> Schedule:
    """The optimizer's own rate, reached in equal steps over `warmup_steps`."""
    return _after_warmup(optimizer, warmup_steps, lambda steps: 1.0)


def linear(
    optimizer: Optimizer,
    *,
    total_steps: PositiveInt,
    warmup_steps: NonNegativeInt = 0,
    final_factor: Factor = 0.0,
) -> Schedule:
    """A straight line down to `final_factor` at `total_steps`."""

    def decay(steps: int) -> float:
        return 1 + (final_factor - 1) * _progress(steps, total_steps - warmup_steps)

    return _after_warmup(optimizer, warmup_steps, decay)


def cosine(
    optimizer: Optimizer,
    *,
    total_steps: PositiveInt,
    warmup_steps: NonNegativeInt = 0,
    final_factor: Factor = 0.0,
) -> Schedule:
    """Half a cosine wave down to `final_factor` at `total_steps`."""

    def decay(steps: int) -> float:
        return _half_cosine(1, final_factor, _progress(steps, total_steps - warmup_steps))

    return _after_warmup(optimizer, warmup_steps, decay)


def step(
    optimizer: Optimizer,
    *,
    every_steps: PositiveInt,
    factor: Factor = 0.1,
    warmup_steps: NonNegativeInt = 0,
) -> Schedule:
    """Multiplies the rate by `factor` every `every_steps`, counted from the end of the warm-up."""
    return _after_warmup(optimizer, warmup_steps, lambda steps: factor ** (steps // every_steps))


def one_cycle(
    optimizer: Optimizer,
    *,
    total_steps: PositiveInt,
    warmup_steps: NonNegativeInt | None = None,
    start_factor: Factor = 0.04,
    final_factor: Factor = 0.0,
) -> Schedule:
    """Half a cosine wave up, by default over 30% of the run, and another down."""
    peak = round(0.3 * total_steps) if warmup_steps is None else warmup_steps

    def factor(steps: int) -> float:
        if steps < peak:
            return _half_cosine(start_factor, 1, steps / peak)
        return _half_cosine(1, final_factor, _progress(steps - peak, total_steps - peak))

    return Schedule(optimizer, factor)


def _after_warmup(optimizer: Optimizer, warmup: int, decay: Callable[[int], float]) -> Schedule:
    # The warm-up starts above zero, so that the first step is not wasted.
    return Schedule(optimizer, lambda s: (s + 1) / warmup if s < warmup else decay(s - warmup))


def _progress(steps: int, length: int) -> float:
    return min(1.0, steps / max(1, length))


def _half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


SCHEDULES: dict[str, Callable[..., Any]] = {
    schedule.__name__: schedule for schedule in (constant, linear, cosine, step, one_cycle)
}
