"""A text file with one `path label` a line."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from dpar import InputError
from dpar.readers.dataset import Part, Splits, assemble
from dpar.readers.files import require_folder
from dpar.readers.images import EXTENSIONS, Folder, ImageSource, Mode
from dpar.readers.labels import class_names
from dpar.readers.options import Classes, ImageOptions
from dpar.readers.text import clean, find_encoding, read_lines, refuse_guessed_names
from dpar.readers.written_labels import written_labels

# Paths and labels may both hold spaces, so the path ends at its extension or its closing quote.
_QUOTED = re.compile(r"""(["'])(?P<path>.+?)\1(?P<rest>$|[\s,;|].*)""")
_BY_EXTENSION = re.compile(rf"(?P<path>.+\.(?:{'|'.join(EXTENSIONS)}))(?P<rest>$|[\s,;|].*)", re.I)
_BY_LAST_WORD = re.compile(r"(?P<path>.*[^\s,;|])(?P<rest>[\s,;|]+[^\s,;|]+)")
_SEVERAL_LABELS = re.compile(r"[\t,;|]|^[-+.\d]+ +[-+.\d ]+$")
_MAX_LINE_CHARACTERS = 8192


@dataclass
class ImageList:
    """The entries of a list file: the path, the rest of the line and the line number of each."""

    names: list[str] = field(default_factory=list)
    rests: list[str] = field(default_factory=list)  # What follows each path.
    lines: list[int] = field(default_factory=list)


def read_image_list(
    *,
    path: Path,
    root: Path | None = None,
    validation_path: Path | None = None,
    classes: Classes = None,
    mode: Mode = "RGB",
    encoding: str | None = None,
    **options: Unpack[ImageOptions],
) -> Splits:
    """A list of images, whose paths are relative to `root` or else to the list."""

    def part(file: Path, classes: Classes) -> Part:
        folder, found = root or file.parent, find_encoding(file, encoding)
        listed = scan_list(file, folder, found)

        def where(row: int) -> str:
            return f"{file}, line {listed.lines[row]}"

        cells = [_label(rest, where(row)) for row, rest in enumerate(listed.rests)]
        labels = written_labels(cells, where, classes, ".")
        if isinstance(labels.values, list) and not isinstance(classes, list):
            refuse_guessed_names(file, found, encoding, labels.values)
        source = ImageSource(Folder(folder), listed.names, mode, options.get("resize"))
        return Part(file, source, labels)

    train, validation = part(path, classes), None
    if validation_path is not None:
        validation = part(validation_path, [*class_names(train.labels, classes)])
    return assemble(
        "image_list", train, validation, options, classes=classes, mode=mode, encoding=encoding
    )


def scan_list(path: Path, root: Path, encoding: str) -> ImageList:
    """Read the list at `path`, and check that each image exists under `root`."""
    require_folder(root)
    listed, folder = ImageList(), str(root)
    for number, line in enumerate(read_lines(path, encoding), 1):
        line = line.strip().strip(",;|\x1a").strip()
        if not line:
            continue
        if len(line) > _MAX_LINE_CHARACTERS:
            raise InputError(f"{path}, line {number} is too long. Write one `path label` a line.")
        match = _QUOTED.fullmatch(line) or _BY_EXTENSION.fullmatch(line)
        match = match or _BY_LAST_WORD.fullmatch(line)
        written, rest = (match["path"], match["rest"]) if match else (line, "")
        name = _existing(folder, written)
        if name is None:
            heading = not listed.names and not re.search(r"\.\w{3,4}$|\w[/\\][^\W\d]", written)
            if heading or line.startswith("#"):
                continue
            raise InputError(
                f"{path}, line {number}: there is no image {written!r} in {root}. "
                "Write `path label`; paths start at the list's folder, or at `root` if it is set."
            )
        listed.names.append(name)
        listed.rests.append(rest)
        listed.lines.append(number)
    if not listed.names:
        raise InputError(f"{path} lists no images in {root}. Write one `path label` a line.")
    return listed


def names_an_image(line: str) -> bool:
    """Whether a line starts with the path of an image, which tells a list from a table."""
    return bool(_BY_EXTENSION.fullmatch(re.sub("[\"']", "", line[:_MAX_LINE_CHARACTERS].strip())))


def _existing(folder: str, name: str) -> str | None:
    """The name as the disk spells it: lists come from Windows and macOS too."""
    if os.path.isfile(os.path.join(folder, name)):
        return name
    name = name.replace("\\", "/")
    spellings = (name, clean(name), unicodedata.normalize("NFD", name))
    return next((name for name in spellings if os.path.isfile(os.path.join(folder, name))), None)


def _label(rest: str, where: str) -> str:
    label = rest.strip().lstrip(",;|").strip()
    quoted = _QUOTED.fullmatch(label)
    if quoted and not quoted["rest"].strip(",;|\"' \t"):
        return quoted["path"]
    if quoted or _SEVERAL_LABELS.search(label):
        raise InputError(
            f"{where}: {label[:60]!r} is more than one label. Keep one, or put it in quotes."
        )
    return label
