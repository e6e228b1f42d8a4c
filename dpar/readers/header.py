"""Whether a row that holds the label's name is a table's header, or one of its samples.

A word above a column of numbers marks a header. Only rows without one need a closer look, as
headers may be numbers too: 0, 1, 2, or years, or wavelengths.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

from dpar.readers.numerals import is_missing, parse_features

Verdict = Literal["header", "data", "either"]


def judge_row(
    row: list[str],
    label: int,
    above: list[list[str]],
    below: list[list[str]],
    recurs: Callable[[int], bool],
) -> Verdict:
    """What `row` is, whose cell at the position `label` equals the `label` option.

    `above` and `below` are rows near it. `recurs` tells whether its cell at a position stands in
    that column of a different row too, anywhere in the file.
    """
    below = [other for other in below if len(other) == len(row) and other != row]
    if not _resembles(row, below or above):
        return "header"
    numbers = {i: value for i, cell in enumerate(row) if (value := _value(cell)) is not None}
    fits = [_fits(row[i], [other[i] for other in below]) for i in numbers]
    steps = [b - a for a, b in pairwise(numbers.values())]
    series = len(steps) > 1 and steps[0] != 0 and len(set(steps)) == 1
    first = next(iter(numbers.values()))

    if label in numbers:
        if words := [i for i, cell in enumerate(row) if i not in numbers and cell]:
            return "data" if any(map(recurs, words)) else "header"
        # A greater number, such as a year, was meant as neither a column's number nor a class.
        if not all(fits) or numbers[label] > max(len(row), 9):
            return "header"
        numbering = first in (0, 1) and (series or steps == [1])
        return "either" if numbering else "data"

    ordered = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    stands_out = 2 * sum(fits) < len(fits) or (ordered and len(numbers) > 5)
    if any(_resembles(other, [row]) for other in above):
        return "either" if (stands_out or series) and not recurs(label) else "data"
    if recurs(label):
        counts = all(step == 1 for step in steps)
        by_pandas = counts and first == 0 and (series or row[label].lower() == "label")
        years = counts and 1800 <= first <= 2100
        return "either" if stands_out or by_pandas or years else "data"
    # What is left may be a first sample that is the only one of its class.
    if not all(fits) or not any(value % 1 for value in numbers.values()):
        return "header"
    return "header" if ordered and (series or stands_out) else "either"


def _resembles(row: list[str], others: list[list[str]]) -> bool:
    """Whether `row` has numbers, in just the columns where most of the `others` have them."""
    others = [other for other in others if len(other) == len(row)]
    if not others or not row[0]:  # An index column has no name.
        return False
    for position, cell in enumerate(row):
        if is_missing(cell):
            continue
        column = [_value(other[position]) for other in others if not is_missing(other[position])]
        if column and (_value(cell) is None) != (2 * column.count(None) > len(column)):
            return False
    return any(_value(cell) is not None for cell in row)


def _fits(cell: str, column: list[str]) -> bool:
    """Whether a number would not stand out in this column."""
    value, values = _value(cell), [v for v in map(_value, column) if v is not None]
    if value is None or not values:
        return True
    if cell.isdecimal() and all("." in other or "," in other for other in column):
        return False
    if value % 1 and len(values) >= 10 and not any(other % 1 for other in values):
        return False
    if 3 * len(set(values)) <= len(values):  # Classes or categories.
        return value in values
    low, high = min(values), max(values)
    margin = max(high - low, abs(low), abs(high))
    return low - margin <= value <= high + margin


def _value(cell: str) -> float | None:
    values = (parse_features([cell], ".")[0], parse_features([cell], ",")[0])
    return next((value for value in values if math.isfinite(value)), None)
