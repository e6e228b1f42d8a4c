"""CSV and TSV tables."""

from math import prod
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from dpar import InputError
from dpar.readers.columns import find_decimal, read_columns
from dpar.readers.dataset import Part, Splits, assemble
from dpar.readers.identifiers import refuse_identifiers
from dpar.readers.labels import Labels, class_names
from dpar.readers.numerals import Decimal
from dpar.readers.options import Classes, Options, Task
from dpar.readers.source import ArraySource
from dpar.readers.table import Table, open_table, refuse_doubtful_header
from dpar.readers.text import find_encoding, refuse_guessed_names
from dpar.readers.written_labels import written_labels

_SAME_COLUMNS = "Give it the columns of the training table."


def read_csv(
    *,
    path: Path,
    label: str | int | list[str | int] = "label",
    features: list[str | int] | None = None,
    ignore: list[str | int] | None = None,
    keep: list[str | int] | None = None,
    task: Task = "classification",
    classes: Classes = None,
    validation_path: Path | None = None,
    header: bool = True,
    header_row: int | None = None,
    delimiter: str | None = None,
    decimal: Decimal | None = None,
    encoding: str | None = None,
    **options: Unpack[Options],
) -> Splits:
    """A table with one sample a row: numeric features and a label column."""
    targets = [str(name) for name in (label if isinstance(label, list) else [label])]
    if not targets or (len(targets) > 1 and task != "regression"):
        raise InputError("`label` must name one column, or several with `task: regression`.")
    if header_row is not None and not header:
        raise InputError("`header_row` contradicts `header: false`. Remove one of them.")

    def opened(path: Path, expected: list[str], row: int | None = None) -> Table:
        found = find_encoding(path, encoding)
        return open_table(path, found, delimiter, header=header, expected=expected, header_row=row)

    def part(
        table: Table, classes: Classes, usual: Decimal | None
    ) -> tuple[Part, np.ndarray, Decimal | None]:
        inputs, outputs = table.find(names, _SAME_COLUMNS), table.find(targets, _SAME_COLUMNS)
        mark = decimal or find_decimal(table, inputs + outputs, usual)

        def where(index: int) -> str:
            return table.where(content.row_numbers[index], outputs[0])

        if task == "regression":
            content = read_columns(table, inputs + outputs, None, mark or ".")
            labels = Labels(content.numbers[:, len(inputs) :], where)
        else:
            content = read_columns(table, inputs, outputs[0], mark or ".")
            labels = written_labels(content.texts, where, classes, mark or ".")
            if isinstance(labels.values, list) and not isinstance(classes, list):
                refuse_guessed_names(table.path, table.encoding, encoding, labels.values)
        values = content.numbers[:, : len(inputs)]
        return Part(table.path, ArraySource(values, str(table.path)), labels), values, mark

    table = opened(path, targets, header_row)
    if header and header_row is None:
        refuse_doubtful_header(table, targets)
    names = _feature_names(table, targets, features, ignore)
    kept = [table.columns[i] for i in table.find([str(n) for n in keep or []], "Correct `keep`.")]
    if unused := [name for name in kept if name not in names]:
        raise InputError(f"`keep` lists {unused[0]!r}, which is not a feature. Remove it there.")
    train, values, mark = part(table, classes, None)
    if features is None:
        refuse_identifiers(path, names, values, ignore or [], kept)
    validation = None
    if validation_path is not None:
        # A sample may hold the label's name, but not every name of the training table.
        other = opened(validation_path, names + targets)
        known: Classes = None if task == "regression" else [*class_names(train.labels, classes)]
        validation, _, _ = part(other, known, mark if other.delimiter == table.delimiter else None)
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
    """A table's features and row numbers, for the run whose data `description` describes."""
    trained = description.get("table", {})
    names, count = description.get("features", []), prod(description["sample_shape"])
    encoding = find_encoding(path, trained=trained.get("encoding"))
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
    content = read_columns(table, positions, None, find_decimal(table, positions, usual) or ".")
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
    fix = "Set `label` to the label's column."
    if table.header_row:
        fix += " If the file has no header, set `header: false` and give `label` as a number."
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
