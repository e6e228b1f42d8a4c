"""Finds what a checkpoint must hold, and which ranks have each tensor of it. Nothing is copied."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.optim import Optimizer

from dpar.checkpoint import random_state, rank_state, shards
from dpar.checkpoint.encoding import Encoder
from dpar.checkpoint.pieces import Piece, size_of
from dpar.communicator import Communicator, group_of
from dpar.nn.fingerprints import fingerprints, has_values
from dpar.optim.drift import Replicas

# Untrained tensors below this size are not worth a file of their own.
_WORTH_A_FILE = 1 << 20


class Contents(NamedTuple):
    """This rank's view of a checkpoint that is about to be written."""

    state: Any  # Encoded. Only rank 0's is complete.
    own: list[Piece]  # Those that no other rank can write.
    common: list[Piece]  # Every rank has these, and the rest below, with the same values.
    untrained: list[list[Piece]]  # Groups that are likely to stay as they are.


class _Kind(NamedTuple):
    """Untrained tensors of one kind share files. One that changes has its file rewritten."""

    model: str  # An average of a model changes, although it is frozen.
    is_buffer: bool
    is_small: bool  # Of such an average, only the adapters may change.


def state_of(name: str, target: Any) -> Any:
    """What is saved of an object."""
    if isinstance(target, dict):
        return target
    if not hasattr(target, "state_dict"):
        raise TypeError(f"{name} has no state_dict(); put plain values in a dict")
    return target.state_dict()


def collect(comm: Communicator, objects: Mapping[str, Any]) -> Contents:
    """Where the ranks' objects differ, rank 0's are saved. Collective."""
    group, shared, own = group_of(comm), Encoder(), Encoder()
    states = {}
    for name, each in objects.items():
        if sharding := shards.sharding_of(each, group):
            states[name] = shards.state_without_gathering(each, sharding, group, own, name)
        else:
            states[name] = state_of(name, each)

    encoded, replicated, problem = {}, [], None
    try:
        for name, each in objects.items():
            known = len(shared.pieces)
            encode = shared.encode_module if isinstance(each, nn.Module) else shared.encode
            encoded[name] = encode(states[name], name)
            # Fingerprints show drift, but could take two masks, say, for the same.
            if isinstance(each, nn.Module | Optimizer):
                replicated += list(shared.pieces)[known:]
    except TypeError as error:
        problem = str(error)
    kinds = _untrained_kinds(objects, states, shared) if problem is None else {}
    problem, names, kinds = comm.broadcast_object((problem, replicated, kinds))
    if problem is not None:
        raise TypeError(problem)
    common = _the_same_everywhere(comm, names, shared.pieces)

    group.shared(Replicas).compare(
        lambda weight: None if (name := shared.name_of(weight)) is None else name in common
    )

    state = {"objects": encoded, "random": shared.encode(random_state.gather(comm), "random")}
    if buffers := rank_state.own_buffers(
        comm, objects, states, lambda tensor: shared.name_of(tensor) in common
    ):
        described = own.encode(buffers, f"ranks/{comm.rank}")
        state["ranks"] = group.allgather_object(described, "saving each rank's buffers")

    mine = list(own.pieces.values())
    if comm.rank == 0:
        mine += [piece for name, piece in shared.pieces.items() if name not in common]
    groups = defaultdict(list)
    for name, piece in common.items():
        groups[kinds.get(name)].append(piece)
    changing, untrained = groups.pop(None, []), []
    for pieces in groups.values():
        if size_of(pieces) < _WORTH_A_FILE:
            changing += pieces
        else:
            untrained.append(pieces)
    return Contents(state, mine, changing, untrained)


def _the_same_everywhere(
    comm: Communicator, names: list[str], mine: Mapping[str, Piece]
) -> dict[str, Piece]:
    """Those of rank 0's tensors that any rank can write. Collective."""
    if comm.size == 1:
        return {name: mine[name] for name in names}
    tensors = {name: mine[name].values for name in names if name in mine}
    tensors = {name: each for name, each in tensors.items() if has_values(each)}
    checksums = {
        name: zlib.crc32(f"{each.dtype}{each.shape}".encode()) << 30 ^ fingerprint
        for (name, each), fingerprint in zip(
            tensors.items(), fingerprints(list(tensors.values())), strict=True
        )
    }
    column = np.array([checksums.get(name, -1) for name in names], np.int64)
    high, negated_low = comm.allreduce(np.stack([column, -column]), "max")
    agreed = (high == -negated_low) & (high >= 0)
    return {name: mine[name] for name, is_same in zip(names, agreed, strict=True) if is_same}


def _untrained_kinds(
    objects: Mapping[str, Any], states: Mapping[str, Any], encoder: Encoder
) -> dict[str, _Kind]:
    """The kind of each frozen weight and each buffer, by its name in the checkpoint."""
    optimizers = [each for each in objects.values() if isinstance(each, Optimizer)]
    trained = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    kinds: dict[str, _Kind] = {}
    for name, model in objects.items():
        if not (isinstance(model, nn.Module) and isinstance(states[name], Mapping)):
            continue
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for key, value in states[name].items():
            weight = parameters.get(key)
            if weight is not None and weight.requires_grad and (weight in trained or not trained):
                continue
            if (stored := encoder.name_of(value)) is not None:
                kinds.setdefault(stored, _Kind(name, weight is None, value.nbytes < _WORTH_A_FILE))
    return kinds
