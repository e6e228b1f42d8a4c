"""The values in a table's columns."""

import os
import sys
from array import array
from dataclasses import dataclass

import numpy as np

from dpar import InputError
from dpar.readers.numerals import Decimal, parse_features, parse_number, why_unusable
from dpar.readers.table import Table


@dataclass
class Columns:
    """The chosen columns of a table, with one entry for each row of data."""

    row_numbers: np.ndarray  # As an editor shows them.
    numbers: np.ndarray  # float64, of shape (rows, numeric columns).
    texts: list[str]


def read_columns(table: Table, numeric: list[int], text: int | None, decimal: Decimal) -> Columns:
    """The columns at the positions `numeric` as numbers, and the one at `text` as it is written."""
    columns = _read_with_pyarrow(table, numeric, text, decimal)
    columns = columns or _read_by_row(table, numeric, text, decimal)
    limit = np.finfo(np.float32).max
    usable = (-limit <= columns.numbers) & (columns.numbers <= limit)
    if not usable.all():
        index, column = divmod(int(usable.argmin()), len(numeric))
        row, position = columns.row_numbers[index], numeric[column]
        cell = next(cells[position] for number, cells in table.rows() if number == row)
        raise InputError(f"{table.where(row, position)}: {why_unusable(cell, decimal)}")
    return columns


def find_decimal(table: Table, positions: list[int], usual: Decimal | None) -> Decimal | None:
    """The mark of the first number that only one mark explains, or else the `usual` one."""
    doubtful: dict[str, str] = {}
    for number, cells in table.rows():
        text = "".join(cells)
        for position in positions if "." in text or "," in text else ():
            cell = cells[position]
            if "." in cell or "," in cell:
                with_point, with_comma = parse_number(cell, "."), parse_number(cell, ",")
                if (with_point is None) != (with_comma is None):
                    return "," if with_point is None else "."
                if with_point is not None and (mark := "," if "," in cell else ".") not in doubtful:
                    doubtful[mark] = f"{table.where(number, position)}: {cell.strip()!r}"
    if usual or not doubtful:
        return usual
    if "," not in doubtful and table.delimiter != ";":
        return "."
    raise InputError(
        f"{doubtful.get(',') or doubtful['.']} may have a decimal mark or a thousands separator. "
        "Set `decimal` to '.' or ',', or save the table with commas between plain numbers."
    )


def _read_with_pyarrow(
    table: Table, numeric: list[int], text: int | None, decimal: Decimal
) -> Columns | None:
    """None for an untidy table: pyarrow knows no comments, uneven rows or grouped digits."""
    if not table.is_plain(numeric):
        return None
    import pyarrow as pa
    from pyarrow import csv

    names = [str(position) for position in range(len(table.columns))]
    types = [(names[position], "float64") for position in numeric]
    types += [] if text is None else [(names[text], "string")]
    # It reads many blocks ahead, so small blocks save memory.
    read = csv.ReadOptions(use_threads=False, block_size=2**18, encoding=table.encoding)
    read.skip_rows, read.column_names = table.header_row, names
    parse = csv.ParseOptions(delimiter=table.delimiter, ignore_empty_lines=False)
    convert = csv.ConvertOptions(column_types=types, decimal_point=decimal, null_values=[])
    convert.include_columns = [name for name, _ in types]
    numbers, texts = array("d"), list[str]()
    try:
        file = pa.OSFile(os.fsencode(table.path))
        for batch in csv.open_csv(file, read, parse, convert, pa.system_memory_pool()):
            numbers.frombytes(np.column_stack(batch.columns[: len(numeric)]).tobytes())
            if text is not None:
                texts += map(sys.intern, batch[names[text]].to_pylist())
    except (pa.ArrowException, OSError):
        return None
    values = np.asarray(numbers).reshape(-1, len(numeric))
    row_numbers = table.header_row + 1 + np.arange(len(values))
    return Columns(row_numbers, values, texts) if numbers else None


def _read_by_row(table: Table, numeric: list[int], text: int | None, decimal: Decimal) -> Columns:
    row_numbers, numbers, texts = array("q"), array("d"), []
    for number, cells in table.rows():
        row_numbers.append(number)
        numbers.fromlist(parse_features([cells[position] for position in numeric], decimal))
        if text is not None:
            texts.append(sys.intern(cells[text]))  # Equal labels share one string.
    return Columns(np.asarray(row_numbers), np.asarray(numbers).reshape(-1, len(numeric)), texts)
