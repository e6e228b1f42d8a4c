"""CIFAR-10 and CIFAR-100, in their binary version."""

from functools import partial
from pathlib import Path
from typing import Literal, Unpack

import numpy as np

from dpar import InputError
from dpar.readers.dataset import Part, Splits, assemble, wants_test_files
from dpar.readers.files import check_array_size, list_folder, reading, require_file
from dpar.readers.labels import labels_of_files
from dpar.readers.options import Classes, ImageOptions
from dpar.readers.source import ArraySource
from dpar.readers.text import find_encoding, read_lines, refuse_guessed_names

_PIXEL_BYTES = 3 * 32 * 32
_ARCHIVE_FOLDERS = ("cifar-10-batches-bin", "cifar-100-binary")
_PICKLED = {"data_batch_1", "meta", "cifar-10-batches-py", "cifar-100-python"}


def read_cifar(
    *, path: Path, label: Literal["fine", "coarse"] = "fine", **options: Unpack[ImageOptions]
) -> Splits:
    """A folder with data_batch_N.bin and test_batch.bin, or with train.bin and test.bin."""
    folder = _find_folder(path)
    if (folder / "train.bin").exists():
        files, test, label_bytes = [folder / "train.bin"], folder / "test.bin", 2
        column, count = (1, 100) if label == "fine" else (0, 20)
        classes = _class_names(folder / f"{label}_label_names.txt", count)
    elif label == "coarse":
        raise InputError(f"{folder} holds CIFAR-10, which has no coarse labels. Remove `label`.")
    else:
        batches = len(list(folder.glob("data_batch_[1-9].bin")))
        files = [folder / f"data_batch_{number + 1}.bin" for number in range(batches)]
        test, label_bytes, column = folder / "test_batch.bin", 1, 0
        classes = _class_names(folder / "batches.meta.txt", 10)

    def part(files: list[Path]) -> Part:
        load = partial(load_cifar_images, [file.absolute() for file in files], label_bytes)
        source = ArraySource(load(), str(files[0]), layout="NCHW", reload=load)
        labels = {file: np.array(_records(file, label_bytes)[:, column]) for file in files}
        return Part(files[0], source, labels_of_files(labels))

    validation = part([test]) if wants_test_files(options) and test.exists() else None
    return assemble(
        "cifar", part(files), validation, options, classes=classes, label_bytes=label_bytes
    )


def load_cifar_images(files: list[Path], label_bytes: int) -> np.ndarray:
    """The images of all `files`. Each record starts with `label_bytes` bytes of labels."""
    pixels = [_records(file, label_bytes)[:, label_bytes:] for file in files]
    check_array_size(files[0].parent, sum(array.nbytes for array in pixels))
    return np.concatenate(pixels).reshape(-1, 3, 32, 32)


def _records(path: Path, label_bytes: int) -> np.ndarray:
    require_file(path)
    size_bytes, record_bytes = path.stat().st_size, label_bytes + _PIXEL_BYTES
    if size_bytes == 0 or size_bytes % record_bytes:
        raise InputError(
            f"{path} is truncated or not a CIFAR batch: its {size_bytes} bytes are not whole "
            f"records of {record_bytes}. Download the binary version again."
        )
    with reading(path):
        return np.asarray(np.memmap(path, np.uint8, "r")).reshape(-1, record_bytes)


def _find_folder(path: Path) -> Path:
    names = {entry.name for entry in list_folder(path)}
    if names & {"train.bin", "data_batch_1.bin"}:
        return path
    inner = [name for name in _ARCHIVE_FOLDERS if name in names]
    if len(inner) == 1:
        return _find_folder(path / inner[0])
    if names & _PICKLED and not inner:
        raise InputError(
            f"{path} holds CIFAR's Python version, whose pickles can run code when loaded. "
            "Download the binary version."
        )
    raise InputError(
        f"{path} has neither data_batch_1.bin nor train.bin. Unpack CIFAR's binary version, and "
        "set `path` to the folder with the .bin files."
    )


def _class_names(path: Path, count: int) -> Classes:
    if not path.exists():
        return count
    encoding = find_encoding(path)
    names = [line.strip() for line in read_lines(path, encoding) if line.strip()]
    refuse_guessed_names(path, encoding, None, names)
    if len(names) != count:
        raise InputError(f"{path} names {len(names)} classes, not {count}. Download it again.")
    return [*names]
