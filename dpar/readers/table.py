"""The structure of a delimited text file: its delimiter, header and rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice, pairwise, takewhile
from pathlib import Path

from dpar import InputError
from dpar.readers.ambiguity import refuse_as_ambiguous
from dpar.readers.header import may_be_sample
from dpar.readers.labels import abridged
from dpar.readers.numerals import parse_number
from dpar.readers.text import clean, read_lines

Row = tuple[int, list[str]]  # The number that a spreadsheet shows beside it, and its cells.

# The comma comes late: it also stands in the numbers of tables that use another delimiter.
_DELIMITERS = ("\t", ";", "|", ",", " ")
_HEAD_ROWS = 100
_JUDGED_CELLS = 5000  # How much of the table a doubtful header is compared with.
_INDEX_COLUMN = re.compile(r"Unnamed: \d+")  # How pandas saves its index a second time.
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.I)


@dataclass
class Table:
    """A table file whose encoding, delimiter and header are known. `open_table` makes one."""

    path: Path
    encoding: str
    delimiter: str
    columns: list[str]  # Empty names for unnamed columns; "1", "2", ... without a header.
    header_row: int  # 0 without a header.

    def rows(self) -> Iterator[Row]:
        """The data rows, each with one cell a column."""
        width, count, last = len(self.columns), 0, (0, "")
        for number, cells in _records(self.path, self.encoding, self.delimiter, strict=True):
            if number <= self.header_row or self._is_not_data(cells):
                continue
            if len(cells) != width:
                cells = self._fitted(number, cells)
            count, last = count + 1, (number, cells[0].strip())
            yield number, cells
        if not count:
            raise InputError(f"{self.path} has no rows of data. Save it again.")
        if _TOTAL.fullmatch(last[1]) and self._is_only(last):
            raise InputError(f"{self.path}, row {last[0]}: this is a row of totals. Remove it.")

    def is_plain(self, numeric: list[int]) -> bool:
        """Whether a line with numbers at the `numeric` positions is sure to be one row of data.

        Quotes may join lines, and a row of totals or a repeated header may hold numbers too.
        """
        numbered = self.header_row and all(_is_number(self.columns[i]) for i in numeric)
        if numbered or self.delimiter not in "\t;|,":
            return False
        lines = read_lines(self.path, self.encoding)
        return not any('"' in line or _TOTAL.match(line.lstrip()) for line in lines)

    def find(self, names: Sequence[str], fix: str) -> list[int]:
        """The columns' positions. Case counts only where two names need it."""
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        for position, column in enumerate(self.columns):
            exact.setdefault(column, []).append(position)
            folded.setdefault(_fold(column), []).append(position)
        positions = []
        for name in names:
            found = exact.get(clean(name)) or folded.get(_fold(name))
            if not found:
                close = get_close_matches(name, self.columns, n=1)
                raise InputError(
                    f"{self.path} has no column {name!r}"
                    f"{f' (did you mean {close[0]!r}?)' if close else ''}. "
                    f"Its columns are: {abridged(self.columns)}. {fix}"
                )
            if len(found) > 1:
                raise InputError(
                    f"{self.path}, row {self.header_row}: columns {found[0] + 1} and "
                    f"{found[1] + 1} are both named {name!r}. Rename one."
                )
            positions.append(found[0])
        return positions

    def where(self, row: int, position: int) -> str:
        return f"{self.path}, row {row}, column {self.columns[position]!r}"

    def _is_not_data(self, cells: list[str]) -> bool:
        """A comment, or the header again in files that were joined."""
        if cells[0].startswith("# "):
            return not any(map(_is_number, cells[1:])) and len(_trimmed(cells)) < len(self.columns)
        return (
            self.header_row > 0
            and cells[0].strip() == self.columns[0]
            and _names(cells) == self.columns
            and not all(map(_is_number, filter(None, self.columns)))
        )

    def _is_only(self, last: tuple[int, str]) -> bool:
        """Whether no other row starts with the last one's word, as it would for a class."""
        records = _records(self.path, self.encoding, self.delimiter, strict=True)
        return all(cells[0].strip() != last[1] for number, cells in records if number < last[0])

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        width, filled = len(self.columns), len(_trimmed(cells))
        if filled > width:
            raise InputError(
                f"{self.path}, row {number}: there are {filled} values for {width} columns. "
                f"Quote values that hold {self.delimiter!r}, or name every column."
            )
        if len(cells) < width:
            raise InputError(
                f"{self.where(number, len(cells))}: the value is missing, as the row has only "
                f"{len(cells)} of {width} values. Complete the row or remove it."
            )
        return cells[:width]


