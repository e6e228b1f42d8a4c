"""Reads a checkpoint on all ranks together, so that each file is read by one rank only."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from dpar.checkpoint import format, frozen, pieces
from dpar.checkpoint.differences import own_name, owner_of
from dpar.checkpoint.encoding import decode, empty_for, tags_in
from dpar.checkpoint.pieces import Part, Piece, Window, into_parts
from dpar.checkpoint.store import Store
from dpar.communicator import Communicator
from dpar.errors import InputError, JobError, RetryableError
from dpar.util.text import say

_Files = dict[Path, set[str]]  # With the tensors that each has pieces of.


class Reader:
    """A checkpoint that has been verified, of which this rank is to read `files`.

    `unwritten` has the true contents of those that are damaged, and could not be replaced.
    A rank may `read` whatever it needs, but must then `serve` until the others have done too.
    """

    def __init__(
        self,
        comm: Communicator,
        outline: format.Outline,
        files: _Files,
        unwritten: Mapping[Path, bytes],
    ) -> None:
        self._comm, self._files, self._unwritten = comm, files, unwritten
        self.step, self.state, self.is_finite = outline.step, outline.state, outline.is_finite
        names = [tag["tensor"] for tag in format.tags_of(self.state)]
        for name, entry in self.state.get("differences", {}).items():
            names += (own_name(int(rank), name) for rank in entry["changes"])
        self._requests = sorted(set(map(_request_for, names)))

    def read(self, encoded: Any, rooms: Mapping[str, Piece] | None = None) -> Any:
        """Decode a part of `state`. Tensors that have no place in `rooms` get new host memory."""
        rooms, targets = rooms or {}, {}
        for tag in tags_in(encoded):
            if (name := tag["tensor"]) not in targets:
                targets[name] = rooms[name] if name in rooms else Piece.of(name, empty_for(tag))
        if targets:
            self._fill(targets)
        uses: Counter[str] = Counter()

        def tensor_named(name: str) -> Tensor:
            uses[name] += 1
            is_a_second_use = uses[name] > 1 and name not in rooms  # Of a tied weight.
            return targets[name].values.clone() if is_a_second_use else targets[name].values

        return decode(encoded, tensor_named)

    def serve(self) -> None:
        """Pass our files on to the ranks that are still reading. Collective."""
        while self._fill({}):
            pass

    def _fill(self, targets: dict[str, Piece]) -> bool:
        """Collective. Returns whether any rank wanted anything."""
        comm, requests = self._comm, self._requests
        asked = set(map(_request_for, targets))
        flags = comm.allreduce(np.array([each in asked for each in requests], np.uint8), "max")
        if not (wanted := {each for each, flag in zip(requests, flags, strict=True) if flag}):
            return False
        parts, window = self._parts(wanted), Window()
        missing = {name: target.values.numel() for name, target in targets.items()}
        while True:  # In each round, every rank reads one part, and then they take turns to send.
            mine = comm.together("reading a checkpoint's tensors", lambda: next(parts, []))
            if not (senders := np.flatnonzero(comm.allgather(np.array(len(mine)))).tolist()):
                break
            for sender in senders:
                for piece in pieces.broadcast(mine, comm, sender, window):
                    if piece.name in targets:
                        missing[piece.name] -= targets[piece.name].fill_from(piece)
        if incomplete := [name for name, elements in missing.items() if elements]:
            raise JobError(f"the files of step {self.step} do not hold all of {incomplete[0]}.")
        return True

    def _parts(self, wanted: set[str]) -> Iterator[Part]:
        for path, names in self._files.items():
            if not (to_send := {name for name in names if _request_for(name) in wanted}):
                continue
            try:
                stored = format.read_part(path, self._unwritten.get(path))
            except (OSError, RuntimeError) as error:
                raise JobError(f"cannot read {path}: {error}. Run the job again.") from None
            yield from into_parts((p for p in stored if p.name in to_send), pieces.PART_BYTES)


def _request_for(name: str) -> str:
    """Only a rank itself knows the names of its own tensors, so it asks for all of an object's."""
    return owner_of(name) or name


