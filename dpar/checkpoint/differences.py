"""What each rank's objects hold that rank 0's do not.

A checkpoint has rank 0's objects in full. For an object that differs, it also has each rank's
*changes*: pairs of a path into rank 0's encoded state, and the value that this rank has there. Each
rank stores its own, as JSON in a tensor of bytes, so that no rank holds those of all.
"""

import json
import marshal
import operator
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from dpar.checkpoint.digests import digests
from dpar.checkpoint.encoding import is_tag, memory_of, tag_for, tags_in
from dpar.checkpoint.pieces import Piece
from dpar.communicator import Communicator, group_of
from dpar.data.loader import Loader
from dpar.nn.batch_norm import keeps_own_statistics
from dpar.optim.drift import Replicas

_OWNER = re.compile(r"rank \d+: [^/]*")

Change = tuple[list[int | str], Any]


class Comparison(NamedTuple):
    """The names of tensors, by how they compare between the ranks."""

    common: list[str]  # All ranks have these alike.
    unlike_rank_0: set[str]  # This rank has these, and rank 0 has them otherwise or not at all.
    rounded: set[str]  # These differ, but only by rounding.


def compare_tensors(
    comm: Communicator, pieces: Mapping[str, Piece], *, fix_rounding: bool
) -> Comparison:
    """Collective. It raises MismatchError if a wrapped optimizer's weights have drifted apart.

    With `fix_rounding`, those that differ only by rounding become rank 0's.
    """
    if comm.size == 1:
        return Comparison(list(pieces), set(), set())
    mine = digests({name: piece.values for name, piece in pieces.items()})
    rank_0s = comm.broadcast_object(mine)

    def alike_everywhere() -> list[str]:
        is_alike = np.array([mine.get(name) == each for name, each in rank_0s.items()], np.uint8)
        flags = comm.allreduce(is_alike, "min")
        return [name for name, flag in zip(rank_0s, flags, strict=True) if flag]

    common, suspects = set(alike_everywhere()), []
    names = {memory_of(piece.values): name for name, piece in pieces.items()}

    def is_common(weight: Tensor) -> bool | None:
        memory = memory_of(torch.view_as_real(weight) if weight.is_complex() else weight)
        if memory is None or (name := names.get(memory)) is None:
            return None
        if name not in common:
            suspects.append(name)
        return name in common

    replicas, rounded = group_of(comm).shared(Replicas), set[str]()
    if fix_rounding:
        replicas.compare(is_common)
        mine |= digests({name: pieces[name].values for name in suspects})
    else:
        rounded = {names[memory_of(each)] for each in replicas.compare_without_fixing(is_common)}
    unlike_rank_0 = {name for name in mine if mine[name] != rank_0s.get(name)}
    return Comparison(alike_everywhere(), unlike_rank_0, rounded)


def own_name(rank: int, name: str) -> str:
    """What a tensor is stored as if rank 0 has it otherwise, or not at all."""
    return f"rank {rank}: {name}"


def shared_name(stored_name: str) -> str:
    """The name that `own_name` was given, or any other as it is."""
    return stored_name.partition(": ")[2] if _OWNER.match(stored_name) else stored_name


def owner_of(stored_name: str) -> str | None:
    """If `own_name` gave it, the start that it shares with that rank's others in the object."""
    return match[0] if (match := _OWNER.match(stored_name)) else None


