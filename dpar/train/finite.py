"""Refuses weights and buffers that training has made NaN or infinite."""

from torch import Tensor, nn

from dpar import JobError
from dpar.util.finite import AllowedValues
from dpar.util.text import listing


class FiniteCheck:
    """Make it before loading a checkpoint. What `model` is built with, such as a mask, is fine."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._allowed = model, AllowedValues()
        self._allowed.allow(self._tensors())

    def require(self) -> None:
        """Raise JobError if a tensor has more NaNs than at first, or a new kind of infinity."""
        names = [n for n, each in self._tensors().items() if self._allowed.is_exceeded(n, each)]
        if names:
            raise JobError(
                f"training has left values that are not finite in {listing(names)}, so the model "
                "is not exported. Check the data for NaN, or lower the learning rate, and set a "
                "new output. If a buffer is a cache that forward fills, register it with "
                "persistent=False."
            )

    def _tensors(self) -> dict[str, Tensor]:
        return {n: each for n, each in self._model.state_dict().items() if isinstance(each, Tensor)}
