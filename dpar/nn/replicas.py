"""Makes the ranks' copies of a model equal, or says how they differ."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dpar.communicator import Communicator
from dpar.errors import InputError

_INSTANCE_NORMS = (torch.nn.InstanceNorm1d, torch.nn.InstanceNorm2d, torch.nn.InstanceNorm3d)


def copy_from_rank_0(tensors: Mapping[str, Tensor], comm: Communicator) -> None:
    """Overwrite named tensors with rank 0's, in place, whatever their layout. Collective.

    If the ranks' names, shapes or dtypes differ, this raises MismatchError and changes nothing.
    """
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy; run the model once before wrapping its optimizer")
    comm.require_same(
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
                raise InputError(
                    f"{name!r} ({type(module).__name__}) sets {option}, which cannot give one "
                    "process's result on several ranks. Turn it off.",
                    on_every_rank=True,
                )


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded buffer cannot be written, but the memory under it can."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
