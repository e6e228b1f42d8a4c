"""Takes back what a bad batch did to batch norm's running statistics."""

import torch
from torch import Tensor, nn

from dpar.train.gradients import by_dtype
from dpar.util.torch_private import copy_all


def running_statistics_of(model: nn.Module) -> list[Tensor]:
    """The buffers of the layers that track them."""
    tracking = (each for each in model.modules() if getattr(each, "track_running_stats", False))
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


class RunningStatistics:
    """The running statistics of all the layers of `model`, and a copy from before the step."""

    def __init__(self, model: nn.Module) -> None:
        buffers = running_statistics_of(model)
        self._groups = [
            (each, _FlatCopy(each), _FlatCopy(each)) for each in by_dtype(buffers).values()
        ]

    @torch.no_grad()
    def save(self) -> None:
        for buffers, before, _ in self._groups:
            copy_all(before.views, buffers)

    @torch.no_grad()
    def restore(self) -> None:
        for buffers, before, _ in self._groups:
            copy_all(buffers, before.views)

    @torch.no_grad()
    def restore_unless(self, keep: Tensor) -> None:
        """As `restore`, but decided on the device."""
        for buffers, before, after in self._groups:
            copy_all(after.views, buffers)
            torch.where(keep, after.flat, before.flat, out=after.flat)
            copy_all(buffers, after.views)


class _FlatCopy:
    """Room for tensors of one dtype, in one block that a single launch can cover."""

    def __init__(self, tensors: list[Tensor]) -> None:
        lengths = [each.numel() for each in tensors]
        self.flat = tensors[0].new_empty(sum(lengths))
        pieces = zip(self.flat.split(lengths), tensors, strict=True)
        self.views = [piece.view(like.shape) for piece, like in pieces]
