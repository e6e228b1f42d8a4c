"""The data set that every reader returns, and its assembly from samples and labels."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dpar import InputError
from dpar.readers.fingerprints import array_content, fingerprint
from dpar.readers.labels import Labels, class_indices, class_names, regression_targets
from dpar.readers.options import Classes, ImageOptions, Task
from dpar.readers.source import ArraySource, Source
from dpar.readers.split import split_rows
from dpar.readers.transform import Transform, plan_transform


@dataclass
class Part:
    """The samples and labels of one file or folder, which `origin` names in errors."""

    origin: object
    source: Source
    labels: Labels

    def __post_init__(self) -> None:
        if len(self.source) != len(self.labels.values):
            raise InputError(
                f"{self.origin} has {len(self.source)} samples but {len(self.labels.values)} "
                "labels. Give one label for each sample."
            )


@dataclass(eq=False, repr=False)
class LabelledDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Preprocessed (input, target) pairs. A run stores `description` as its data.json."""

    source: Source
    targets: np.ndarray  # One for each sample of the source.
    rows: np.ndarray | None  # The source's samples that belong to this set; None for all.
    transform: Transform
    description: dict[str, Any]
    augment: bool = False

    def __len__(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        x, y = self._take(np.array([index]))
        return x[0], y[0]

    @property
    def take_batch(self) -> Callable[[np.ndarray], list[torch.Tensor]] | None:
        """Indices to the collated batch, where samples are neither random nor decoded singly."""
        return self._take if isinstance(self.source, ArraySource) and not self.augment else None

    def _take(self, indices: np.ndarray) -> list[torch.Tensor]:
        rows = indices if self.rows is None else self.rows[indices]
        y = torch.from_numpy(self.targets[rows])
        return [self.transform(self.source.take(rows), augment=self.augment), y]


Splits = tuple[LabelledDataset, LabelledDataset | None]


def assemble(
    reader: str,
    train: Part,
    validation: Part | None,
    options: ImageOptions,
    *,
    task: Task = "classification",
    classes: Classes = None,
    **details: Any,
) -> Splits:
    """Encode the labels, split, and fit the preprocessing. `details` join the description."""
    if unknown := options.keys() - ImageOptions.__optional_keys__:
        raise InputError(f"The {reader} reader has no option `{min(unknown)}`. Remove it.")
    if task == "regression" and classes is not None:
        raise InputError("`classes` contradicts `task: regression`. Remove one of them.")
    names = None if task == "regression" else class_names(train.labels, classes)
    targets = _targets(train, names)

    rows = held_out = None
    if fraction := options.get("validation_fraction"):
        if validation is not None:
            raise InputError("Give `validation_fraction` or `validation_path`, not both.")
        rows, held_out = split_rows(len(targets), fraction, targets if names else None)
    source = train.source
    transform = plan_transform(source, np.arange(len(source)) if rows is None else rows, options)
    was_measured = transform.mean is not None and options.get("mean") is None
    description = {
        "reader": reader,
        "task": task,
        "input_shape": transform.output_shape(source.shape),
        "outputs": len(names) if names else targets.shape[1],
        "classes": names,
        "sample_shape": list(source.shape),
        "layout": source.layout,
        **asdict(transform),
        **details,
        "fingerprint": fingerprint(
            source.content(was_measured=was_measured), array_content(targets)
        ),
    }
    augment = bool(transform.crop or transform.flip)
    training = LabelledDataset(source, targets, rows, transform, description, augment)
    if validation is None:
        if held_out is None:
            return training, None
        return training, LabelledDataset(source, targets, held_out, transform, description)
    numbered = not isinstance(validation.labels.values, list)
    if names and classes is None and numbered and isinstance(train.labels.values, list):
        # The order of sorted names is ours, so the file's numbers cannot refer to it.
        raise InputError(
            f"{validation.origin} numbers its classes, but {train.origin} names them. "
            "Use names in both, or give their order in `classes`."
        )
    other_targets = _targets(validation, names)
    ours, theirs = _form(train, targets), _form(validation, other_targets)
    if ours != theirs:
        raise InputError(
            f"{validation.origin} has {theirs}, but {train.origin} has {ours}. "
            "Save both in the same form."
        )
    contents = validation.source.content(), array_content(other_targets)
    description["validation_fingerprint"] = fingerprint(*contents)
    return training, LabelledDataset(validation.source, other_targets, None, transform, description)


def wants_test_files(options: ImageOptions) -> bool:
    """A standard set's test files are its validation set, unless the config asks for a split."""
    return options.get("validation_fraction") is None


def _targets(part: Part, names: list[str] | None) -> np.ndarray:
    return regression_targets(part.labels) if names is None else class_indices(part.labels, names)


def _form(part: Part, targets: np.ndarray) -> str:
    kind = "samples" if part.source.divisor == 1 else "8-bit images"
    outputs = f" and {targets.shape[1]} targets" if targets.ndim == 2 else ""
    return f"{kind} of shape {list(part.source.shape)}{outputs}"
