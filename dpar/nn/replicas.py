"""Makes the ranks' copies of a model equal, or says how they differ."""

import zlib
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from dpar.comm.channel import Channel
from dpar.comm.communicator import Communicator
from dpar.errors import InputError, on_every_rank

_INSTANCE_NORMS = (torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d)


def require_same(channel: Channel, subject: str, items: list[str], fix: str) -> None:
    """Raise on all ranks, showing the first item that differs, unless all have the same list."""
    if len(set(channel.begin(f"comparing {subject}", zlib.crc32(repr(items).encode())))) > 1:
        columns = zip_longest(*channel.allgather_object(items), fillvalue="nothing more")
        raise channel.mismatch(subject, next(list(c) for c in columns if len(set(c)) > 1), fix)


def copy_from_rank_0(comm: Communicator, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy; run the model once before wrapping its optimizer")
    require_same(
        comm._channel,
        "the model",
        [f"{name} is {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()],
        "Build the same model on every rank.",
    )
    for tensor in tensors.values():
        if tensor.layout is torch.strided:
            comm.broadcast(_without_repeats(tensor.detach()))
        else:
            tensor.detach().copy_(comm.broadcast_object(tensor.detach().cpu()))


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Keeps the dtype of scalars, such as NAdam's, which torch would cast to the parameter's."""

    def put_back(optimizer: torch.optim.Optimizer) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        indices = [index for group in state["param_groups"] for index in group["params"]]
        for parameter, index in zip(parameters, indices, strict=True):
            for key, saved in state["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if isinstance(loaded, Tensor) and loaded.ndim == 0 < parameter.ndim:
                    optimizer.state[parameter][key] = torch.as_tensor(saved).to(
                        loaded.device, copy=True
                    )

    with optimizer.register_load_state_dict_post_hook(put_back):
        optimizer.load_state_dict(state)


def require_supported_layers(model: torch.nn.Module) -> None:
    """These options make a layer learn from its own rank's samples alone."""
    for name, module in model.named_modules():
        options = []
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            options = ["max_norm", "scale_grad_by_freq"]
        elif isinstance(module, _INSTANCE_NORMS):
            options = ["track_running_stats"]
        for option in options:
            if getattr(module, option):
                error = InputError(
                    f"{name!r} ({type(module).__name__}) sets {option}, which cannot give one "
                    "process's result on several ranks. Turn it off."
                )
                raise on_every_rank(error)


def require_identical(comm: Communicator, tensors: Mapping[str, Tensor], fix: str) -> None:
    """Raise on all ranks, naming the first tensor whose bits differ between them."""
    items = [f"{name} has checksum {_checksum(tensor):08x}" for name, tensor in tensors.items()]
    require_same(comm._channel, "the weights, which have drifted apart", items, fix)


def _checksum(tensor: Tensor) -> int:
    dense = tensor.detach().to_dense().cpu().contiguous()
    return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded buffer cannot be written, but the memory under it can."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
