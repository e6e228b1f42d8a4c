"""Saves and restores the buffers that each rank has updated in its own way."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint.reading import Reader
from dpar.communicator import Communicator, group_of
from dpar.nn.fingerprints import differing
from dpar.util.text import listing, warn

# By the model's name and the key in its state.
Buffers = dict[tuple[str, str], Tensor]


def own_buffers(
    comm: Communicator,
    objects: Mapping[str, Any],
    states: Mapping[str, Any],
    is_common: Callable[[Tensor], bool],
) -> Buffers:
    """Empty if the ranks' models are the same, as they nearly always are. Collective."""
    if comm.size == 1:
        return {}
    models = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
    suspects: Buffers = {}
    for name, model in models.items():
        named = *model.named_buffers(remove_duplicate=False), *_parameters(model).items()
        for key, _ in named:
            if isinstance(tensor := states[name].get(key), Tensor) and not is_common(tensor):
                suspects[name, key] = tensor
    labelled = {repr(place): tensor for place, tensor in suspects.items()}
    labels = differing(group_of(comm), "the models before saving them", labelled)
    found = {place: tensor for place, tensor in suspects.items() if repr(place) in labels}
    for name, model in models.items():
        if _weights_differ(comm, model, [key for owner, key in found if owner == name], objects):
            found = {place: tensor for place, tensor in found.items() if place[0] != name}
    return found


def read(comm: Communicator, reader: Reader, targets: Mapping[str, Any]) -> Buffers:
    """This rank's own, of the models among `targets`. None fit another number of ranks."""
    saved = reader.state.get("ranks", [])

    def wanted(rank: int) -> list[Any]:
        return [pair for pair in saved[rank]["dict"] if pair[0]["tuple"][0] in targets]

    if len(saved) == comm.size:
        return reader.read({"dict": wanted(comm.rank)})
    if saved and comm.rank == 0 and (keys := [".".join(key["tuple"]) for key, _ in wanted(0)]):
        warn(
            f"each of the checkpoint's {len(saved)} ranks had its own {listing(keys)}. This job "
            f"has {comm.size}, so all go on with rank 0's."
        )
    return {}


def put_into(state: Any, name: str, buffers: Buffers, rank: int) -> None:
    """Put this rank's own tensors into the `state` of the model `name`, which is rank 0's."""
    for (owner, key), tensor in buffers.items():
        if owner != name or key not in state:
            continue
        if tensor.shape == state[key].shape:
            state[key] = tensor
        else:  # A cache that has grown, which the new model may not take.
            warn(f"rank {rank}'s {name}.{key} had another shape, so it gets rank 0's.")


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))


def _weights_differ(
    comm: Communicator, model: nn.Module, differing_keys: list[str], objects: Mapping[str, Any]
) -> bool:
    """If so, rank 0's are saved, and only its own buffers go with them.

    An average that only rank 0 keeps up is like that.
    """
    parameters = _parameters(model)
    weights = {key for key, each in parameters.items() if each.requires_grad} or parameters.keys()
    if not (drifted := [key for key in differing_keys if key in weights]):
        return False
    optimizers = (each for each in objects.values() if isinstance(each, Optimizer))
    trained = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    if comm.rank == 0 and (keys := [key for key in drifted if parameters[key] in trained]):
        warn(
            f"the ranks' weights have drifted apart in {listing(keys)}, and the checkpoint holds "
            "rank 0's. To find the cause, wrap the optimizer with drift_every_steps=1."
        )
    return True
