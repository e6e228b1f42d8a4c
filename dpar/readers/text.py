"""Text files in the encodings that people save them in."""

import codecs
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from dpar.errors import InputError
from dpar.readers.files import MAX_TEXT_BYTES, check_size, reading, require_file

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, which it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"\x93NUMPY")
# Other scripts give runs of high bytes, and UTF-8 gives a lead byte and a continuation.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff][\x80-\xff]{2}|[\xc2-\xdf][\x80-\xbf]|[\x81-\x83\x86-\x90]")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a")) | {0xA0: " "}
_READ_BYTES = 2**20


def find_encoding(path: Path, given: str | None, *, fallback: str | None = None) -> str:
    """A byte-order mark decides, then `given`; `fallback` serves a file that is not UTF-8."""
    require_file(path)
    check_size(path, path.stat().st_size, MAX_TEXT_BYTES, "Split it, or use the npy reader.")
    with reading(path), path.open("rb") as file:
        head = file.read(4096)
    if given is not None:
        try:
            "a".encode(given)
        except (LookupError, ValueError):
            raise InputError(
                f"`encoding` is {given!r}, which is unknown. Give a name such as cp1252."
            ) from None
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    binary = head.startswith(_BINARY_STARTS)
    if given is not None and not binary:
        return given
    if binary or b"\0" in head:
        for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
            if not binary and b"\0\0\0" not in head and high_bytes.count(0) > len(head) // 4:
                return encoding
        raise InputError(
            f"{path} is not a text file: it is packed or holds NUL bytes. Unpack it, or export "
            "it from the spreadsheet as CSV."
        )
    line = _first_undecodable_line(path, "utf-8")
    if line is None:
        return "utf-8"
    if fallback is not None:
        return fallback
    if _first_undecodable_line(path, "cp1252") or any(map(_NOT_WESTERN.search, _pieces(path))):
        raise InputError(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8, or set "
            "`encoding` (as cp1250, cp1251, shift_jis or gb18030)."
        )
    warnings.warn(
        f"{path} is not UTF-8: reading it as Windows-1252. Set `encoding` to confirm or change it.",
        stacklevel=1,
    )
    return "cp1252"


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with reading(path), path.open(encoding=encoding, newline="") as file:
            # Files joined end to end have a byte-order mark in the middle too.
            yield from (line.lstrip("\ufeff") for line in file)
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: the text is not {encoding}. "
            "Save the file as UTF-8, or correct `encoding`."
        ) from None


def clean(text: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE).strip()


def _pieces(path: Path) -> Iterator[bytes]:
    with reading(path), path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            yield piece


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for piece in _pieces(path):
            line += decoder.decode(piece).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None
