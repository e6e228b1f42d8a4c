"""Opening users' files: the size limits, and I/O failures as one clear error."""

import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dpar import InputError

MAX_ARRAY_BYTES = 8 * 2**30
MAX_TEXT_BYTES = 2 * 2**30
MAX_IMAGE_BYTES = 2**29
MAX_IMAGE_PIXELS = 150_000_000

_READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def check_size(where: object, size_bytes: int, limit_bytes: int, fix: str) -> None:
    """Refuse a size over the limit, with an error that names `where` and ends in `fix`."""
    if size_bytes > limit_bytes:
        raise InputError(
            f"{where} holds {size_bytes / 2**30:.2f} GiB, over the limit of "
            f"{limit_bytes / 2**30:g} GiB. {fix}"
        )


def check_array_size(where: object, size_bytes: int) -> None:
    """Refuse an array that is too large for every rank to hold in memory."""
    fix = "Save it as .npy files: the npy reader maps them and has no limit."
    check_size(where, size_bytes, MAX_ARRAY_BYTES, fix)


def require_file(path: Path) -> None:
    """Refuse a path that is not an existing file."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give the path of the data file.")


def require_folder(path: Path) -> None:
    """Refuse a path that is not an existing folder."""
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give the path of the folder that holds the data.")


def list_folder(path: Path) -> list[Path]:
    """The folder's entries in name order, without the system's own."""
    require_folder(path)
    with reading(path):
        return [path / name for name in sorted(p.name for p in path.iterdir()) if not stray(name)]


def stray(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave among the data."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


@contextmanager
def reading(where: object, *also: type[Exception]) -> Iterator[None]:
    """Turn a failure to read or decompress, or any of `also`, into an InputError."""
    failures: tuple[type[Exception], ...] = _READ_FAILURES + also
    try:
        yield
    except InputError:
        raise
    except failures as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(
                f"Cannot read {where}: {error.strerror}. Check the path and its permissions."
            ) from None
        raise InputError(
            f"{where} is truncated, damaged or in another format ({error}). "
            "Download or save it again."
        ) from None


def open_decompressed(path: Path) -> io.BufferedReader | gzip.GzipFile:
    """Open a file, gzipped or not. Its content decides, as browsers unpack but keep the .gz."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(path) if gzipped else path.open("rb")
