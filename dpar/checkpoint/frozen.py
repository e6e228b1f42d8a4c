"""Files of frozen weights and buffers, which checkpoints share while they do not change.

Which tensors go into which file follows from the model alone. So a resized job finds the files
again, and a damaged one can be made anew from the model that is being restored.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint import format, pieces
from dpar.checkpoint.encoding import Encoder
from dpar.checkpoint.pieces import Part, Piece, into_parts, size_of

# Untrained tensors below this size are not worth a file of their own.
_WORTH_A_FILE = 1 << 20
_PREFIX = "frozen-"


class Kind(NamedTuple):
    """Untrained tensors of one kind share files. One that changes has its file rewritten."""

    model: str  # An average of a model changes, although it is frozen.
    is_buffer: bool
    is_small: bool  # Of such an average, only the adapters may change.


def is_frozen_file(name: str) -> bool:
    """Whether `split` gave a file this name."""
    return name.startswith(_PREFIX)


def untrained_kinds(
    objects: Mapping[str, Any], states: Mapping[str, Any], encoder: Encoder
) -> dict[str, Kind]:
    """The kind of each frozen weight and each buffer, by its name in the checkpoint."""
    optimizers = [each for each in objects.values() if isinstance(each, Optimizer)]
    trained = {p for each in optimizers for group in each.param_groups for p in group["params"]}
    kinds: dict[str, Kind] = {}
    for name, model in objects.items():
        if isinstance(model, nn.Module) and isinstance(states[name], Mapping):
            for stored, weight, kind in _tensors_of(name, model, states[name], encoder):
                if (
                    weight is None
                    or not weight.requires_grad
                    or (trained and weight not in trained)
                ):
                    kinds.setdefault(stored, kind)
    return kinds


def split(tensors: Iterable[Piece], kinds: Mapping[str, Kind]) -> tuple[Part, dict[str, Part]]:
    """Those that go into ordinary files, and the contents of each frozen file by its name."""
    groups = defaultdict(list)
    for piece in tensors:
        groups[kinds.get(piece.name)].append(piece)
    changing, parts = groups.pop(None, []), []
    for group in groups.values():
        if size_of(group) < _WORTH_A_FILE:
            changing += group
        else:
            parts += into_parts(group, pieces.PART_BYTES)
    return changing, {f"{_PREFIX}{n:04d}.safetensors": part for n, part in enumerate(parts)}


def rebuild(
    damaged: Mapping[Path, str],
    intact: Iterable[Path],
    copies: Iterable[Path],
    models: Mapping[str, tuple[Any, Any]],
) -> Iterator[tuple[Path, bytes]]:
    """The true contents of those `damaged` files, given with their checksums, that can be proved.

    They come from `copies` in other checkpoints, or else from `models`, each with its state.
    """
    wanted = {checksum: path for path, checksum in damaged.items()}

    def candidates() -> Iterator[bytes]:
        seen = set()
        for path in copies:
            with suppress(OSError):
                if (inode := path.stat().st_ino) not in seen:  # Most are links to one file.
                    seen.add(inode)
                    yield path.read_bytes()
        yield from map(format.part_as_bytes, _parts_lacking_in(intact, models))

    for data in candidates():
        if path := wanted.pop(hashlib.sha256(data).hexdigest(), None):
            yield path, data
        if not wanted:
            return


def _parts_lacking_in(files: Iterable[Path], models: Mapping[str, tuple[Any, Any]]) -> list[Part]:
    """The frozen files that a save of `models` would have written beside these `files`."""
    changing, held = set(), set()
    for path in files:
        for piece in format.read_part(path):
            held.add((piece.name, piece.start))
            if not is_frozen_file(path.name):
                changing.add(piece.name)
    encoder, kinds = Encoder(), dict[str, Kind]()
    for name, (model, state) in models.items():
        tensors = {key: each for key, each in state.items() if isinstance(each, Tensor)}
        tensors = {key: each for key, each in tensors.items() if not nn.parameter.is_lazy(each)}
        encoder.encode_module(tensors, name)
        # The files tell what was frozen then. The model's flags may have changed since.
        for stored, _, kind in _tensors_of(name, model, tensors, encoder):
            if stored not in changing:
                kinds.setdefault(stored, kind)
    _, parts = split(encoder.pieces.values(), kinds)
    return [part for part in parts.values() if (part[0].name, part[0].start) not in held]


def _tensors_of(
    name: str, model: Any, state: Mapping[str, Any], encoder: Encoder
) -> Iterator[tuple[str, Tensor | None, Kind]]:
    """Each one's name in the checkpoint, its parameter if it is one, and its kind."""
    is_module = isinstance(model, nn.Module)
    parameters = dict(model.named_parameters(remove_duplicate=False)) if is_module else state
    for key, value in state.items():
        if (stored := encoder.name_of(value)) is not None:
            weight = parameters.get(key)
            yield stored, weight, Kind(name, weight is None, value.nbytes < _WORTH_A_FILE)
