"""An exponential moving average of a model's weights."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from dpar.train.running_statistics import running_statistics_of
from dpar.util.torch_private import copy_all, lerp_all


class MovingAverage:
    """Follows the trained parameters and batch norm's running statistics.

    As in torch's AveragedModel, the first update copies them. Frozen weights are their own average,
    so they take no memory.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay, self._has_begun = decay, False
        self._names = {t: name for name, t in (*model.named_parameters(), *model.named_buffers())}
        self.weights: list[Tensor] = []
        self._averages: list[Tensor] = []
        self.follow(each for each in running_statistics_of(model) if each.is_floating_point())

    def follow(self, weights: Iterable[Tensor]) -> None:
        """Average these too, from their present values on."""
        known = set(self.weights)
        for each in weights:
            if each in self._names and each not in known:
                # In 16 bits, a step of a thousandth would be rounded away.
                wide = torch.promote_types(each.dtype, torch.float32)
                self.weights.append(each)
                self._averages.append(each.detach().to(wide, copy=True))

    @torch.no_grad()
    def update(self) -> None:
        if self._has_begun:
            pairs = zip(self.weights, self._averages, strict=True)
            lerp_all(self._averages, [w.to(a.dtype) for w, a in pairs], 1 - self._decay)
        else:
            copy_all(self._averages, self.weights)
        self._has_begun = True

    @torch.no_grad()
    def copy_to_model(self) -> None:
        copy_all(self.weights, self._averages)

    def statistics(self) -> dict[str, Tensor]:
        """The averages of batch norm's running statistics."""
        pairs = zip(self.weights, self._averages, strict=True)
        return {self._names[w]: average for w, average in pairs if not isinstance(w, nn.Parameter)}

    def state_dict(self) -> dict[str, Tensor]:
        """Empty until the first update."""
        pairs = zip(self.weights, self._averages, strict=True)
        return {self._names[weight]: average for weight, average in pairs if self._has_begun}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load the model first: the best checkpoint may be from before a weight was unfrozen."""
        self._has_begun = bool(state)
        for weight, average in zip(self.weights, self._averages, strict=True):
            average.copy_(state.get(self._names[weight], weight))
