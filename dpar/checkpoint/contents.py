"""Finds what a checkpoint must hold, and which ranks have each tensor of it. Nothing is copied."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from dpar.checkpoint import differences, frozen, random_state, shards
from dpar.checkpoint.encoding import Encoder
from dpar.checkpoint.pieces import Part, Piece
from dpar.communicator import Communicator, group_of


class Contents(NamedTuple):
    """This rank's view of a checkpoint that is about to be written."""

    state: Any  # Encoded. Only rank 0's is complete.
    own: list[Piece]  # Those that no other rank can write.
    common: list[Piece]  # Every rank has these, and the rest below, with the same values.
    frozen: dict[str, Part]  # By name: files that are likely to stay as they are.
    by_name: Mapping[str, Piece]  # All of this rank's tensors, apart from sharded state.


def state_of(name: str, target: Any) -> Any:
    """What is saved of an object."""
    if isinstance(target, dict):
        return target
    if not hasattr(target, "state_dict"):
        raise TypeError(f"{name} has no state_dict(); put plain values in a dict")
    return target.state_dict()


def collect(comm: Communicator, objects: Mapping[str, Any], *, fix_rounding: bool) -> Contents:
    """Collective. With `fix_rounding`, weights that differ only by rounding become rank 0's."""
    group, shared, own = group_of(comm), Encoder(), Encoder()
    states = {}
    for name, each in objects.items():
        if sharding := shards.sharding_of(each, group):
            states[name] = shards.state_without_gathering(each, sharding, group, own, name)
        else:
            states[name] = state_of(name, each)

    encoded, problem = {}, None
    try:
        for name, each in objects.items():
            encode = shared.encode_module if isinstance(each, nn.Module) else shared.encode
            encoded[name] = encode(states[name], name)
    except TypeError as error:
        problem = str(error)
    if problem := next(filter(None, group.allgather_object(problem, "saving objects")), None):
        raise TypeError(problem)

    comparison = differences.compare_tensors(comm, shared.pieces, fix_rounding=fix_rounding)
    common, unlike_rank_0, _ = comparison
    kinds = comm.broadcast_object(frozen.untrained_kinds(objects, states, shared))
    new_names = {name: differences.own_name(comm.rank, name) for name in unlike_rank_0}
    state = {"objects": encoded}
    found, changes = differences.find(comm, objects, encoded, shared.pieces, comparison, new_names)
    if found:
        state["differences"] = found
    state["random"] = shared.encode(random_state.gather(comm), "random")

    stored_here = unlike_rank_0 if comm.rank else shared.pieces.keys() - set(common)
    mine = [*own.pieces.values(), *changes]
    for name, piece in shared.pieces.items():
        if name in stored_here:
            mine.append(piece._replace(name=new_names.get(name, name)))
    changing, unchanging = frozen.split((shared.pieces[name] for name in common), kinds)
    return Contents(state, mine, changing, unchanging, shared.pieces)
