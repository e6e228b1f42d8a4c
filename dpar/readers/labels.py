"""Labels as files hold them, turned into class indices or regression targets."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dpar import InputError
from dpar.readers.options import Classes
from dpar.readers.source import require_finite
from dpar.readers.text import clean

MAX_CLASSES = 10_000_000
_WHOLE = re.compile(r"[+-]?[0-9]{1,18}")


@dataclass
class Labels:
    """The labels of a file as it holds them, before they become targets."""

    values: np.ndarray | list[str]  # Numbers, or class names.
    where: Callable[[int], str]  # Names a label's place in its file.


def labels_of_files(labels: dict[Path, np.ndarray]) -> Labels:
    """The labels of several files, end to end."""
    files = list(labels)
    starts = np.cumsum([0, *map(len, labels.values())])

    def where(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return f"{files[index]}, sample {row - starts[index]}"

    return Labels(np.concatenate(list(labels.values())), where)


def regression_targets(labels: Labels) -> np.ndarray:
    """Targets of shape (samples, outputs), the shape of a model's output."""
    values = labels.values
    if isinstance(values, list):
        raise InputError(
            f"{labels.where(0)}: the label {values[0]!r} is text, but regression needs numbers. "
            "Remove `task: regression`, or choose other labels."
        )
    require_finite(values, labels.where)
    return np.array(values, dtype=np.float32).reshape(len(values), -1)


def class_names(labels: Labels, classes: Classes) -> list[str]:
    """The classes in index order: as the option gives them, or as the training labels imply."""
    if classes is not None:
        return _given_names(classes)
    if isinstance(labels.values, list):
        return _text_names(labels)
    values = _whole_numbers(labels)
    fix = "Correct it, or set `classes` to the number of classes or the list of labels."
    if values.min() < 0:
        row = int(values.argmin())
        raise InputError(f"{labels.where(row)}: the label {values[row]} is out of range. {fix}")
    count, used = int(values.max()) + 1, len(np.unique(values))
    if count > max(10, 2 * used):
        raise InputError(
            f"{labels.where(int(values.argmax()))}: the label {count - 1} looks out of range, as "
            f"only {used} of the classes 0 to {count - 1} occur. {fix} "
            "For a quantity, set `task: regression`."
        )
    return [str(index) for index in range(count)]


def class_indices(labels: Labels, names: list[str]) -> np.ndarray:
    """Each label's position in `names`, the classes in index order."""
    values: Sequence[str | int]
    index: dict[str | int, int]
    if isinstance(labels.values, list):
        values, index = labels.values, {name: i for i, name in enumerate(names)}
        known = abridged(names)
    elif all(_WHOLE.fullmatch(name) for name in names):
        values, index = _whole_numbers(labels).tolist(), {int(n): i for i, n in enumerate(names)}
        known = abridged(names)
    else:
        values, index = _whole_numbers(labels).tolist(), {i: i for i in range(len(names))}
        known = f"0 to {len(names) - 1}"
    indices = np.array([index.get(value, -1) for value in values], dtype=np.int64)
    if indices.min() < 0:
        row = int(indices.argmin())
        raise InputError(
            f"{labels.where(row)}: the label {values[row]!r} is out of range: the classes are "
            f"{known}. Correct it, or list every class in `classes`."
        )
    return indices


def abridged(names: Sequence[str]) -> str:
    """Names joined for an error message, without the middle of a long list."""
    shown = [name[:60] for name in names] if len(names) <= 12 else [*names[:8], "...", names[-1]]
    return ", ".join(shown)


def _given_names(classes: int | list[str | int]) -> list[str]:
    count = classes if isinstance(classes, int) else len(classes)
    if not 1 <= count <= MAX_CLASSES:
        raise InputError(f"`classes` gives {count} classes. Give 1 to {MAX_CLASSES}.")
    names = [clean(str(name)) for name in (range(count) if isinstance(classes, int) else classes)]
    name, repeats = Counter(names).most_common(1)[0]
    if repeats > 1:
        raise InputError(f"`classes` lists {name!r} {repeats} times. List each class once.")
    return names


def _text_names(labels: Labels) -> list[str]:
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(labels.values):
        # Single letters are exempt: character sets have both "a" and "A".
        other = spellings.setdefault(name.casefold() if len(name) > 1 else name, name)
        if other != name:
            raise InputError(
                f"{labels.where(list(labels.values).index(name))}: the labels {name!r} and "
                f"{other!r} differ only in case. Use one spelling, or list both in `classes`."
            )
    names = sorted(spellings.values())
    return sorted(names, key=int) if all(_WHOLE.fullmatch(name) for name in names) else names


def _whole_numbers(labels: Labels) -> np.ndarray:
    values = np.asarray(labels.values)
    if values.size == len(values):
        values = values.reshape(-1)
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        return values.argmax(axis=1)
    else:
        raise InputError(
            f"{labels.where(0)}: each label has shape {values.shape[1:]}. Give one class per "
            "sample, or set `task: regression`."
        )
    if values.dtype.kind in "fu":
        require_finite(values, labels.where)
        whole = (values == np.round(values)) & (np.abs(values) < np.float64(2**63))
        if not whole.all():
            row = int(whole.argmin())
            raise InputError(
                f"{labels.where(row)}: the label {values[row]} is not a class index. "
                "Correct it, or set `task: regression` to predict a quantity."
            )
    return values.astype(np.int64)
