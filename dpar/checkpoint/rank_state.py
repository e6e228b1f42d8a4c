"""Saves and restores the buffers that each rank has updated in its own way."""

from typing import Any

from torch import Tensor, nn

from dpar.communicator import Communicator, group_of
from dpar.nn.fingerprints import differing
from dpar.util.text import listing, warn

# For each rank: by the model's name and the key in its state, the tensors that differ.
RankStates = list[dict[tuple[str, str], Tensor]]


def gather(comm: Communicator, objects: dict[str, Any], states: dict[str, Any]) -> RankStates:
    """Empty if the ranks' models are the same, as they nearly always are. Collective."""
    if comm.size == 1:
        return []
    candidates = {
        f"{name}.{key}": ((name, key), states[name][key])
        for name, model in objects.items()
        if isinstance(model, nn.Module)
        for key in _untrained(model)
        if isinstance(states[name].get(key), Tensor)
    }
    tensors = {label: tensor for label, (_, tensor) in candidates.items()}
    if not (labels := differing(group_of(comm), "the buffers to save", tensors)):
        return []
    mine = {candidates[label][0]: tensors[label].cpu() for label in labels}
    return group_of(comm).allgather_object(mine, "saving each rank's buffers")


def restore(comm: Communicator, saved: RankStates, states: dict[str, Any], names: set[str]) -> None:
    """Put this rank's own tensors into `states`, which are rank 0's, for the objects in `names`."""
    if len(saved) == comm.size:
        for (name, key), tensor in saved[comm.rank].items():
            states[name][key] = tensor
    elif saved and comm.rank == 0 and (keys := [".".join(k) for k in saved[0] if k[0] in names]):
        warn(
            f"each of the checkpoint's {len(saved)} ranks had its own {listing(keys)}. This job "
            f"has {comm.size}, so all go on with rank 0's."
        )


def _untrained(model: nn.Module) -> list[str]:
    """Buffers, and frozen parameters, as which some layers keep a codebook.

    A model that is frozen whole is a copy, such as an average that only rank 0 keeps up.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = [name for name, each in parameters.items() if not each.requires_grad]
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    return buffers + frozen if len(frozen) < len(parameters) else buffers
