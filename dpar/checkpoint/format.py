"""One checkpoint on disk: a folder of JSON and safetensors, with checksums."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dpar.errors import InputError
from dpar.util import files

VERSION = 1
_MANIFEST, _STATE, _TENSORS = _FILES = ("manifest.json", "state.json", "tensors.safetensors")
_CHECKSUMS = "SHA256SUMS"


class DamagedError(Exception):
    """A checkpoint is incomplete or corrupt. An older one may still be whole."""


class Contents(NamedTuple):
    """A checkpoint in memory."""

    step: int
    metric: float | None
    state: Any  # Encoded: JSON values that name the tensors.
    tensors: dict[str, Tensor]


def write(folder: Path, contents: Contents) -> None:
    """Fill a new folder, and return once all of it is on the disk."""
    folder.mkdir()
    manifest = {"format_version": VERSION, "step": contents.step, "metric": contents.metric}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    (folder / _STATE).write_text(json.dumps(contents.state, allow_nan=False) + "\n")
    files.save_tensors(contents.tensors, folder / _TENSORS)
    (folder / _CHECKSUMS).write_text("".join(_checksum_line(folder / name) for name in _FILES))
    for name in (*_FILES, _CHECKSUMS, "."):
        files.sync(folder / name)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The format version, step and metric, or DamagedError."""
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
            return manifest
    raise DamagedError(f"{_MANIFEST} lacks a version, step or metric")


def read(folder: Path) -> Contents:
    """The checkpoint in `folder` if it matches its checksums, or else DamagedError."""
    manifest = read_manifest(folder)
    try:
        recorded = (folder / _CHECKSUMS).read_text(errors="replace").splitlines()
        for name in _FILES:
            if _checksum_line(folder / name).rstrip() not in recorded:
                raise DamagedError(f"{name} does not match its checksum")
        state = json.loads((folder / _STATE).read_bytes())
        # The loaded tensors may map the file, which pruning will delete.
        tensors = {name: each.clone() for name, each in load_file(folder / _TENSORS).items()}
    except FileNotFoundError as error:
        raise DamagedError(f"{Path(error.filename).name} is missing") from None
    except (SafetensorError, ValueError) as error:
        raise DamagedError(str(error)) from None
    return Contents(manifest["step"], manifest["metric"], state, tensors)


def _checksum_line(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n"
