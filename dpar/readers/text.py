"""Text files in the encodings that people save them in."""

import codecs
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from dpar import InputError
from dpar.readers.ambiguity import refuse_as_ambiguous
from dpar.readers.files import MAX_TEXT_BYTES, check_size, reading, require_file

_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_PACKED_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"\x93NUMPY")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a")) | {0xA0: " "}


def find_encoding(path: Path, given: str | None = None, *, trained: str | None = None) -> str:
    """The encoding to read a file with. A byte-order mark overrules `given`, the user's option.

    `trained` is the training file's encoding, which takes the place of Windows-1252.
    """
    from charset_normalizer import from_bytes

    try:
        "a".encode("utf-8" if given is None else given)
    except (LookupError, ValueError):
        raise InputError(
            f"`encoding` is {given!r}, which is unknown. Give a name such as cp1252."
        ) from None
    require_file(path)
    check_size(path, path.stat().st_size, MAX_TEXT_BYTES, "Split it, or use the npy reader.")
    with reading(path):
        data = path.read_bytes()
    if data.startswith(_PACKED_STARTS):
        raise InputError(f"{path} is not a text file. Unpack it, or export it as CSV.")
    # Only wide encodings write a space or a digit with a NUL byte.
    narrow = ["utf_8", codecs.lookup(trained or "cp1252").name]
    candidates = _WIDE_ENCODINGS if b"\0" in data[:4096] else narrow
    # The library scores text as prose, which a table is not. So no score rejects a file, and
    # valid UTF-8 wins whatever its score.
    matches = from_bytes(
        data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None or (given and not match.bom):
        return given or trained or "UTF-8"  # If it is wrong, read_lines names the line.
    return match.encoding


def refuse_guessed_names(path: Path, found: str, given: str | None, names: Iterable[str]) -> None:
    """Refuse class names that are right only if the encoding that was `found` is the file's own.

    Nearly any file is valid Windows-1252. Its numbers read the same in the other code pages, but
    its accented letters do not.
    """
    is_guessed = found == "cp1252" and given is None
    if is_guessed and (name := next((name for name in names if not name.isascii()), None)):
        refuse_as_ambiguous(
            f"{path} is not UTF-8. Read as Windows-1252, it has the class {name[:60]!r}. If that "
            "is spelled right, set `encoding: cp1252`. If not, set `encoding` to the file's own, "
            "such as cp1250, cp1251 or shift_jis. Or save the file as UTF-8."
        )


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, with their endings."""
    try:
        with reading(path), path.open(encoding=encoding, newline="") as file:
            # Files joined end to end have a byte-order mark in the middle too.
            yield from (line.lstrip("\ufeff") for line in file)
    except UnicodeError:
        readable = path.read_bytes().decode(encoding, "replace").partition("\ufffd")[0]
        line = len(re.findall("\r\n?|\n", readable)) + 1
        raise InputError(
            f"{path}, line {line}: the text is not {encoding}. Save the file as UTF-8, or set "
            "`encoding` to the file's own, such as cp1251 or shift_jis."
        ) from None


def clean(text: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE).strip()
