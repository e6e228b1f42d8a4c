"""Records each module's output in a forward pass, to find the first that depends on the ranks."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpar import MultiNodeBatchNormalization
from dpar.util.batches import tensors_in
from dpar.util.torch_private import BatchNorm

NOT_A_SUM = (
    "is not a sum over samples: it may be a mean over tokens, or hold a term of the whole batch. "
    "If it compares samples, let it take `comm` and gather them with dpar.global_cat."
)


class _Call(NamedTuple):
    """A module's first call."""

    where: str
    module: nn.Module
    input: Tensor | None  # The first row of its first tensor, and likewise the output.
    output: Tensor | None
    numbers: list[Tensor]  # Its outputs that have no dimensions.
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
        self._entered: dict[str, tuple[Tensor, list[Tensor]]] = {}
        self.inputs: list[Tensor] = []  # The model's.
        self.shapes: list[torch.Size] = []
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

    def first_random_draw(self) -> str | None:
        """The innermost module that drew random numbers first, in words."""
        return next((call.where for call in self.calls.values() if call.drew_random_numbers), None)

    def first_departure_from(
        self, whole: "ForwardTrace", tolerance: float, samples: tuple[int, int]
    ) -> str | None:
        """Why this pass differs from one over the whole batch. They had that many `samples`."""
        is_padded = any(map(partial(_is_padded, samples), self.shapes, whole.shapes))
        inputs_differ = any(map(partial(differ, tolerance), self.inputs, whole.inputs))
        if inputs_differ and not is_padded:
            return (
                "the model's input differs. The data depends on the rank, or its collate function "
                "is random or mixes samples."
            )
        pairs = [(call, whole.calls[key]) for key, call in self.calls.items() if key in whole.calls]
        for call, other in pairs:
            # A layer that got other rows, as an expert may, is not the one that parted them.
            if differ(tolerance, call.output, other.output) and (
                inputs_differ or not differ(tolerance, call.input, other.input)
            ):
                return _why_it_departs(call, is_padded)
        for call, other in pairs:
            if any(map(partial(differ, 1e-3 * tolerance), call.numbers, other.numbers)):
                return (
                    f"{call.where} returns a number that it computes from its rank's samples "
                    "together, as a term that balances experts is. Return what it is made of for "
                    "each sample, and combine those in a loss that takes `comm`."
                )
        return None

    def _before(self, name: str, module: nn.Module, *inputs: Any) -> None:
        if name not in self.calls:
            self._entered[name] = self._random_state(), _first_rows(tensors_in(inputs)[:1])
        if not name and not self.calls:
            self.inputs = _first_rows(inputs)
            self.shapes = [each.shape for each in tensors_in(inputs) if not each.is_nested]

    def _after(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if name not in self.calls:
            state, first_input = self._entered.pop(name)
            kind = type(module).__name__
            self.calls[name] = _Call(
                f"{name!r} ({kind})" if name else f"the model's own forward ({kind})",
                module,
                next(iter(first_input), None),
                next(iter(_first_rows(output)), None),
                [each.detach().cpu() for each in tensors_in(output) if not each.ndim],
                not torch.equal(state, self._random_state()),
            )

    def _random_state(self) -> Tensor:
        on_gpu = [] if self._device == "cpu" else [torch.cuda.get_rng_state(self._device)]
        return torch.cat([torch.get_rng_state(), *on_gpu])


def _is_padded(samples: tuple[int, int], part: torch.Size, whole: torch.Size) -> bool:
    """Whether one input's shapes differ in more than the number of samples."""
    sizes = [pair for pair in zip(part, whole, strict=False) if pair[0] != pair[1]]
    return samples in sizes and len(sizes) > 1


def _why_it_departs(call: _Call, is_padded: bool) -> str:
    is_converted = isinstance(call.module, MultiNodeBatchNormalization)
    if isinstance(call.module, BatchNorm) and not is_converted:
        return f"{call.where} is an unsynchronised batch norm. Set sync_batchnorm: true."
    # Converted batch norm can see padding on other ranks, whatever this one's shapes are.
    if is_padded or is_converted:
        return (
            "the input. The collate function pads each rank's samples to their own longest, and "
            f"that padding reaches {call.where}. Pad to a fixed length, or keep padding out of it."
        )
    return (
        f"{call.where} is unsynchronised: its output for one sample depends on the others, and "
        "it sees only its own rank's. Take its statistics with dpar.global_mean."
    )


def _first_rows(value: Any) -> list[Tensor]:
    dense = (each for each in tensors_in(value) if each.layout is torch.strided and each.ndim)
    return [each.detach()[:1].to("cpu", copy=True) for each in dense]


def differ(tolerance: float, part: Tensor | None, whole: Tensor | None) -> bool:
    """Other dimensions may be shorter on one rank: the batch's, or one that is padded."""
    if part is None or whole is None or part.ndim != whole.ndim:
        return False
    common = tuple(slice(min(pair)) for pair in zip(part.shape, whole.shape, strict=True))
    return difference(part[common], whole[common]) > tolerance
