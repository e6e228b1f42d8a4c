"""Whether a row that holds the label's name is surely a table's header, or may be a sample.

A word above a column of numbers marks a header. Only rows without one need a closer look, as
headers may be numbers too: 0, 1, 2, or years, or wavelengths.
"""

import math
from collections.abc import Callable
from itertools import pairwise

from dpar.readers.numerals import is_missing, parse_features


def may_be_sample(
    row: list[str],
    label: int,
    above: list[list[str]],
    below: list[list[str]],
    recurs: Callable[[int], bool],
) -> bool:
    """Judge `row`, whose cell at the position `label` equals the `label` option.

    `above` and `below` are rows near it. `recurs` tells whether its cell at a position stands in
    that column of a different row too, anywhere in the file.
    """
    below = [other for other in below if len(other) == len(row) and other != row]
    if not _resembles(row, below or above):
        return False
    numbers = {i: value for i, cell in enumerate(row) if (value := _value(cell)) is not None}
    words = [i for i, cell in enumerate(row) if cell and i not in numbers]
    if any(map(recurs, words)):  # Then it is a class or a category, not a name.
        return True
    fits = all(_fits(row[i], [other[i] for other in below]) for i in numbers)
    if label in numbers:
        # A greater number, such as a year, was meant as neither a column's number nor a class.
        return fits and not words and numbers[label] <= max(len(row), 9)
    follows_a_sample = any(_resembles(other, [row]) for other in above)
    return follows_a_sample or (fits and not _are_in_order(list(numbers.values())))


def _are_in_order(numbers: list[float]) -> bool:
    """As columns' names are. A few measurements are often in order by chance."""
    rise = all(a < b for a, b in pairwise(numbers))
    if len(numbers) > 5:
        return rise or all(a > b for a, b in pairwise(numbers))
    return rise and not any(number % 1 for number in numbers)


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
