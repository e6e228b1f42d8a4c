"""NumPy .npz archives."""

import zipfile
from functools import partial
from pathlib import Path
from typing import NoReturn, Unpack

import numpy as np
from numpy.lib.format import read_array

from dpar import InputError
from dpar.readers.arrays import array_part, load_checked
from dpar.readers.dataset import Part, Splits, assemble, wants_test_files
from dpar.readers.files import check_array_size, reading, require_file
from dpar.readers.labels import abridged
from dpar.readers.options import Classes, ImageOptions, Task
from dpar.readers.source import Layout

_INPUTS = ("x", "inputs", "images", "features", "data")
_LABELS = ("y", "labels", "label", "targets", "target")
_TRAIN = ("", "train")
_HELD_OUT = ("val", "valid", "validation", "test")


def read_npz(
    *,
    path: Path,
    inputs_key: str | None = None,
    labels_key: str | None = None,
    validation_path: Path | None = None,
    validation_inputs_key: str | None = None,
    validation_labels_key: str | None = None,
    task: Task = "classification",
    classes: Classes = None,
    layout: Layout | None = None,
    **options: Unpack[ImageOptions],
) -> Splits:
    """An archive with arrays of inputs and labels, and perhaps a validation pair."""

    def part(file: Path, x: str, y: str) -> Part:
        load, labels = partial(load_npz, file.absolute(), x), load_npz(file, y)
        return array_part(load, f"{file}[{x}]", labels, f"{file}[{y}]", layout, classes)

    x = inputs_key or _find_key(path, _INPUTS, _TRAIN) or _ask(path, "inputs_key")
    y = labels_key or _find_key(path, _LABELS, _TRAIN) or _ask(path, "labels_key")
    train, validation = part(path, x, y), None
    file = validation_path or path
    usual_x, usual_y = _validation_pair(file, (x, y) if validation_path else None)
    if validation_path or validation_inputs_key or validation_labels_key:
        other_x = validation_inputs_key or usual_x or _ask(file, "validation_inputs_key")
        other_y = validation_labels_key or usual_y or _ask(file, "validation_labels_key")
        validation = part(file, other_x, other_y)
    elif usual_x and usual_y and wants_test_files(options) and (x, y) == _find_pair(path, _TRAIN):
        validation = part(file, usual_x, usual_y)
    return assemble("npz", train, validation, options, task=task, classes=classes, inputs_key=x)


def load_npz(path: Path, key: str) -> np.ndarray:
    """The array named `key` in an .npz archive. Nothing is unpickled."""
    keys, origin = _keys(path), f"{path}[{key}]"
    if key not in keys:
        raise InputError(f"{path} has no array {key!r}. Name one of: {abridged(keys)}.")
    with reading(origin, ValueError, RuntimeError, MemoryError), zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy")
        check_array_size(origin, member.file_size)
        with archive.open(member) as file:
            return load_checked(partial(read_array, file, allow_pickle=False), origin)


def prediction_key(path: Path, trained_key: str | None) -> str:
    """The array to predict from: the only one, else `trained_key`, else one named as inputs."""
    keys = _keys(path)
    key = keys[0] if len(keys) == 1 else trained_key if trained_key in keys else None
    key = key or _find_key(path, _INPUTS, (*_TRAIN, *_HELD_OUT))
    if key is None:
        raise InputError(f"{path} holds the arrays {abridged(keys)}. Save the inputs as `x`.")
    return key


def _keys(path: Path) -> list[str]:
    require_file(path)
    with reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _find_key(path: Path, words: tuple[str, ...], splits: tuple[str, ...]) -> str | None:
    """The one key such as x, X_train or train_images, in the first split that has any."""
    keys = _keys(path)
    for split in splits:
        names = {name.strip("_") for w in words for name in (f"{w}_{split}", f"{split}_{w}")}
        if found := [key for key in keys if key.lower() in names]:
            return found[0] if len(found) == 1 else None
    return None


def _find_pair(path: Path, splits: tuple[str, ...]) -> tuple[str | None, str | None]:
    return _find_key(path, _INPUTS, splits), _find_key(path, _LABELS, splits)


def _validation_pair(path: Path, trained: tuple[str, str] | None) -> tuple[str | None, str | None]:
    """Both arrays come from one split. A file of its own may also use the `trained` keys."""
    for split in _HELD_OUT:
        if all(pair := _find_pair(path, (split,))):
            return pair
    if trained is None:
        return None, None
    return trained if set(trained) <= set(_keys(path)) else _find_pair(path, ("",))


def _ask(path: Path, option: str) -> NoReturn:
    raise InputError(
        f"{path} holds the arrays {abridged(_keys(path))}. Set `{option}` to one of them."
    )
