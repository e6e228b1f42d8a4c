"""Labels written in a text file, which may be names or numbers."""

import re
from collections.abc import Callable

import numpy as np

from dpar import InputError
from dpar.readers.labels import Labels
from dpar.readers.numerals import Decimal, is_missing, parse_number
from dpar.readers.options import Classes
from dpar.readers.text import clean

# Money, percentages, and decimals with a unit: as text, each value would become a class.
_QUANTITY = re.compile(
    r"[-+(]?[$€£¥] ?[-+]?\d[\d., ]*\)?|[-+]?\d[\d., ]*[%$€£¥]|[-+]?\d+[.,]\d+ ?[^\W\d]{0,4}"
)
_CONTROL = re.compile(r"[\x00-\x1f]")


def written_labels(
    cells: list[str], where: Callable[[int], str], classes: Classes, decimal: Decimal
) -> Labels:
    """Numbers if every cell is one, else names. What `classes` lists is always a name."""
    listed = {clean(str(name)) for name in classes} if isinstance(classes, list) else set()
    names = {cell: clean(cell) for cell in dict.fromkeys(cells)}
    unlisted = [cell for cell, name in names.items() if name not in listed]

    def refuse(cell: str, problem: str) -> InputError:
        return InputError(f"{where(cells.index(cell))}: {problem}")

    for cell in filter(is_missing, unlisted):
        fix = (
            f" If {names[cell]!r} is a class, list the classes in `classes`." if names[cell] else ""
        )
        raise refuse(cell, f"the label is missing. Fill it in or remove the row.{fix}")
    for cell in unlisted:
        if _CONTROL.search(names[cell]):
            raise refuse(
                cell,
                f"the label {names[cell][:60]!r} holds a line break or another control character. "
                "Remove it, or close the quote that is open.",
            )
    numbers = {cell: parse_number(cell, decimal) for cell in names}
    words = [cell for cell, number in numbers.items() if number is None]
    if unlisted and not words:
        return Labels(np.array([numbers[cell] for cell in cells]), where)
    if not listed:
        for cell in words:
            if _QUANTITY.fullmatch(names[cell]):
                raise refuse(
                    cell,
                    f"the label {names[cell]!r} looks like a quantity. Write plain numbers and set "
                    "`task: regression`, or list the classes in `classes`.",
                )
        if len(words) < len(names):
            numerals = [cell for cell, number in numbers.items() if number is not None]
            mostly_words = 2 * sum(numbers[cell] is None for cell in cells) > len(cells)
            odd, usual = (numerals[0], words[0]) if mostly_words else (words[0], numerals[0])
            raise refuse(
                odd,
                f"the label {names[odd][:60]!r} is unlike others such as {names[usual][:60]!r}. "
                "Use only numbers or only names, or list the classes in `classes`.",
            )
    return Labels([names[cell] for cell in cells], where)
