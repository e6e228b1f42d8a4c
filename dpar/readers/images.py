"""Image files, decoded when a sample is asked for."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, Protocol

import numpy as np

from dpar import InputError
from dpar.readers.files import MAX_IMAGE_PIXELS, reading, stray
from dpar.readers.fingerprints import evenly_spaced
from dpar.readers.options import Size
from dpar.readers.source import Layout
from dpar.readers.transform import height_and_width

if TYPE_CHECKING:
    from PIL.Image import Image

Mode = Literal["RGB", "L"]

EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff"),
    *("webp", "avif", "ppm", "pgm", "pbm", "pnm"),
)
_UNREADABLE_EXTENSIONS = ("heic", "heif", "jxl", "jp2", "svg", "psd", "dcm", "dng", "cr2", "nef")
# Pillow knows more, but some of them start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_SIZE_PROBES = 32
# Asking the disk about each of a million files would delay every start.
_HASHED_SIZES, _HASHED_FILES, _HASHED_FILE_BYTES = 2000, 128, 2**18


class Store(Protocol):
    """Holds image files under names."""

    def open(self, name: str) -> IO[bytes]: ...

    def where(self, name: str) -> str: ...

    def content(self, names: list[str]) -> Iterator[bytes]:
        """Buffers to hash, which tell as much of these files as is cheap to learn."""


class Folder:
    """A store of the image files below a folder on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def where(self, name: str) -> str:
        return str(self.path / name)

    def content(self, names: list[str]) -> Iterator[bytes]:
        for name in evenly_spaced(names, _HASHED_SIZES):
            with reading(file := os.path.join(self.path, name)):
                yield os.path.getsize(file).to_bytes(8, "little")
        for name in evenly_spaced(names, _HASHED_FILES):
            with reading(self.where(name)), self.open(name) as image:
                yield image.read(_HASHED_FILE_BYTES)


class ImageSource:
    """Images brought to `size`. Without one, they must all have the first image's size."""

    divisor = 255.0
    layout: Layout = "NCHW"

    def __init__(self, store: Store, names: list[str], mode: Mode, size: Size) -> None:
        self.store, self.names, self.mode = store, names, mode
        self._resize = height_and_width("resize", size)
        self.shape: tuple[int, ...] = self._decode(names[0]).shape
        if self._resize is None:
            # Most sets of mixed sizes are then refused before training starts.
            self.take(np.arange(0, len(names), -(-len(names) // _SIZE_PROBES)))

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray) -> np.ndarray:
        samples = np.empty((len(rows), *self.shape), np.uint8)
        for sample, row in zip(samples, rows, strict=True):
            pixels = self._decode(self.names[row])
            if pixels.shape != self.shape:
                raise InputError(
                    f"{self.store.where(self.names[row])} has height and width "
                    f"{list(pixels.shape[1:])}, but {self.names[0]} has {list(self.shape[1:])}. "
                    "Set `resize` to bring all images to one size."
                )
            sample[...] = pixels
        return samples

    def content(self, *, was_measured: bool = False) -> Iterator[bytes]:
        # Without the folder that holds them all, which a list names anew when the data moves.
        first, last = self.names[0], self.names[-1]
        folder = os.path.dirname(first)
        while folder.strip("/") and not last.startswith(f"{folder}/"):
            folder = os.path.dirname(folder)
        names = "\n".join(["", *self.names]).replace(f"\n{folder}/", "\n")
        yield unicodedata.normalize("NFC", names).encode("utf-8", "surrogatepass")
        yield from self.store.content(self.names)

    def _decode(self, name: str) -> np.ndarray:
        from PIL import Image, ImageOps

        where = self.store.where(name)
        # Pillow's decoders raise all of these for damaged files, and zipfile the last.
        with reading(where, ValueError, SyntaxError, TypeError, RuntimeError):
            with self.store.open(name) as file:
                image = _open(file, where)
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
            image = _convert(image, self.mode, where)
            if self._resize:
                image = image.resize((self._resize[1], self._resize[0]), Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def is_image(name: str) -> bool:
    """Whether a file's name has the extension of an image that dpar reads."""
    return name.rpartition(".")[2].lower() in EXTENSIONS and "." in name


def image_names(names: list[str], store: Store) -> list[str]:
    """The images among these relative paths, in name order."""
    images = []
    for name in names:
        if any(stray(part) and part not in (".", "..") for part in name.split("/")):
            continue
        if is_image(name):
            images.append(name)
        elif "." in name and name.rpartition(".")[2].lower() in _UNREADABLE_EXTENSIONS:
            raise InputError(
                f"{store.where(name)} is an image in a format that dpar does not read. "
                "Convert it to JPEG or PNG, or remove it."
            )
    if not images:
        raise InputError(
            f"{store.where('')} holds no images. Give files that end in {', '.join(EXTENSIONS)}."
        )
    return sorted(images, key=lambda name: name.split("/"))


def _open(file: IO[bytes], where: str) -> "Image":
    from PIL import Image

    Image.init()
    too_large = f"{where} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Image.UnidentifiedImageError:
        raise InputError(
            f"{where} is truncated or not an image. Replace it with a JPEG or PNG, or remove it."
        ) from None
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise InputError(too_large)
    return image


def _convert(image: "Image", mode: Mode, where: str) -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep pixels at 255.
        deep = np.asarray(image)
        if image.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            raise InputError(
                f"{where} has 32-bit pixels, whose white level is unknown. "
                "Save it with 8 or 16 bits, or use the npy reader."
            )
        image = Image.fromarray(np.round(deep / 257).astype(np.uint8))
    if image.has_transparency_data:
        # Transparent pixels hold arbitrary colours; viewers show white.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
