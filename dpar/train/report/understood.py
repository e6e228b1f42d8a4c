"""What `--check` says that it has understood of the data and the run."""

from collections import Counter
from typing import Any

from dpar.readers.dataset import LabelledDataset
from dpar.train.components import attribute_of
from dpar.train.job import Job
from dpar.util.text import listing

_MOST_SHOWN = 30


def understood(job: Job, counts: dict[str, Counter[Any]]) -> list[str]:
    """Lines on the features, the split, the classes in each part of it, and the run's length."""
    data = job.train_data
    lines = _columns(data.description) if isinstance(data, LabelledDataset) else []
    return [*lines, f"split: {_split(job)}", *_classes(job, counts), f"run: {_length(job)}"]


def _columns(description: dict[str, Any]) -> list[str]:
    if "features" not in description:
        return [f"features: values of shape {description['input_shape']}"]
    features, labels = description["features"], description["labels"]
    return [
        f"features ({len(features):,}): {listing(features, _MOST_SHOWN)}",
        f"label: {listing(labels, _MOST_SHOWN)}, for {description['task']}",
    ]


def _split(job: Job) -> str:
    train, validation = job.train_data, job.validation_data
    if validation is None:
        return "none, so nothing is validated"
    if not isinstance(train, LabelledDataset) or not isinstance(validation, LabelledDataset):
        return "as the data function returns it"
    if validation.source is not train.source:
        return f"{len(validation):,} validation samples come from files of their own"
    total = len(train) + len(validation)
    evenly = ", the same share of each class" if train.description["classes"] else ""
    return f"{len(validation):,} of {total:,} samples are held out for validation{evenly}"


def _classes(job: Job, counts: dict[str, Counter[Any]]) -> list[str]:
    if not (counts := {name: each for name, each in counts.items() if each}):
        return []
    names = _class_names(job.train_data)
    classes = sorted({*names, *(label for each in counts.values() for label in each)}, key=_order)
    table = [["", *counts]] + [
        [str(names.get(label, label)), *(f"{each[label]:,}" for each in counts.values())]
        for label in classes[:_MOST_SHOWN]
    ]
    width = max(len(row[0]) for row in table)
    lines = [f"  {name:{width}}" + "".join(f"{n:>12}" for n in cells) for name, *cells in table]
    part, first = next(iter(counts.items()))
    if rest := [first[label] for label in classes[_MOST_SHOWN:]]:
        lines.append(f"  and {len(rest):,} more, with {min(rest):,} to {max(rest):,} each ({part})")
    return [f"classes ({len(classes):,}):", *lines]


def _class_names(data: Any) -> dict[Any, Any]:
    is_read = isinstance(data, LabelledDataset)
    names = data.description["classes"] if is_read else attribute_of(data, "classes")
    return dict(enumerate(names)) if isinstance(names, list | tuple) else {}


def _order(label: Any) -> tuple[bool, Any]:
    return isinstance(label, str), label


def _length(job: Job) -> str:
    config = job.config
    text = f"{job.total_steps:,} steps" if job.total_steps else f"{config.epochs:,} epochs"
    if job.steps_per_epoch:
        text += f", {job.steps_per_epoch:,} to an epoch"
    if job.validation_data is not None or config.best.metric != "val_loss":
        direction = "highest" if config.best.mode == "max" else "lowest"
        text += f"; the best checkpoint has the {direction} {config.best.metric}"
    return text
