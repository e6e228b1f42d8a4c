"""Refuses weights and buffers that training has made NaN or infinite."""

import torch
from torch import Tensor, nn

from dpar import JobError
from dpar.util.complex import as_real
from dpar.util.text import listing


class FiniteCheck:
    """Make it before loading a checkpoint. What `model` is built with, such as a mask, is fine."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._as_built = model, _non_finite(model)

    def require(self) -> None:
        """Raise JobError if a tensor has more NaNs than at first, or a new kind of infinity."""
        spoiled = [
            name
            for name, counts in _non_finite(self._model).items()
            if any(a > b for a, b in zip(counts, self._as_built.get(name, (0, 0, 0)), strict=True))
        ]
        if spoiled:
            raise JobError(
                f"training has left values that are not finite in {listing(spoiled)}, so the model "
                "is not exported. Check the data for NaN, or lower the learning rate, and set a "
                "new output. If a buffer is a cache that forward fills, register it with "
                "persistent=False."
            )


def _non_finite(model: nn.Module) -> dict[str, tuple[int, bool, bool]]:
    """For each saved tensor that has any: its NaNs, and whether it has inf and -inf."""
    found = {}
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        values = as_real(tensor.to_dense())
        can_be_trained = values.is_floating_point() and values.itemsize > 1
        if can_be_trained and not values.sum(dtype=torch.float32).isfinite():  # The quick way.
            infinities = bool(values.isposinf().any()), bool(values.isneginf().any())
            found[name] = (int(values.isnan().sum()), *infinities)
    return found
