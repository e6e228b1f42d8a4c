"""One checkpoint on disk: a folder of JSON and safetensors, with checksums."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file
from torch import Tensor

from dpar.checkpoint.encoding import TensorTag, tag_for, tags_in
from dpar.checkpoint.pieces import Part, Piece, bytes_of
from dpar.errors import InputError
from dpar.util import files

VERSION = 3
_MANIFEST, _STATE, _CHECKSUMS = "manifest.json", "state.json", "SHA256SUMS"
_QUICK_CHECKSUMS, _QUICK_DIGITS = "XXH128SUMS", 32
_VERSION_1_TENSORS = "tensors.safetensors"
_TENSOR_FILE = re.compile(r"[\w-]+\.safetensors")


class DamagedError(Exception):
    """A checkpoint is incomplete or corrupt. An older one may still be whole."""


class Outline(NamedTuple):
    """All of a checkpoint but its tensors."""

    step: int
    metric: float | None
    state: Any  # Encoded: JSON values that name the tensors.
    checksums: dict[str, str]  # Of each file of tensors.
    is_automatic: bool = False
    is_finite: bool = True


def tags_of(state: Any) -> Iterator[TensorTag]:
    """Those of all the tensors in a checkpoint's `state`."""
    differences = state.get("differences", {})
    return tags_in([*state["objects"].values(), state["random"], *differences.values()])


def write_part(path: Path, part: Part) -> None:
    """Write one file of tensors. It has yet to be synced."""
    files.save_tensors({_key(piece): piece.values for piece in part}, path)


def part_as_bytes(part: Part) -> bytes:
    """What `write_part` would write."""
    return files.tensors_as_bytes({_key(piece): piece.values for piece in part})


def read_part(path: Path, data: bytes | None = None) -> Part:
    """The pieces map the file, so they take memory only as they are read, unless `data` has it."""
    pieces = []
    for key, values in (load_file(path) if data is None else load(data)).items():
        if path.name == _VERSION_1_TENSORS:
            pieces.append(Piece.of(key, values))
        else:
            name, _, start = key.rpartition("@")
            pieces.append(Piece(name, tuple(map(int, filter(None, start.split(",")))), values))
    return pieces


def holds_exactly(path: Path, part: Part) -> bool:
    """Whether the file has these pieces, bit for bit, and nothing else."""
    try:
        stored = load_file(path)
        with safe_open(path, "pt") as file:
            if file.metadata() != files.TENSORS_METADATA:
                return False
    except (OSError, RuntimeError, SafetensorError):
        return False
    return len(stored) == len(part) and all(
        _key(piece) in stored and _same_bits(stored[_key(piece)], piece.values) for piece in part
    )


def checksum(path: Path, *, is_quick: bool = False) -> str:
    """As sha256sum prints it, or else xxh128sum. SHA-256 takes nearly half of a save's CPU time."""
    algorithm: Any = xxhash.xxh3_128 if is_quick else "sha256"
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def write_outline(folder: Path, outline: Outline) -> None:
    """Complete a folder whose files of tensors are on the disk, and return once all of it is."""
    step, metric, tensor_files = outline.step, outline.metric, sorted(outline.checksums)
    quick = {name: each for name, each in outline.checksums.items() if len(each) == _QUICK_DIGITS}
    # Version 3 adds only these and `differences`, which a reader of version 2 would get wrong.
    version = 3 if quick or "differences" in outline.state else 2
    manifest = {"format_version": version, "step": step, "metric": metric, "files": tensor_files}
    # Any reader passes over keys that it does not know, so these need no new version.
    if outline.is_automatic:
        manifest["automatic"] = True
    if not outline.is_finite:
        manifest["finite"] = False
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    (folder / _STATE).write_text(json.dumps(outline.state, allow_nan=False) + "\n")
    texts = [_MANIFEST, _STATE]
    if quick:
        _write_checksums(folder / _QUICK_CHECKSUMS, quick)
        texts.append(_QUICK_CHECKSUMS)
    sums = {name: each for name, each in outline.checksums.items() if name not in quick}
    _write_checksums(folder / _CHECKSUMS, sums | {name: checksum(folder / name) for name in texts})
    for name in (*texts, _CHECKSUMS, "."):
        files.sync(folder / name)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The format version, step, metric and files of tensors, or DamagedError."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise DamagedError(f"{_MANIFEST} is missing or is not JSON") from None
    match manifest:
        case {"format_version": int(version)} if version > VERSION:
            raise InputError(
                f"{folder} has checkpoint format version {version}, but this dpar reads up to "
                f"version {VERSION}. Upgrade dpar."
            )
        case {"format_version": 1, "step": int(), "metric": None | float()}:
            return manifest | {"files": [_VERSION_1_TENSORS]}
        case {
            "format_version": 2 | 3,
            "step": int(),
            "metric": None | float(),
            "files": [*names],
        } if all(_TENSOR_FILE.fullmatch(str(name)) for name in names):
            return manifest
    raise DamagedError(f"{_MANIFEST} lacks a version, step, metric or list of files")


