"""A zip archive of images by class, read in place."""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Unpack

from dpar import InputError
from dpar.readers.dataset import Splits
from dpar.readers.files import MAX_IMAGE_BYTES, check_size, reading, require_file
from dpar.readers.image_tree import read_tree
from dpar.readers.images import Mode, Store, image_names
from dpar.readers.options import ImageOptions

_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800


def read_image_zip(
    *,
    path: Path,
    validation_path: Path | None = None,
    classes: list[str | int] | None = None,
    mode: Mode = "RGB",
    **options: Unpack[ImageOptions],
) -> Splits:
    """A zip archive with one folder of images for each class."""
    return read_tree("image_zip", scan_zip, path, validation_path, classes, mode, options)


def scan_zip(path: Path) -> tuple[Store, list[str]]:
    """The archive as a store, and the paths of all images inside it, in name order."""
    require_file(path)
    archive = _Archive(path)
    members = archive.opened()[1]
    names = image_names(list(members), archive)
    for name in names:
        if members[name].flag_bits & _ENCRYPTED_FLAG:
            raise InputError(f"{archive.where(name)} is encrypted. Zip it without a password.")
        check_size(archive.where(name), members[name].file_size, MAX_IMAGE_BYTES, "Scale it down.")
    return archive, names


class _Archive:
    """Each process opens its own handle: forked ones would share a file position."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._opened: dict[int, tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]] = {}

    def opened(self) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
        process = os.getpid()
        if process not in self._opened:
            with reading(self.path, ValueError, NotImplementedError):
                file = zipfile.ZipFile(self.path)
            self._opened = {process: (file, {_name(member): member for member in file.infolist()})}
        return self._opened[process]

    def open(self, name: str) -> IO[bytes]:
        file, members = self.opened()
        with file.open(members[name]) as member:
            return io.BytesIO(member.read(members[name].file_size))

    def where(self, name: str) -> str:
        return f"{self.path}/{name}".rstrip("/")

    def content(self, names: list[str]) -> Iterator[bytes]:
        members = self.opened()[1]  # The archive's index has a checksum of each file.
        yield b"".join(members[name].CRC.to_bytes(4, "little") for name in names)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}}


def _name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        # macOS and Linux write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/").removeprefix("./").lstrip("/")
