"""IDX, the format of MNIST and Fashion-MNIST."""

import re
from functools import partial
from math import prod
from pathlib import Path
from typing import Unpack

import numpy as np

from dpar import InputError
from dpar.readers.dataset import Part, Splits, assemble, wants_test_files
from dpar.readers.files import check_array_size, list_folder, open_decompressed, reading
from dpar.readers.labels import Labels
from dpar.readers.options import Classes, ImageOptions
from dpar.readers.source import ArraySource, Layout

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LAYOUTS: dict[int, Layout] = {3: "NHW", 4: "NHWC"}


def read_idx(*, path: Path, classes: Classes = None, **options: Unpack[ImageOptions]) -> Splits:
    """A folder with train-images-idx3-ubyte and its three companions, gzipped or not."""
    train = _part(path, "train")
    has_test = wants_test_files(options) and (
        _matches(path, "t10k", "images") or _matches(path, "t10k", "labels")
    )
    return assemble(
        "idx", train, _part(path, "t10k") if has_test else None, options, classes=classes
    )


def is_idx(path: Path) -> bool:
    """Whether the file, gzipped or not, starts as an IDX file does."""
    with reading(path), open_decompressed(path) as file:
        return _is_magic(file.read(4))


def load_idx(path: Path) -> np.ndarray:
    """The array in one IDX file, gzipped or not."""
    with reading(path), open_decompressed(path) as file:
        magic = file.read(4)
        if not _is_magic(magic) or len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
            raise InputError(f"{path} does not start with an IDX header. Download it again.")
        shape, dtype = np.frombuffer(sizes, ">u4").tolist(), np.dtype(_TYPES[magic[2]])
        size_bytes = prod(shape) * dtype.itemsize
        check_array_size(path, size_bytes)
        data = file.read(size_bytes + 1)
    if len(data) != size_bytes:
        problem = "is truncated" if len(data) < size_bytes else "is too long"
        raise InputError(
            f"{path} {problem}: its header promises {size_bytes} bytes of shape {shape}. "
            "Download it again."
        )
    return np.frombuffer(data, dtype).reshape(shape)


def _is_magic(magic: bytes) -> bool:
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _TYPES and 1 <= magic[3] <= 8


def _matches(folder: Path, split: str, content: str) -> list[Path]:
    # Unpacking tools turn "-idx3" into ".idx3", and some mirrors say "test" for "t10k".
    prefix = "(t10k|test)" if split == "t10k" else split
    pattern = re.compile(rf"(.*[-_])?{prefix}[-_]{content}[-_.]idx\d[-_.]ubyte(\.gz)?", re.I)
    return [file for file in list_folder(folder) if pattern.fullmatch(file.name) and file.is_file()]


def _find(folder: Path, split: str, content: str) -> Path:
    found = _matches(folder, split, content)
    if not found:
        name = f"{split}-{content}-idx{3 if content == 'images' else 1}-ubyte"
        raise InputError(
            f"{folder} has no {name} or {name}.gz. Set `path` to the folder with the IDX files."
        )
    if len({file.name.lower().rpartition(content)[0] for file in found}) > 1:
        raise InputError(
            f"{folder} holds several data sets ({found[0].name}, {found[-1].name}). "
            "Give each its own folder."
        )
    return min(found, key=lambda file: file.suffix.lower() == ".gz")


def _part(folder: Path, split: str) -> Part:
    images_path, labels_path = _find(folder, split, "images"), _find(folder, split, "labels")
    load = partial(load_idx, images_path.absolute())
    images = load()
    layout = _LAYOUTS.get(images.ndim, "raw")
    source = ArraySource(images, str(images_path), layout=layout, reload=load)
    labels = Labels(load_idx(labels_path), lambda row: f"{labels_path}, sample {row}")
    return Part(images_path, source, labels)
