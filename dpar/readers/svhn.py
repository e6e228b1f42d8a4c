"""SVHN's cropped digits, in MATLAB files."""

from functools import partial
from math import prod
from pathlib import Path
from typing import Unpack

import numpy as np

from dpar import InputError
from dpar.readers.dataset import Part, Splits, assemble, wants_test_files
from dpar.readers.files import check_array_size, reading, require_file
from dpar.readers.labels import labels_of_files
from dpar.readers.options import ImageOptions
from dpar.readers.source import ArraySource

_NUMBER_TYPES = ("uint", "int", "double", "single")


def read_svhn(*, path: Path, extra: bool = False, **options: Unpack[ImageOptions]) -> Splits:
    """A folder with train_32x32.mat, test_32x32.mat and, if `extra`, extra_32x32.mat."""
    if path.is_file():
        raise InputError(f"{path} is a file. Set `path` to the folder with train_32x32.mat.")
    train = _part([path / f"{name}_32x32.mat" for name in ("train", "extra")[: 1 + extra]])
    test = path / "test_32x32.mat"
    validation = _part([test]) if wants_test_files(options) and test.exists() else None
    return assemble("svhn", train, validation, options, classes=10)


def load_svhn_images(files: list[Path]) -> np.ndarray:
    """The images of all `files`, of shape (samples, 3, 32, 32)."""
    arrays = []
    for file in files:
        x = _variable(file, "X")
        if x.dtype != np.uint8 or x.shape[:3] != (32, 32, 3) or x.ndim > 4:
            raise InputError(
                f"{file}: X is {x.dtype} of shape {x.shape}, not uint8 of shape (32, 32, 3, N). "
                "Download SVHN's cropped digits (format 2)."
            )
        # MATLAB drops the last axis of a single image.
        arrays.append(x.reshape(32, 32, 3, -1, order="F").transpose(3, 2, 0, 1))
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _part(files: list[Path]) -> Part:
    load = partial(load_svhn_images, [file.absolute() for file in files])
    source = ArraySource(load(), str(files[0]), layout="NCHW", reload=load)
    labels = labels_of_files({file: _variable(file, "y").ravel() for file in files})
    labels.values = np.where(np.equal(labels.values, 10), 0, labels.values)  # 10 is the digit 0.
    return Part(files[0], source, labels)


def _variable(path: Path, name: str) -> np.ndarray:
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import MatReadError, matfile_version

    require_file(path)
    with reading(path, MatReadError, ValueError, TypeError, IndexError), path.open("rb") as file:
        if matfile_version(file)[0] == 2:
            raise InputError(
                f"{path} is a MATLAB 7.3 file. Download SVHN's cropped digits (format 2), "
                "or save it with -v7."
            )
        shape, kind = next(((s, k) for n, s, k in whosmat(file) if n == name), ((), ""))
        if not kind.startswith(_NUMBER_TYPES):
            raise InputError(
                f"{path} is truncated or has no numeric array {name}. "
                "Download SVHN's cropped digits (format 2)."
            )
        check_array_size(f"{path}[{name}]", prod(shape) * np.dtype(kind).itemsize)
        return loadmat(file, variable_names=[name])[name]
