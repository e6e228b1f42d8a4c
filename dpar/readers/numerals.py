"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Callable
from typing import Literal

import numpy as np

from dpar.errors import InputError
from dpar.readers.text import clean

Decimal = Literal[".", ","]

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "\\n"}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_LOOKALIKES = str.maketrans("\u2212\u2013\u202f\u2009\u2019", "--  '")


def _pattern(decimal: str, separator: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{separator} ']\d{{3}})+"
    mantissa = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:{mantissa})(?:[eE][+-]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def is_missing(cell: str) -> bool:
    return clean(cell).lower() in _MISSING


def parse_number(cell: str, decimal: Decimal) -> float | None:
    text = clean(cell).translate(_LOOKALIKES)
    if _PATTERNS[decimal].fullmatch(text):
        return float(text.translate(_TO_PYTHON[decimal]))
    return None


def parse_numbers(
    cells: list[str], decimal: Decimal, where: Callable[[int], str], fix: str
) -> np.ndarray:
    """Every cell as float64, or an error for the first that is not a finite float32."""
    values = _parse_plain(cells, decimal)
    if values is None:
        values = np.array([_parse_cell(cell, decimal) for cell in cells], dtype=np.float64)
    usable = np.abs(values) <= np.finfo(np.float32).max
    if usable.all():
        return values
    index = int(usable.argmin())
    cell = cells[index].strip()
    if is_missing(cell):
        problem = f"the value is missing{f' ({cell!r})' if cell else ''}. "
        fix = "Fill it in or remove the row."
    elif not np.isnan(values[index]):
        problem, fix = f"{cell[:60]!r} is not a finite float32. ", "Correct it or remove the row."
    elif parse_number(cell, "," if decimal == "." else ".") is not None:
        problem = f"{cell[:60]!r} does not use {decimal!r} as its decimal mark. "
        fix = "Use one mark in the whole file, or correct `decimal`."
    else:
        problem = f"{cell[:60]!r} is not a number. "
    raise InputError(f"{where(index)}: {problem}{fix}")


def _parse_plain(cells: list[str], decimal: Decimal) -> np.ndarray | None:
    """Ten times faster than `_parse_cell`, for cells that float() reads as a person would."""
    text = "".join(cells)
    if "_" in text or (decimal == "," and "." in text):
        return None
    plain = (cell.replace(",", ".") for cell in cells) if decimal == "," else cells
    try:
        return np.fromiter(map(float, plain), np.float64, len(cells))
    except ValueError:
        return None


def _parse_cell(cell: str, decimal: Decimal) -> float:
    value = parse_number(cell, decimal)
    return _BOOLEANS.get(cell.strip().lower(), np.nan) if value is None else value
