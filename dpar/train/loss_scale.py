"""Dynamic loss scaling for mixed16, by GradScaler's rule and with its saved state."""

from typing import Any

import torch
from torch import Tensor

from dpar.util.torch_private import update_loss_scale

_RULE = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}
_FIRST_SCALE = 2.0**16


class LossScale:
    """Keeps the scale on `device`. Unlike GradScaler, it leaves the gradients to its caller.

    If not `enabled`, it changes no loss, saves an empty state and ignores a loaded one.
    """

    def __init__(self, device: str, *, enabled: bool) -> None:
        self.enabled, self._rule = enabled, _RULE
        self._scale = torch.full((), _FIRST_SCALE, dtype=torch.float32, device=device)
        self._finite_in_a_row = torch.zeros((), dtype=torch.int32, device=device)

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self._scale if self.enabled else loss

    def inverse(self) -> Tensor:
        """What undoes the scale."""
        return self._scale.double().reciprocal()

    def update(self, found_inf: Tensor | bool) -> None:
        """Lower the scale after an overflow, and raise it after many steps without one."""
        if self.enabled:
            if not isinstance(found_inf, Tensor):
                found_inf = torch.full_like(self._scale, found_inf)
            update_loss_scale(self._scale, self._finite_in_a_row, found_inf, *self._rule.values())

    def state_dict(self) -> dict[str, Any]:
        if not self.enabled:
            return {}
        tracker = self._finite_in_a_row.item()
        return {"scale": self._scale.item(), **self._rule, "_growth_tracker": tracker}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self.enabled:
            return
        if not state:
            raise ValueError("it was saved without loss scaling")
        self._rule = {key: state[key] for key in _RULE}
        self._scale.fill_(state["scale"])
        self._finite_in_a_row.fill_(state["_growth_tracker"])
