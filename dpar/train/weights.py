"""Writes a run's final weights, and loads such a file into a model.

A file may leave out the weights that were never trained. Its metadata then lists them, each with
its sum and its norm, by which a reader can tell whether it has built the same ones.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dpar import InputError
from dpar.train.output import ADAPTER, MODEL, Folder, replace_file
from dpar.util.complex import as_real
from dpar.util.files import save_tensors
from dpar.util.text import listing

_LEFT_OUT = "dpar_left_out"
_SAME_WITHIN = 1e-4  # Of the norm. Random weights differ in their last bits between processors.


def export(
    model: nn.Module, state: Mapping[str, Any], folder: Folder, only: Collection[Tensor] | None
) -> None:
    """Write the model's `state`: all of it, or its buffers and `only` those parameters.

    Tied weights are stored under each of their names, so that a strict load finds all.
    """
    tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
    metadata = {}
    if only is not None:
        parameters = model.named_parameters(remove_duplicate=False)
        frozen = [name for name, each in parameters if each not in only and name in tensors]
        metadata[_LEFT_OUT] = json.dumps({name: _outline(tensors.pop(name)) for name in frozen})
    elif has_adapter(folder.file(MODEL).parent):
        metadata[_LEFT_OUT] = "{}"  # So that the next export knows it too.
    replace_file(folder.file(MODEL), lambda path: save_tensors(tensors, path, **metadata))


def find_peft_model(model: nn.Module) -> Any:
    """The outermost module that PEFT has given an adapter, or None."""
    with_adapter = (each for each in model.modules() if getattr(each, "peft_config", None))
    return next((each for each in with_adapter if hasattr(type(each), "save_pretrained")), None)


def has_adapter(output: Path) -> bool:
    """Whether an export has left an adapter in the folder. A callback may have saved its own."""
    return (output / ADAPTER).exists() and _LEFT_OUT in _metadata(output / MODEL)


def is_partial(path: Path) -> bool:
    """Whether a file that can be read has left out frozen weights."""
    return _metadata(path).get(_LEFT_OUT, "{}") != "{}"


def _metadata(path: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return file.metadata() or {}
    return {}


def load_weights(model: nn.Module, path: Path, *, checks_frozen: bool = True) -> None:
    """Load a safetensors file that matches the model. Of tied weights it needs only one.

    With `checks_frozen`, the model must already have the weights that the file left out.
    """
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            left_out = dict(json.loads((file.metadata() or {}).get(_LEFT_OUT, "{}")))
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read {path} as a safetensors file ({error}). "
            "Save weights with safetensors.torch.save_model."
        ) from None
    own = model.state_dict(keep_vars=True)
    covered = {id(each) for name, each in own.items() if name in weights or name in left_out}
    problems = {
        "missing from the file": [name for name in own if id(own[name]) not in covered],
        "not in the model": [name for name in [*weights, *left_out] if name not in own],
        "of another shape": [
            f"{name} (file {list(tensor.shape)}, model {list(own[name].shape)})"
            for name, tensor in weights.items()
            if name in own and not nn.parameter.is_lazy(own[name])
            if tensor.shape != own[name].shape
        ],
    }
    if found := [f"{kind}: {listing(names, 5)}" for kind, names in problems.items() if names]:
        raise InputError(f"{path} does not fit the model. Weights {'; '.join(found)}.")
    if checks_frozen and (changed := _differing(own, left_out)):
        raise InputError(
            f"{path} holds only the trained weights, and the model is built with other values in "
            f"{listing(changed)} than that run had. Build it from the same, or run that job's "
            "train command again with `export=all`, which takes them from its checkpoint."
        )
    model.load_state_dict(weights, strict=False)


def _differing(own: Mapping[str, Tensor], saved: Mapping[str, Any]) -> list[str]:
    def differs(name: str) -> bool:
        if nn.parameter.is_lazy(own[name]):
            return True
        pairs = zip(_outline(own[name]), saved[name], strict=True)
        return any(abs(now - then) > _SAME_WITHIN * saved[name][1] for now, then in pairs)

    return [name for name in saved if differs(name)]


def _outline(weight: Tensor) -> list[float]:
    values = as_real(weight.detach().to_dense()).double()
    return [values.sum().item(), values.square().sum().item() ** 0.5]


def load_initial_weights(model: nn.Module, path: Path, *, checks_frozen: bool = True) -> None:
    """Load the config's `init_weights`."""
    try:
        load_weights(model, path, checks_frozen=checks_frozen)
    except InputError as error:
        raise InputError(f"init_weights: {error}") from None
