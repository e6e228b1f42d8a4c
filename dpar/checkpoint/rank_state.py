"""Saves and restores the buffers that each rank has updated in its own way."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.communicator import Communicator, group_of
from dpar.nn.fingerprints import differing
from dpar.util.text import listing, warn

# For each rank: by the model's name and the key in its state, the tensors that differ.
RankStates = list[dict[tuple[str, str], Tensor]]


def gather(comm: Communicator, objects: dict[str, Any], states: dict[str, Any]) -> RankStates:
    """Empty if the ranks' models are the same, as they nearly always are. Collective."""
    if comm.size == 1:
        return []
    mine = {}
    for name, model in objects.items():
        if isinstance(model, nn.Module):
            for key in _own_to_each_rank(comm, name, model, states[name], objects):
                mine[name, key] = states[name][key].cpu()
    return group_of(comm).allgather_object(mine, "saving each rank's buffers") if mine else []


def restore(
    comm: Communicator, saved: RankStates, states: dict[str, Any], targets: dict[str, Any]
) -> None:
    """Put this rank's own tensors into `states`, which are rank 0's."""
    if len(saved) == comm.size:
        for (name, key), tensor in saved[comm.rank].items():
            if tensor.shape == states[name][key].shape:
                states[name][key] = tensor
            elif name in targets:  # A cache that has grown, which the new model may not take.
                warn(f"rank {comm.rank}'s {name}.{key} had another shape, so it gets rank 0's.")
    elif saved and comm.rank == 0 and (keys := [".".join(k) for k in saved[0] if k[0] in targets]):
        warn(
            f"each of the checkpoint's {len(saved)} ranks had its own {listing(keys)}. This job "
            f"has {comm.size}, so all go on with rank 0's."
        )


def _own_to_each_rank(
    comm: Communicator, name: str, model: nn.Module, state: dict[str, Any], objects: dict[str, Any]
) -> list[str]:
    """The keys of the buffers and frozen parameters that differ, if the weights do not.

    If the weights differ too, rank 0's are saved, and only its own buffers go with them. An
    average that only rank 0 keeps up is like that.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    keys = [*dict(model.named_buffers(remove_duplicate=False)), *parameters]
    tensors = {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
    found = list(differing(group_of(comm), f"{name} before saving it", tensors))
    weights = {key for key, each in parameters.items() if each.requires_grad} or parameters.keys()
    if not (drifted := [key for key in found if key in weights]):
        return found
    optimizers = (each for each in objects.values() if isinstance(each, Optimizer))
    trained = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    if comm.rank == 0 and (keys := [key for key in drifted if parameters[key] in trained]):
        warn(
            f"the ranks' weights have drifted apart in {listing(keys)}, and the checkpoint holds "
            "rank 0's. To find the cause, wrap the optimizer with drift_every_steps=1."
        )
    return []
