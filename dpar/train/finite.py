"""Refuses weights and buffers that training has made NaN or infinite."""

from torch import nn

from dpar import JobError
from dpar.util.finite import NonFinite, non_finite_by_name
from dpar.util.text import listing


class FiniteCheck:
    """Make it before loading a checkpoint. What `model` is built with, such as a mask, is fine."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._as_built = model, non_finite_by_name(model.state_dict())

    def require(self) -> None:
        """Raise JobError if a tensor has more NaNs than at first, or a new kind of infinity."""
        spoiled = [
            name
            for name, found in non_finite_by_name(self._model.state_dict()).items()
            if found.exceeds(self._as_built.get(name, NonFinite()))
        ]
        if spoiled:
            raise JobError(
                f"training has left values that are not finite in {listing(spoiled)}, so the model "
                "is not exported. Check the data for NaN, or lower the learning rate, and set a "
                "new output. If a buffer is a cache that forward fills, register it with "
                "persistent=False."
            )
