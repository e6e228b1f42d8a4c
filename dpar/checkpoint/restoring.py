"""Loads a checkpoint into the program's objects, one object at a time."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint import differences, random_state
from dpar.checkpoint.encoding import decode, empty_for, entries, tags_in
from dpar.checkpoint.epoch_end import keep_unfinished_epochs
from dpar.checkpoint.reading import Reader
from dpar.checkpoint.rooms import Rooms
from dpar.communicator import Communicator, group_of
from dpar.errors import InputError, JobError
from dpar.nn.local_buffers import LocalBuffers
from dpar.util.optimizers import load_optimizer_state
from dpar.util.torch_private import BufferSlot, buffer_slots

_UNREAD = object()


class SavedStates(dict[str, Any]):
    """The dict that `check` sees. It reads an object's state only when that is asked for."""

    def __init__(self, reader: Reader, encoded: Mapping[str, Any]) -> None:
        super().__init__(dict.fromkeys(encoded, _UNREAD))
        self._reader, self._encoded = reader, encoded
        self.given_out: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if super().__getitem__(name) is _UNREAD:
            self[name] = self.given_out[name] = self._reader.read(self._encoded[name])
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """With this overridden, copying and unpacking go through `__getitem__` too."""
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(dict(self))

    def as_they_stand(self) -> dict[str, Any]:
        return dict(super().items())

    def pop(self, name: str, /, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    # dict's own would not go through `__getitem__`.
    get: Any = MutableMapping.get
    items: Any = MutableMapping.items
    values: Any = MutableMapping.values
    popitem: Any = MutableMapping.popitem
    setdefault: Any = MutableMapping.setdefault


def restore(
    comm: Communicator,
    reader: Reader,
    check: Callable[[dict[str, Any]], object] | None,
    targets: dict[str, Any],
    from_rank_0: Collection[str],
) -> None:
    """Collective, although the ranks need not restore the same objects."""
    label = f"restoring step {reader.step}"
    is_resized = len(reader.state["random"]) != comm.size
    differences.apply(reader.state, 0 if is_resized else comm.rank, reader.read)
    reader.serve()
    encoded = reader.state["objects"]
    local = {(id(each.module), each.key) for each in group_of(comm).shared(LocalBuffers).slots()}

    def examine() -> dict[str, Any]:
        try:
            states, saved_names = _after_check(reader, encoded, check)
            if is_resized:
                restored = [saved_names.get(name, name) for name in targets]
                _require_alike(reader, [n for n in restored if n not in from_rank_0], comm.size)
            if missing := [name for name in targets if name not in states]:
                raise InputError(
                    f"the checkpoint holds no {missing[0]!r}, only {', '.join(map(repr, states))}. "
                    "Restore under the names that were saved."
                )
        except (InputError, JobError) as error:
            if not error.on_every_rank:
                reader.serve()
            raise
        reader.serve()
        return states

    states = comm.together(label, examine)

    # A scheduler may set the learning rate as it loads, so it must come after its optimizer.
    mine = [(hasattr(each, "optimizer"), name) for name, each in targets.items()]
    everyones = dict.fromkeys(each for rank in comm.allgather_object(mine) for each in rank)
    for _, name in sorted(everyones, key=lambda each: each[0]):
        state, kept = None, []
        if isinstance(targets.get(name), nn.Module) and name in encoded:
            for slot, room, is_local in _misfits(targets[name], name, reader.state, local, comm):
                # Its shape may follow the size of a rank's batch, which has changed.
                if is_local and is_resized and name not in from_rank_0:
                    kept.append((slot, slot.get()))
                slot.set(room)
        if name in targets and states[name] is _UNREAD:
            rooms = Rooms(targets[name], encoded[name], group_of(comm))
            state = reader.read(rooms.encoded, rooms.pieces)
        elif name in targets:
            state = states.pop(name)
        reader.serve()
        comm.together(label, partial(_load, name, targets.get(name), state))
        for slot, buffer in kept:
            slot.set(buffer)

    generators = reader.read(reader.state["random"])
    reader.serve()
    random_state.restore(comm, generators)
    keep_unfinished_epochs(targets.values())


def _after_check(
    reader: Reader, encoded: Mapping[str, Any], check: Callable[[dict[str, Any]], object] | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The states by name, with any changes that `check` has made. Most are still `_UNREAD`.

    Also the name under which each was saved, if `check` has read it and so may have renamed it.
    """
    lazy = SavedStates(reader, encoded)
    if check is not None:
        check(lazy)
    states, given_out, reference = lazy.as_they_stand(), lazy.given_out, weakref.ref(lazy)
    saved_names = {new: old for new in states for old in given_out if states[new] is given_out[old]}
    del lazy
    kept = reference()  # If `check` has kept the dict, this is the last chance to read for it.
    return states if kept is None else dict(kept), saved_names


def _require_alike(reader: Reader, names: list[str], size: int) -> None:
    """Raise unless rank 0's copy of each of these objects can stand for every rank's."""
    found, saved_size = reader.state.get("differences", {}), len(reader.state["random"])
    if unlike := [name for name in names if name in found and not found[name]["rank_0_will_do"]]:
        raise InputError(
            f"the {saved_size} ranks that saved step {reader.step} each had their own "
            f"{' and '.join(map(repr, unlike))}, and this job has {size}. Resume on {saved_size} "
            f"ranks. Or, if rank 0's copy will do for all, pass from_rank_0={unlike} to the "
            f"Checkpointer; for the train command, set `checkpoint.from_rank_0: "
            f"[{', '.join(unlike)}]`."
        )


def _misfits(
    model: nn.Module, name: str, state: Any, local: set[tuple[int, str]], comm: Communicator
) -> list[tuple[BufferSlot, Tensor, bool]]:
    """A rank's own buffers that lack their saved shapes, each with room and whether it is local.

    They are those that are `local`, or differed between the ranks, such as a cache.
    """
    if not (local or name in state.get("differences", {})):
        return []
    differing = set(state.get("differences", {}).get(name, {}).get("tensors", ()))
    saved, found = entries(state["objects"][name]), []
    for slot in buffer_slots(model):
        buffer, value = slot.get(), saved.get(slot.name)
        if not (tag := next(tags_in(value), None)) or value not in (tag, {"complex": tag}):
            continue
        is_local = (id(slot.module), slot.key) in local
        is_own = is_local or tag["tensor"] in differing or differences.owner_of(tag["tensor"])
        shape = tag["shape"] if value is tag else tag["shape"][:-1]
        if is_own and (buffer is None or (type(buffer) is Tensor and list(buffer.shape) != shape)):
            beside = chain([buffer], slot.module.parameters(), model.parameters())
            device = next((each.device for each in beside if each is not None), comm.device)
            room = decode(value, {tag["tensor"]: empty_for(tag, device=device)}.__getitem__)
            found.append((slot, room, is_local))
    return found


def _load(name: str, target: Any, state: Any) -> None:
    if isinstance(target, dict):
        target.update(state)
        return
    try:
        if isinstance(target, Optimizer):
            load_optimizer_state(target, state)
        elif target is not None:
            target.load_state_dict(state)
    except (InputError, JobError):
        raise
    except (KeyError, RuntimeError, ValueError) as error:
        raise InputError(
            f"the checkpoint's {name!r} does not fit this job's: {error}\n"
            "Build it as it was saved, or start a new run in another directory."
        ) from None
