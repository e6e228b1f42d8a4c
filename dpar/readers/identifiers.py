"""Columns that only number or identify a table's rows, which a model should not learn from."""

import json
import re
from collections.abc import Sequence

import numpy as np

from dpar.readers.ambiguity import refuse_as_ambiguous
from dpar.readers.labels import abridged

_HEAD_ROWS = 256
_FEWEST_ROWS = 8  # Fewer numbers may count up by chance.
_MOST_CATEGORIES = 20  # A store_id with so few values is a category.
_THING = (
    "(row|line|record|entry|item|sample|case|obs|observation|instance|serial|seq|s|sl|sr|subject"
    "|patient|participant|person|passenger|customer|client|user|student|employee|member|account"
    "|order|invoice|ticket|transaction|product|image)"
)
# Alone or after a thing only: a heat index and a Reynolds number are measurements.
_NUMBER = "(id|idx|index|no|nr|num|number|code|key)"
_NAME = re.compile(
    rf"(.* )?(id|uid|identifier)|id .*|row|record|serial|{_NUMBER}|(.* )?{_THING}( ?{_NUMBER})+"
)


def refuse_identifiers(
    origin: object,
    names: list[str],
    values: np.ndarray,
    ignore: Sequence[str | int],
    kept: list[str],
) -> None:
    """Refuse all such columns of `values` at once, but those `kept`. `ignore` is the option."""
    found = [name for name, column in zip(names, values.T, strict=True) if _is_id(name, column)]
    if len(found) == len(names):  # With no other feature, a counter is what was meant.
        found = list(filter(_is_id_name, found))
    if not (found := [name for name in found if name not in kept]):
        return
    shown = abridged([repr(name) for name in found])
    subject, them = (
        (f"column {shown} seems", "it") if len(found) == 1 else (f"columns {shown} seem", "them")
    )
    refuse_as_ambiguous(
        f"{origin}: {subject} only to number or identify the rows, which may give the label away. "
        f"Set `ignore: {_in_yaml([*ignore, *found])}` to leave {them} out, or "
        f"`keep: {_in_yaml([*kept, *found])}` to learn from {them}."
    )


def _is_id(name: str, column: np.ndarray) -> bool:
    rows, head = len(column), column[:_HEAD_ROWS]
    if _is_id_name(name):  # It may repeat, as when a patient has several rows.
        return _distinct_integers(column) >= min(0.8 * rows, _MOST_CATEGORIES + 1)
    # The first rows rule out nearly every real feature, so few columns are read in full.
    if rows < _FEWEST_ROWS or _distinct_integers(head) < 0.5 * len(head):
        return False
    return _distinct_integers(column) >= 0.8 * rows and _counts_rows(column)


def _distinct_integers(column: np.ndarray) -> int:
    """How many values differ, or 0 unless all are whole numbers."""
    column = np.sort(column)
    return 1 + int(np.count_nonzero(np.diff(column))) if (column == np.trunc(column)).all() else 0


def _is_id_name(name: str) -> bool:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    # In capitals, NO is a gas.
    return name != "NO" and (name == "#" or bool(_NAME.fullmatch(" ".join(words).lower())))


def _counts_rows(column: np.ndarray) -> bool:
    """Whether the values are a counter, in any order and perhaps with gaps."""
    rows, ordered = len(column), np.sort(column)
    low, high, gaps = ordered[0], ordered[-1], np.diff(ordered)
    span = high - low + 1
    if low in (0, 1) and np.mean(np.abs(np.diff(column)) == 1) >= 0.9:
        return True
    if gaps.min() != 1 or low < 0:  # Repeats, or a grid such as 0, 5, 10.
        return False
    if span == rows and low > 1:
        return rows >= 20 and not 1800 <= low <= high <= 2100  # Those are years.
    # So many measurements in so small a range would have this many pairs of equal values.
    ties = rows**2 / (2 * span)
    return bool(ties >= 6 and span <= 20 * rows and low <= span / 4)


def _in_yaml(names: list[str | int]) -> str:
    return json.dumps(names, ensure_ascii=not "".join(map(str, names)).isprintable())