def open_table(
    path: Path,
    encoding: str,
    delimiter: str | None,
    *,
    header: bool | None,
    expected: Sequence[str],
    header_row: int | None = None,
) -> Table:
    """Find a table's header and, unless it is given, its delimiter.

    The header is at `header_row`, or else is the row with the `expected` names. With
    `header=None`, there may be none.
    """
    if delimiter == "\\t":
        delimiter = "\t"
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"`delimiter` is {delimiter!r}. Give one character, not a quote.")
    heads = {
        mark: _head(path, encoding, mark, header_row or 1) for mark in delimiter or _DELIMITERS
    }
    if header_row is not None:
        heads = {
            mark: head[:1] for mark, head in heads.items() if head and head[0][0] == header_row
        }
        if not heads:
            raise InputError(f"{path} has nothing in row {header_row}. Correct `header_row`.")
    wanted = {_fold(name) for name in expected}
    for mark, head in heads.items() if header is not False and wanted else ():
        # A title may hold a wanted name too, but is narrower than the table.
        width = max(_usual_width(head), 2 if header else 1)
        wide = [(number, names) for number, cells in head if len(names := _names(cells)) >= width]
        if all(map(_is_number, wanted)):  # A sample may hold a few such names by chance.
            wide = [
                (number, names)
                for number, names in wide[:1]
                if header_row or len(wanted) > 3 or _counts_up(names) or _lists(names, expected)
            ]
        for number, names in wide:
            if wanted <= set(map(_fold, names)):
                return Table(path, encoding, mark, names, number)

    mark = next((mark for mark, head in heads.items() if _usual_width(head) > 1), delimiter or ",")
    head = heads.get(mark, [])
    width = _usual_width(head)
    if not width:
        raise InputError(f"{path} holds no table. Save it again as CSV.")
    # A header that is one name short is still the header.
    least = min(width, max(2, width - 1))
    number, names = next((n, _names(cells)) for n, cells in head if len(_trimmed(cells)) >= least)
    table = Table(path, encoding, mark, names, number)
    if header is None:
        header = not any(map(_is_value, names)) or (
            "label" in map(_fold, names) and not _may_be_sample(table, "label")
        )
    if header:
        return table
    return Table(path, encoding, mark, [str(position + 1) for position in range(width)], 0)


def refuse_doubtful_header(table: Table, labels: list[str]) -> None:
    """Refuse a header that may be a sample, one of whose cells happens to equal a label's name."""
    label, row = labels[0], table.header_row
    if _fold(label) not in map(_fold, table.columns):
        return  # Table.find says so.
    is_odd = all(map(_is_number, labels)) and len(labels) <= 3 and not _counts_up(table.columns)
    if not is_odd and not _may_be_sample(table, label):
        return
    above = [
        _names(cells) for n, cells in _head(table.path, table.encoding, table.delimiter) if n < row
    ]
    top = next((names for names in above if len(names) == len(table.columns)), None)
    names_above = top is not None and not any(map(_is_value, top))
    refuse_as_ambiguous(
        f"{table.path}, row {row} has {label!r} in column {_position(table, label) + 1}, but may "
        f"be a sample and not the header. If it is the header, set `header_row: {row}`. If the "
        "file has none, set `header: false` and give `label` as a column number, counted from 1."
        + (f" Or set `label` to one of {abridged(top)}." if top and names_above else "")
    )


def _may_be_sample(table: Table, label: str) -> bool:
    row = table.columns

    def records() -> Iterator[Row]:
        return _records(table.path, table.encoding, table.delimiter, strict=False)

    def recurs(position: int) -> bool:
        return any(
            clean(cells[position]) == row[position] and _names(cells) != row
            for _, cells in records()
            if len(cells) > position
        )

    earlier = takewhile(lambda record: record[0] < table.header_row, records())
    later = (cells for number, cells in records() if number > table.header_row)
    above = [_names(cells) for _, cells in earlier]
    below = [_names(cells) for cells in islice(later, max(10, _JUDGED_CELLS // len(row)))]
    return may_be_sample(row, _position(table, label), above, below, recurs)


def _position(table: Table, label: str) -> int:
    return [_fold(name) for name in table.columns].index(_fold(label))


def _records(path: Path, encoding: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        read_lines(path, encoding), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if cells and (cells[0].strip("\x1a \t\xa0") or "".join(cells).strip("\x1a \t\xa0")):
                yield number, cells
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}, row {number + 1}: {error}. Close each quoted value with a quote just "
                "before the delimiter, and double any quote inside it."
            ) from None


def _head(path: Path, encoding: str, delimiter: str, first_row: int = 1) -> list[Row]:
    records = _records(path, encoding, delimiter, strict=False)
    return list(islice((record for record in records if record[0] >= first_row), _HEAD_ROWS))


def _usual_width(head: list[Row]) -> int:
    """Of the later rows, since titles come first."""
    widths = Counter(len(_trimmed(cells)) for _, cells in head[len(head) // 2 :])
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not clean(cells[end - 1]):
        end -= 1
    return cells[:end]


def _names(cells: list[str]) -> list[str]:
    names = ["" if _INDEX_COLUMN.fullmatch(cell) else clean(cell) for cell in _trimmed(cells)]
    if names:
        names[0] = names[0].removeprefix("# ")  # numpy.savetxt writes its header as a comment.
    return names


def _is_number(cell: str) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def _is_value(cell: str) -> bool:
    return _is_number(cell) or cell.lower() in ("true", "false")


def _counts_up(names: list[str]) -> bool:
    """Whether the numbers among these names run as 0, 1, 2 do, which data seldom does."""
    numbers = [parse_number(name, ".") for name in names if _is_number(name)]
    return all(a is not None and a + 1 == b for a, b in pairwise(numbers))


def _lists(names: list[str], expected: Sequence[str]) -> bool:
    """Whether a row has the `expected` names in that order."""
    return [name for name in names if name in expected] == list(expected)


def _fold(name: str) -> str:
    return " ".join(clean(name).casefold().split())
