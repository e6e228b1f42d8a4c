"""NumPy .npy files, memory-mapped."""

from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.lib.format import open_memmap

from dpar import InputError
from dpar.readers.arrays import array_part, load_checked
from dpar.readers.dataset import Part, Splits, assemble
from dpar.readers.files import reading, require_file
from dpar.readers.options import Classes, ImageOptions, Task
from dpar.readers.source import Layout


def read_npy(
    *,
    path: Path,
    labels_path: Path,
    validation_path: Path | None = None,
    validation_labels_path: Path | None = None,
    task: Task = "classification",
    classes: Classes = None,
    layout: Layout | None = None,
    **options: Unpack[ImageOptions],
) -> Splits:
    """One file of inputs and one of labels, with samples along the first axis."""
    if (validation_path is None) != (validation_labels_path is None):
        raise InputError("`validation_path` and `validation_labels_path` go together. Give both.")

    def part(inputs: Path, labels: Path) -> Part:
        load = partial(map_npy, inputs.absolute())
        return array_part(load, str(inputs), map_npy(labels), str(labels), layout, classes)

    train, validation = part(path, labels_path), None
    if validation_path is not None and validation_labels_path is not None:
        validation = part(validation_path, validation_labels_path)
    return assemble("npy", train, validation, options, task=task, classes=classes)


def map_npy(path: Path) -> np.ndarray:
    """The array in a .npy file, memory-mapped and read-only. Nothing is unpickled."""
    require_file(path)
    with reading(path), path.open("rb") as file:
        if file.read(2) == b"PK":
            raise InputError(f"{path} is an .npz archive. Use the npz reader.")
    # A plain view of the map indexes faster than numpy.memmap.
    return np.asarray(load_checked(partial(open_memmap, path, "r"), path))