def open_checkpoint(
    comm: Communicator, store: Store | None, targets: Mapping[str, Any], *, best: bool
) -> Reader | None:
    """The newest or best checkpoint that is whole, or that `targets` can make so. Collective."""
    found = comm.together("listing checkpoints", lambda: store.candidates(best) if store else [])
    damaged: dict[Path, Exception] = {}
    reader = chosen = None
    for folder in comm.broadcast_object(found):
        if isinstance(result := _verified(comm, store, folder, targets), Reader):
            reader, chosen = result, folder
            break
        damaged[folder] = result
    comm.together(
        "choosing a checkpoint", lambda: store.pass_over(damaged, chosen) if store else None
    )
    return reader


def _verified(
    comm: Communicator, store: Store | None, folder: Path, targets: Mapping[str, Any]
) -> Reader | Exception:
    outline = comm.on_rank_0(
        "reading a checkpoint", lambda: _or_damage(format.read_outline, folder)
    )
    if isinstance(outline := comm.broadcast_object(outline), Exception):
        return outline
    assert outline is not None

    def verify(names: list[str]) -> tuple[_Files, dict[Path, Exception]]:
        files, damage = {}, dict[Path, Exception]()
        for name in names:
            try:
                files[folder / name] = format.verify_part(folder / name, outline.checksums[name])
            except (format.DamagedError, OSError) as error:
                damage[folder / name] = error
        return files, damage

    names = list(outline.checksums)
    sees_folder = comm.allgather_object(not comm.rank or os.access(folder, os.R_OK | os.X_OK))
    readers = [rank for rank, sees in enumerate(sees_folder) if sees]
    mine = names[readers.index(comm.rank) :: len(readers)] if comm.rank in readers else []
    files, failed = verify(mine)
    # Another host may only have a stale view, or a folder of the same name, so rank 0 decides.
    again = [path.name for each in comm.allgather_object(list(failed)) for path in each]
    more, damage = comm.on_rank_0("verifying a checkpoint", lambda: verify(again)) or ({}, {})
    files |= more
    if not (damage := comm.broadcast_object(damage)):
        return Reader(comm, outline, files, {})
    for path, reason in damage.items():
        if isinstance(reason, PermissionError):
            raise _no_permission(path)
        if not frozen.is_frozen_file(path.name):
            return reason

    models = {  # On every rank, since a model's `state_dict()` may be collective.
        name: (model, model if isinstance(model, dict) else model.state_dict())
        for name in outline.state["objects"]
        if isinstance(model := targets.get(name), nn.Module | dict)
    }
    unwritten: dict[Path, bytes] = {}

    def repair() -> Exception | None:
        assert store is not None
        checksums = {path: outline.checksums[path.name] for path in damage}
        sharing = {path: store.sharing(path.name, checksums[path]) for path in damage}
        copies = [each for path in damage for each in sharing[path] if each != path]
        intact = [folder / name for name in names if folder / name not in damage]
        for path, data in frozen.rebuild(checksums, intact, copies, models):
            if not store.repair(path, data, checksums[path]):
                unwritten[path] = data
            files[path] = {piece.name for piece in format.read_part(path, unwritten.get(path))}
            say(f"{path} was damaged. It was rebuilt, and its checksum shows that nothing is lost.")
        lost = {path: reason for path, reason in damage.items() if path not in files}
        for path, reason in lost.items():
            # Weights that did not change between saves are likely those that the run began with.
            if len(sharing[path]) > 1 or len(store.checkpoints()) == 1:
                raise _cannot_rebuild(path, reason, [each.parent.name for each in sharing[path]])
        return next(iter(lost.values()), None)

    remaining = comm.broadcast_object(comm.on_rank_0("repairing a checkpoint", repair))
    return remaining or Reader(comm, outline, files, unwritten)


def _cannot_rebuild(path: Path, reason: Exception, checkpoints: list[str]) -> InputError:
    return (RetryableError if isinstance(reason, OSError) else InputError)(
        f"{path} is damaged ({reason}). It holds frozen weights of {', '.join(checkpoints)}, and "
        "the model given to restore() does not have the same values, so it cannot be rebuilt. "
        "Give restore() the model with the frozen weights that the run had, or copy the file from "
        "a backup. To give those checkpoints up instead, move them out of the folder."
    )


def _no_permission(path: object) -> InputError:
    return InputError(f"cannot read {path}; check its permissions", on_every_rank=True)


def _or_damage(function: Any, argument: Any) -> Any:
    try:
        return function(argument)
    except PermissionError as error:
        raise _no_permission(error.filename) from None
    except (format.DamagedError, OSError) as error:
        return error
