"""Records each module's output in a forward pass, to find the first that depends on the ranks."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpar import MultiNodeBatchNormalization
from dpar.util.batches import tensors_in
from dpar.util.torch_private import BatchNorm


class _Call(NamedTuple):
    module: nn.Module
    output: Tensor | None
    drew_random_numbers: bool


def difference(a: Tensor, b: Tensor) -> float:
    """The largest difference, relative to `b`'s largest value where that is above 1."""
    if not b.numel():
        return 0.0
    wide = torch.complex128 if b.is_complex() else torch.float64
    a, b = a.detach().to_dense().to("cpu", wide), b.detach().to_dense().to("cpu", wide)
    gap = torch.where(a == b, 0, a - b).abs().max().item()
    scale = b.abs().nan_to_num(0, 0, 0).max().item()
    return math.inf if math.isnan(gap) else gap / max(1.0, scale)


class ForwardTrace:
    """Keeps the first row of each output: rank 0 and one process begin with the same sample."""

    def __init__(self, model: nn.Module, device: str) -> None:
        self._model, self._device = model, device
        self._random_before: dict[str, Tensor] = {}
        self.inputs: list[Tensor] = []
        self.calls: dict[str, _Call] = {}  # Inner modules finish, and so come, first.

    def __enter__(self) -> "ForwardTrace":
        self._hooks = []
        for name, module in self._model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.append(
                    module.register_forward_pre_hook(partial(self._before, name), with_kwargs=True)
                )
                self._hooks.append(module.register_forward_hook(partial(self._after, name)))
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def first_departure_from(self, single: "ForwardTrace", tolerance: float) -> str | None:
        if any(map(partial(differ, tolerance), self.inputs, single.inputs)):
            return (
                "the model's input differs. The data depends on the rank, or its collate function "
                "is random or mixes samples."
            )
        for name, call in self.calls.items():
            other = single.calls.get(name)
            kind = type(call.module).__name__
            where = f"{name!r} ({kind})" if name else f"the model's own forward ({kind})"
            if call.drew_random_numbers:
                return (
                    f"{where} draws random numbers, as dropout does, and each rank has its own. "
                    "That is expected; turn it off to check the rest."
                )
            if other is None or not differ(tolerance, call.output, other.output):
                continue
            if isinstance(call.module, BatchNorm) and not isinstance(
                call.module, MultiNodeBatchNormalization
            ):
                return f"{where} is an unsynchronised batch norm. Set sync_batchnorm: true."
            return (
                f"{where} is unsynchronised: its output for one sample depends on the others, and "
                "it sees only its own rank's. Take its statistics with dpar.global_mean."
            )
        return None

    def _before(self, name: str, module: nn.Module, *inputs: Any) -> None:
        self._random_before[name] = self._random_state()
        if not name and not self.calls:
            self.inputs = _first_rows(inputs)

    def _after(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if name not in self.calls:
            drew = not torch.equal(self._random_before[name], self._random_state())
            self.calls[name] = _Call(module, next(iter(_first_rows(output)), None), drew)

    def _random_state(self) -> Tensor:
        on_gpu = [] if self._device == "cpu" else [torch.cuda.get_rng_state(self._device)]
        return torch.cat([torch.get_rng_state(), *on_gpu])


def _first_rows(value: Any) -> list[Tensor]:
    dense = (each for each in tensors_in(value) if each.layout is torch.strided and each.ndim)
    return [each.detach()[:1].to("cpu", copy=True) for each in dense]


def differ(tolerance: float, part: Tensor | None, whole: Tensor | None) -> bool:
    """Other dimensions may be shorter on one rank: the batch's, or one that is padded."""
    if part is None or whole is None or part.ndim != whole.ndim:
        return False
    common = tuple(slice(min(pair)) for pair in zip(part.shape, whole.shape, strict=True))
    return difference(part[common], whole[common]) > tolerance