def read_outline(folder: Path) -> Outline:
    """Or DamagedError. The files of tensors have yet to be verified."""
    manifest = read_manifest(folder)
    with _finding_damage():
        recorded = recorded_checksums(folder)
        for name in (_MANIFEST, _STATE):
            _require_checksum(folder / name, recorded.get(name, ""))
        state = json.loads((folder / _STATE).read_bytes())
        _turn_ranks_into_differences(state)
        checksums = {name: recorded.get(name, "") for name in manifest["files"]}
        if manifest["format_version"] == 1:  # Its tags lack the dtype and the shape.
            (folder / _VERSION_1_TENSORS).stat()
            tensors = load_file(folder / _VERSION_1_TENSORS)
            for tag in tags_of(state):
                tag.update(tag_for(tag["tensor"], tensors[tag["tensor"]]))
    return Outline(manifest["step"], manifest["metric"], state, checksums, *kind_of(manifest))


def kind_of(manifest: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the checkpoint is an automatic one, and whether its state is finite."""
    return manifest.get("automatic") is True, manifest.get("finite") is not False


def recorded_checksums(folder: Path) -> dict[str, str]:
    """By the file's name."""
    recorded = _read_checksums(folder / _CHECKSUMS)
    if _QUICK_CHECKSUMS in recorded:
        recorded |= _read_checksums(folder / _QUICK_CHECKSUMS)
    return recorded


def verify_part(path: Path, expected_checksum: str) -> set[str]:
    """The names of the tensors that the file has pieces of, or DamagedError."""
    with _finding_damage():
        _require_checksum(path, expected_checksum)
        return {piece.name for piece in read_part(path)}


def _turn_ranks_into_differences(state: dict[str, Any]) -> None:
    """Versions 1 and 2 may have `ranks`: each rank's own buffers, by object name and key."""
    for rank, buffers in enumerate(state.pop("ranks", [])):
        for place, tensor in buffers["dict"]:
            name, key = place["tuple"]
            keys = [each for each, _ in state["objects"][name]["dict"]]
            differences = state.setdefault("differences", {})
            new = {"rank_0_will_do": True, "tensors": [], "changes": {}}
            entry = differences.setdefault(name, new)
            entry["tensors"] += (tag["tensor"] for tag in tags_in(tensor))
            change = ["dict", keys.index(key), 1], tensor
            entry["changes"].setdefault(str(rank), []).append(list(change))


@contextmanager
def _finding_damage() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(f"{Path(error.filename or 'a file').name} is missing") from None
    except (KeyError, SafetensorError, ValueError) as error:
        raise DamagedError(str(error)) from None


def _write_checksums(path: Path, sums: dict[str, str]) -> None:
    path.write_text("".join(f"{sums[name]}  {name}\n" for name in sorted(sums)))


def _read_checksums(path: Path) -> dict[str, str]:
    lines = path.read_text(errors="replace").splitlines()
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def _require_checksum(path: Path, expected: str) -> None:
    if checksum(path, is_quick=len(expected) == _QUICK_DIGITS) != expected:
        raise DamagedError(f"{path.name} does not match its checksum")


def _key(piece: Piece) -> str:
    return f"{piece.name}@{','.join(map(str, piece.start))}"


def _same_bits(stored: Tensor, live: Tensor) -> bool:
    if (stored.dtype, stored.shape) != (live.dtype, live.shape):
        return False
    words = np.int64 if stored.nbytes % 8 == 0 else np.uint8
    return np.array_equal(bytes_of(stored).view(words), bytes_of(live).view(words))
