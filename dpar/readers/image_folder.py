"""A folder of images by class."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

from dpar.readers.dataset import Splits
from dpar.readers.files import reading, require_folder, stray
from dpar.readers.image_tree import read_tree
from dpar.readers.images import Folder, Mode, Store, image_names
from dpar.readers.options import ImageOptions


def read_image_folder(
    *,
    path: Path,
    validation_path: Path | None = None,
    classes: list[str | int] | None = None,
    mode: Mode = "RGB",
    **options: Unpack[ImageOptions],
) -> Splits:
    """A folder with one folder of images for each class."""
    return read_tree("image_folder", scan_folder, path, validation_path, classes, mode, options)


def scan_folder(path: Path) -> tuple[Store, list[str]]:
    """The folder as a store, and the relative paths of all images below it, in name order."""
    require_folder(path)
    store = Folder(path)
    return store, image_names(list(_walk(path, "", ())), store)


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
    """Follows links, except one back to a folder above it."""
    real = folder.resolve()
    if real in ancestors:
        return
    with reading(folder), os.scandir(folder) as entries:
        for entry in entries:
            if stray(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))
            else:
                yield prefix + entry.name