def find(
    comm: Communicator,
    objects: Mapping[str, Any],
    encoded: dict[str, Any],
    pieces: Mapping[str, Piece],
    comparison: Comparison,
    new_names: Mapping[str, str],
) -> tuple[dict[str, Any], list[Piece]]:
    """The checkpoint's `differences` by object, and the pieces with this rank's changes.

    Collective. In `encoded`, this rank's own tensors get their `new_names`, so the JSON shows
    every difference.
    """
    if comm.size == 1:
        return {}, []
    gather = group_of(comm).allgather_object
    for tag in tags_in(list(encoded.values())) if new_names else ():
        tag["tensor"] = new_names.get(tag["tensor"], tag["tensor"])
    hashes = {name: xxhash.xxh3_128_digest(_exactly(encoded[name])) for name in encoded}
    rank_0s_hashes = comm.broadcast_object(hashes)
    unlike = [name for name in hashes if hashes[name] != rank_0s_hashes.get(name)]
    if not (anyones := set().union(*gather(unlike, "saving what differs"))):
        return {}, []

    any_will_do = _local_tensors(comm, objects.values(), pieces) | comparison.rounded
    local = {new_names.get(name, name) for name in any_will_do}
    states = {name: encoded[name] for name in encoded if name in anyones}
    rank_0s, rank_0s_local = comm.broadcast_object((states, local))
    mine, own = {}, []
    for name in unlike:
        changes: list[Change] = [([], encoded[name])]
        rank_0_will_do = False
        if name in rank_0s:
            changes = list(_changes(rank_0s[name], encoded[name], []))
            # A loader's state loads at any size. Each rank notes a slow stream's at other moments.
            rank_0_will_do = isinstance(objects[name], Loader) or _same(
                _without(rank_0s[name], rank_0s_local), _without(encoded[name], local)
            )
        data = torch.frombuffer(bytearray(json.dumps(changes), "ascii"), dtype=torch.uint8)
        own.append(Piece.of(f"changes of {own_name(comm.rank, name)}", data))
        mine[name] = tag_for(own[-1].name, data), rank_0_will_do

    found: dict[str, Any] = {}
    uncommon = pieces.keys() - set(comparison.common)
    for rank, theirs in enumerate(gather(mine, "saving what differs")):
        for name, (tag, rank_0_will_do) in theirs.items():
            if name not in found:
                tensors = uncommon.intersection(t["tensor"] for t in tags_in(rank_0s.get(name)))
                found[name] = {"rank_0_will_do": True, "tensors": sorted(tensors), "changes": {}}
            found[name]["rank_0_will_do"] &= rank_0_will_do
            found[name]["changes"][str(rank)] = tag
    return found, own


def apply(state: Mapping[str, Any], rank: int, read: Callable[[Any], Any]) -> None:
    """Turn the `objects` into those that `rank` saved. Of any that it did not pass, rank 0's stay.

    `read` gives the tensors for a list of tags.
    """
    mine = {
        name: entry["changes"].get(str(rank), [])
        for name, entry in state.get("differences", {}).items()
    }
    stored = [name for name in mine if is_tag(mine[name])]  # Those of earlier versions are lists.
    for name, data in zip(stored, read([mine[name] for name in stored]), strict=True):
        mine[name] = json.loads(data.numpy().tobytes())
    for name, changes in mine.items():
        for path, value in changes:
            keys = [name, *path]
            reduce(operator.getitem, keys[:-1], state["objects"])[keys[-1]] = value


def _same(one: Any, other: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return _exactly(one) == _exactly(other)


def _exactly(encoded: Any) -> bytes:
    """Far quicker than JSON. Later versions of marshal depend on which objects are shared."""
    return marshal.dumps(encoded, 2)


def _changes(old: Any, new: Any, path: list[int | str]) -> Iterator[Change]:
    """Those that turn `old` into `new`, which differs from it."""
    keys: Iterable[Any] = ()
    if isinstance(old, dict) and isinstance(new, dict):
        keys = new if old.keys() == new.keys() and not is_tag(new) else ()
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        # A list of plain values is shorter than a path to each.
        keys = range(len(new)) if any(isinstance(each, dict | list) for each in new) else ()
    if not keys:
        yield path, new
    for key in keys:
        if not _same(old[key], new[key]):
            yield from _changes(old[key], new[key], [*path, key])


def _local_tensors(
    comm: Communicator, objects: Iterable[Any], pieces: Mapping[str, Piece]
) -> set[str]:
    """The names of the buffers that are meant to differ, and of which any rank's copy will do."""
    buffers = set(group_of(comm).shared(Replicas).local_buffers())
    for model in objects:
        for layer in model.modules() if isinstance(model, nn.Module) else ():
            if keeps_own_statistics(layer, comm.size):
                buffers.update(layer.buffers(recurse=False))
    places = set(map(_place, buffers)) - {None}
    return {name for name, piece in pieces.items() if places and _place(piece.values) in places}


def _place(tensor: Tensor) -> Hashable | None:
    """The same for a buffer and for what a `state_dict()` holds of it, even if it is empty."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes


def _without(value: Any, names: Collection[str]) -> Any:
    """An encoded value, less the entries of its dicts that are tensors with those names."""

    def is_named(item: Any) -> bool:
        match item:
            case [_, {"tensor": name} | {"complex": {"tensor": name}}]:
                return name in names
        return False

    if not names:
        return value
    if isinstance(value, list):
        return [_without(item, names) for item in value if not is_named(item)]
    if isinstance(value, dict):
        return {key: _without(item, names) for key, item in value.items()}
    return value
