"""Makes the ranks' copies of a model equal, or says how they differ."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dpar.communicator import Communicator, group_of
from dpar.errors import InputError
from dpar.util.optimizers import load_optimizer_state
from dpar.util.torch_private import map_tensors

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


def copy_optimizer_state(optimizer: torch.optim.Optimizer, comm: Communicator) -> None:
    """Copy rank 0's, since a program may have loaded a saved state there alone. Collective."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    # An optimizer that wraps another may hold state that its `state_dict()` lacks, or the reverse.
    is_wrapper = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    held = getattr(optimizer, "state", {})
    if not group_of(comm).check("wrapping an optimizer", len(held) or is_wrapper).high:
        return
    mine = None
    if comm.rank == 0:
        own = [held.get(each) for each in parameters] if is_wrapper else []
        mine = map_tensors(Tensor.cpu, (optimizer.state_dict(), own))
    everything: Any = comm.broadcast_object(mine)
    if comm.rank != 0:
        state, own = everything
        load_optimizer_state(optimizer, state)
        for parameter, values in zip(parameters, own, strict=False):
            for key, value in (values or {}).items():
                if isinstance(present := optimizer.state[parameter].get(key), Tensor):
                    present.detach().copy_(value)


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
