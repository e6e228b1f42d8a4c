"""CSV and TSV tables."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dpar.errors import InputError
from dpar.readers.dataset import Part, Splits, assemble
from dpar.readers.labels import Labels, class_names
from dpar.readers.numerals import Decimal, parse_number, parse_numbers
from dpar.readers.options import Classes, Options, Task
from dpar.readers.source import ArraySource
from dpar.readers.table import Row, Table, open_table
from dpar.readers.text import find_encoding
from dpar.readers.written_labels import written_labels

_CHUNK_CELLS = 50_000
_SAME_COLUMNS = "Give it the columns of the training table."


@dataclass
class _Content:
    row_numbers: np.ndarray
    numbers: np.ndarray
    texts: list[str]


def read_csv(
    *,
    path: Path,
    label: str | int | list[str | int] = "label",
    features: list[str | int] | None = None,
    ignore: list[str | int] | None = None,
    task: Task = "classification",
    classes: Classes = None,
    validation_path: Path | None = None,
    header: bool = True,
    delimiter: str | None = None,
    decimal: Decimal | None = None,
    encoding: str | None = None,
    **options: Unpack[Options],
) -> Splits:
    """A table with one sample a row: numeric features and a label column."""
    targets = [str(name) for name in (label if isinstance(label, list) else [label])]
    if not targets or (len(targets) > 1 and task != "regression"):
        raise InputError("`label` must name one column, or several with `task: regression`.")

    def opened(path: Path) -> Table:
        found = find_encoding(path, encoding)
        return open_table(path, found, delimiter, header=header, expected=targets)

    def part(table: Table, classes: Classes, usual: Decimal | None) -> tuple[Part, Decimal | None]:
        inputs, outputs = table.find(names, _SAME_COLUMNS), table.find(targets, _SAME_COLUMNS)
        mark = decimal or _find_decimal(table, inputs + outputs, usual)
        if task == "regression":
            content = _read(table, inputs + outputs, None, mark)
            values = content.numbers[:, len(inputs) :]
            labels = Labels(values, lambda i: table.where(content.row_numbers[i], outputs[0]))
        else:
            content = _read(table, inputs, outputs[0], mark)
            labels = written_labels(
                content.texts,
                lambda i: table.where(content.row_numbers[i], outputs[0]),
                classes,
                mark or ".",
            )
        source = ArraySource(content.numbers[:, : len(inputs)], str(table.path))
        return Part(table.path, source, labels), mark

    table = opened(path)
    names = _feature_names(table, targets, features, ignore)
    train, mark = part(table, classes, None)
    validation = None
    if validation_path is not None:
        other = opened(validation_path)
        known: Classes = None if task == "regression" else [*class_names(train.labels, classes)]
        validation, _ = part(other, known, mark if other.delimiter == table.delimiter else None)
    saved_as = {"header": header, "delimiter": table.delimiter, "decimal": mark}
    return assemble(
        "csv",
        train,
        validation,
        {**options},
        task=task,
        classes=classes,
        features=names,
        labels=targets,
        table={**saved_as, "encoding": encoding, "width": len(table.columns)},
    )


def load_table_inputs(path: Path, description: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """A table's features for prediction, and their rows' numbers."""
    trained = description.get("table", {})
    names, count = description.get("features", []), prod(description["sample_shape"])
    encoding = find_encoding(path, None, fallback=trained.get("encoding"))
    usual_delimiter = trained.get("delimiter", ",")
    table = open_table(
        path,
        encoding,
        None if usual_delimiter in "\t;|, " else usual_delimiter,
        header=False if trained.get("header") is False else None,
        expected=names,
    )
    width = len(table.columns)
    if names and (table.header_row or (width == trained["width"] and not trained["header"])):
        positions = table.find(names, _SAME_COLUMNS)
    else:
        positions = [i for i, name in enumerate(table.columns) if name.lower() not in ("", "label")]
        if len(positions) != count:
            raise InputError(
                f"{path} has {len(positions)} columns of inputs, but the model takes {count}. "
                "Keep only the inputs, or add a header that names the columns."
            )
    usual = trained.get("decimal") if table.delimiter == usual_delimiter else None
    content = _read(table, positions, None, _find_decimal(table, positions, usual))
    if not table.header_row and width > 2 and np.array_equal(content.numbers[0], np.arange(width)):
        raise InputError(
            f"{path}, row {content.row_numbers[0]}: 0, 1, 2 ... may be a header or a sample. "
            "Give the table a header of names."
        )
    return content.numbers, content.row_numbers


def _feature_names(
    table: Table,
    targets: list[str],
    features: list[str | int] | None,
    ignore: list[str | int] | None,
) -> list[str]:
    fix = "Set `label` to the label's column"
    fix += ", and `header: false` if no row names the columns." if table.header_row else "."
    outputs = set(table.find(targets, fix))
    if features is not None and ignore is not None:
        raise InputError("Give `features` or `ignore`, not both.")
    if features is not None:
        positions = table.find([str(name) for name in features], "Correct `features`.")
        if outputs.intersection(positions):
            raise InputError("`features` includes the label's column. Remove it from the list.")
    else:
        left_out = outputs.union(table.find([str(n) for n in ignore or []], "Correct `ignore`."))
        positions = [i for i, name in enumerate(table.columns) if name and i not in left_out]
        _check_unnamed_columns(table)
    if not positions:
        raise InputError(f"{table.path} has no feature columns. Check `features` and `delimiter`.")
    return [table.columns[position] for position in positions]


def _check_unnamed_columns(table: Table) -> None:
    """Unnamed columns on the left are row numbers. One further in would be a lost feature."""
    first = next(i for i, name in enumerate(table.columns) if name)
    unnamed = [i for i, name in enumerate(table.columns) if not name and i > first]
    for number, cells in table.rows() if unnamed else ():
        for position in unnamed:
            if cells[position].strip():
                raise InputError(
                    f"{table.path}, row {number}: column {position + 1} has a value but no name. "
                    "Name it, or list the columns to use in `features`."
                )


def _chunks(table: Table) -> Iterator[list[Row]]:
    rows = table.rows()
    while chunk := list(islice(rows, max(1, _CHUNK_CELLS // len(table.columns)))):
        yield chunk


def _find_decimal(table: Table, positions: list[int], usual: Decimal | None) -> Decimal | None:
    """The mark of the first number that only one mark explains."""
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


def _read(table: Table, numeric: list[int], text: int | None, decimal: Decimal | None) -> _Content:
    row_numbers, numbers, width = array("q"), array("d"), len(numeric)
    texts: list[str] = []
    distinct: dict[str, str] = {}  # Equal labels share one string.

    def where(index: int) -> str:
        row, column = divmod(len(numbers) + index, width)
        return table.where(row_numbers[row], numeric[column])

    fix = "Write a plain number, or leave a feature's column out with `ignore`."
    for chunk in _chunks(table):
        row_numbers.extend(number for number, _ in chunk)
        cells = [row[position] for _, row in chunk for position in numeric]
        numbers.frombytes(parse_numbers(cells, decimal or ".", where, fix).tobytes())
        if text is not None:
            texts += [distinct.setdefault(row[text], row[text]) for _, row in chunk]
    values = np.frombuffer(numbers, np.float64).reshape(-1, width)
    return _Content(np.frombuffer(row_numbers, np.int64), values, texts)
