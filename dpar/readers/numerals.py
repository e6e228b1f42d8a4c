"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import math
import re
from typing import Literal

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
    """Whether a cell is empty or holds a word for "no value", such as NA."""
    return clean(cell).lower() in _MISSING


def parse_number(cell: str, decimal: Decimal) -> float | None:
    """The number in a cell, or None. Thousands separators must stand between groups of three."""
    text = clean(cell).translate(_LOOKALIKES)
    if _PATTERNS[decimal].fullmatch(text):
        return float(text.translate(_TO_PYTHON[decimal]))
    return None


def parse_features(cells: list[str], decimal: Decimal) -> list[float]:
    """Numbers as they are, true and false as 1 and 0, and anything else as NaN."""
    # float() is ten times faster than the pattern, but it also reads 1_0 and knows no comma.
    text = "".join(cells)
    if "_" not in text and (decimal == "." or "." not in text):
        plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
        try:
            return list(map(float, plain))
        except ValueError:
            pass
    return [_parse_feature(cell, decimal) for cell in cells]


def why_unusable(cell: str, decimal: Decimal) -> str:
    """The cause and the fix, for a cell that gives no finite float32."""
    cell = cell.strip()
    if is_missing(cell):
        return (
            f"the value is missing{f' ({cell!r})' if cell else ''}. Fill it in or remove the row."
        )
    if not math.isnan(parse_features([cell], decimal)[0]):
        return f"{cell[:60]!r} is not a finite float32. Correct it or remove the row."
    if parse_number(cell, "," if decimal == "." else ".") is not None:
        return (
            f"{cell[:60]!r} does not use {decimal!r} as its decimal mark. "
            "Use one mark in the whole file, or correct `decimal`."
        )
    return (
        f"{cell[:60]!r} is not a number. "
        "Write a plain number, or leave a feature's column out with `ignore`."
    )


def _parse_feature(cell: str, decimal: Decimal) -> float:
    value = parse_number(cell, decimal)
    return _BOOLEANS.get(cell.strip().lower(), math.nan) if value is None else value
