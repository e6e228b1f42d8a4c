"""A loss that has parameters or buffers of its own, such as ArcFace's class centres."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.train import output
from dpar.util.batches import map_batch
from dpar.util.files import save_tensors

# The entries of a wrapped optimizer's state that go by the parameters' numbers.
_BY_PARAMETER = ("state", "dpar_stale_gradients")


class ModelAndLoss(nn.Module):
    """Both as one module. The model's tensors keep their names, and the loss's get `loss.`."""

    def __init__(self, model: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.model, self.loss, self._prefix = model, loss, "loss"
        names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
        while any(name.startswith(f"{self._prefix}.") for name in names):
            self._prefix += "_"

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """torch takes the names of parameters and buffers from this."""
        memo = set() if memo is None else memo
        yield from self.model.named_modules(memo, prefix, remove_duplicate)
        inner = f"{prefix}.{self._prefix}".removeprefix(".")
        yield from self.loss.named_modules(memo, inner, remove_duplicate)

    def state_dict(self, *, keep_vars: bool = False) -> dict[str, Any]:  # type: ignore[override]
        of_loss = self.loss.state_dict(prefix=f"{self._prefix}.", keep_vars=keep_vars)
        return {**self.model.state_dict(keep_vars=keep_vars), **of_loss}

    def train(self, mode: bool = True) -> "ModelAndLoss":
        """The loss takes the model's mode whenever it runs."""
        self.training = mode
        self.model.train(mode)
        return self

    def eval(self) -> "ModelAndLoss":
        self.training = False
        self.model.eval()  # A model may override either method.
        return self


class SavedLoss:
    """What checkpoints and the export hold of `loss`. Make it before loading a checkpoint."""

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._frozen = {name for name, each in _parameters(loss) if not each.requires_grad}
        self._as_built = self._state()

    def has_changed(self) -> bool:
        """Class weights and a frozen teacher do not, so there is nothing to export."""
        now = self._state()
        return now.keys() != self._as_built.keys() or not all(
            isinstance(each, Tensor) and torch.equal(each.to_dense(), now[name].to_dense())
            for name, each in self._as_built.items()
        )

    def is_worth_saving(self) -> bool:
        """Even a frozen parameter is, since a callback may move it."""
        return bool(_parameters(self._loss)) or self.has_changed()

    def fill_in(self, states: dict[str, Any], optimizer: Optimizer | None) -> None:
        """Complete a checkpoint that has no loss, which was then as it is built.

        Either it has only buffers and they were constant, or a release that did not train a
        loss's parameters wrote the checkpoint.
        """
        states["loss"] = self._loss.state_dict() | self._as_built
        if optimizer is not None and (own := set(self._loss.parameters())):
            states["optimizer"] = _with_room_for(own, states["optimizer"], optimizer)

    def export(self, folder: output.Folder, trained: set[Tensor], only_trained: bool) -> None:
        """Write loss.safetensors, unless the run has left the loss as it is built."""
        untrained = {name for name, each in _parameters(self._loss) if each not in trained}
        if self.has_changed() or self._frozen - untrained:  # A callback has unfrozen those.
            tensors = {
                name: each
                for name, each in self._loss.state_dict().items()
                if isinstance(each, Tensor) and not (only_trained and name in untrained)
            }
            output.replace_file(folder.file(output.LOSS), lambda path: save_tensors(tensors, path))

    def _state(self) -> dict[str, Any]:
        """A copy on the CPU, without the frozen parameters, which may be a whole teacher's."""
        state = {k: v for k, v in self._loss.state_dict().items() if k not in self._frozen}
        return map_batch(lambda tensor: tensor.to("cpu", copy=True), state)


def _parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return list(module.named_parameters(remove_duplicate=False))


def _with_room_for(new: set[Any], saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's `saved` state, as if the `new` parameters had been there without a step."""
    groups, numbers, renumbered = [], itertools.count(), dict[int | None, int]()
    present = itertools.chain(optimizer.param_groups, itertools.repeat({"params": []}))
    for group, now in zip(saved["param_groups"], present, strict=False):
        places = list(group["params"])
        for index, parameter in enumerate(now["params"]):
            if parameter in new and len(places) < len(now["params"]):
                places.insert(index, None)
        groups.append(group | {"params": [next(numbers) for _ in places]})
        groups[-1].pop("param_names", None)  # torch then keeps the optimizer's own.
        renumbered |= dict(zip(places, groups[-1]["params"], strict=True))
    entries = {
        key: {renumbered[number]: each for number, each in saved[key].items()}
        for key in _BY_PARAMETER
        if key in saved
    }
    return saved | entries | {"param_groups": groups}
