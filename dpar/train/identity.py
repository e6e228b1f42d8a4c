"""What makes a run the same run: on every rank, and when it is resumed."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dpar import InputError
from dpar.readers.dataset import LabelledDataset
from dpar.readers.labels import abridged
from dpar.train.best import best_mode_of_metric
from dpar.train.components import attribute_of, sizes_for_model
from dpar.train.config import unsafe_changes
from dpar.train.job import Job
from dpar.train.progress import Progress
from dpar.util.batches import is_map_style

# The keys of the data's description that `checks.data: false` lets differ.
_CONTENTS = {
    "fingerprint": "the contents of the data",
    "validation_fingerprint": "the contents of the validation data",
    "validation_samples": "the number of validation samples",
    "labels_checksum": "the data's labels",
}
_STATISTICS = ("mean", "std")
# How a file happens to be saved, which only dpar.predict needs to know.
_FILE_FORMAT = ("table", "encoding")
# Options that say how a reader is to take a file. What counts is the data that results.
_READING = ("features", "ignore", "keep", "header", "header_row", "encoding")
_RANKS_DIFFER = (
    "Every rank must read the same files, in the same order. The order of a set or of os.listdir() "
    "varies between processes, so write sorted(set(names)) and not list(set(names))."
)


def of(job: Job) -> dict[str, Any]:
    """Stored in each checkpoint. Its "data" is also what dpar.predict reads. Collective."""
    description = job.comm.together("reading the data", lambda: _describe_data(job))
    job.comm.require_same("the data", _facts(description, job.config.checks.data), _RANKS_DIFFER)
    return {"config": job.config.resolved(), "data": description}


def require_same_run(job: Job, current: dict[str, Any], states: dict[str, Any]) -> None:
    """Raise InputError unless a checkpoint's `states` are of the run that `current` describes.

    If they are, the job and `current` take over that run's normalisation.
    """
    config = job.config
    if "run" not in states:
        raise InputError(f"{config.output} was not written by dpar.train; choose another output")
    saved, progress = states["run"], Progress()
    progress.load_state_dict(states["progress"])
    changes = unsafe_changes(saved["config"], config)
    if "metrics" not in states and best_mode_of_metric(job):  # That release did not ask the metric.
        changes = [each for each in changes if not each.startswith("best.mode:")]
    if isinstance(job.train_data, LabelledDataset) and ":" not in config.data.name:
        reading = tuple(f"data.{option}:" for option in _READING)
        changes = [each for each in changes if not each.startswith(reading)]
    changed = _changed_keys(job, saved["data"], current["data"])
    contents = [key for key in changed if key in (*_CONTENTS, *_STATISTICS)]
    changes += [
        f"the data's {key}: {_show(saved['data'][key])} -> {_show(current['data'].get(key))}"
        for key in changed
        if key not in contents
    ]
    weights = saved["config"].get("init_weights")
    if config.init_weights and config.init_weights.name != Path(weights or "").name:
        changes.append(f"init_weights: {weights} -> {config.init_weights}")
    reached = {"epochs": progress.epoch_of_last_step, "max_steps": progress.step}
    for key, done in reached.items():
        if (getattr(config, key) or done) < done:
            changes.append(f"{key}: {getattr(config, key)}, but the run is past that")
    length = states.get("scheduler", {}).get("total_steps")
    if length not in (None, getattr(job.schedule, "total_steps", length)):
        key = "epochs" if config.max_steps is None else "max_steps"
        changes.append(f"{key}: {type(job.schedule).__name__} ends after {length} steps")
    fix = "Change them back, or set output to a new folder."
    if contents and config.checks.data:
        if not changes:
            fix += " To go on with the changed data, set `checks.data: false`."
        changes += [_CONTENTS.get(key, f"the data's {key}") for key in contents]
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{config.output} holds a run that cannot be resumed with these changes:{lines}\n{fix}"
        )
    if isinstance(job.train_data, LabelledDataset) and "mean" in saved["data"]:
        statistics = {key: saved["data"][key] for key in _STATISTICS}
        current["data"].update(statistics)
        _normalise_with(statistics, job.train_data, job.validation_data)


def _normalise_with(statistics: dict[str, Any], train: LabelledDataset, validation: Any) -> None:
    """The model has learned inputs on this scale, whatever the data measures now."""
    measured, train.transform = train.transform, replace(train.transform, **statistics)
    if isinstance(validation, LabelledDataset) and validation.transform is measured:
        validation.transform = train.transform


def _describe_data(job: Job) -> dict[str, Any]:
    data = job.train_data
    if isinstance(data, LabelledDataset):
        description = dict(data.description)
    else:
        sizes = sizes_for_model(job.config, data).items()
        description = {key: np.asarray(value).tolist() for key, value in sizes}
        if isinstance(classes := attribute_of(data, "classes"), list | tuple):
            description["classes"] = [str(name) for name in classes]
    for key, part in (("samples", data), ("validation_samples", job.validation_data)):
        description[key] = len(part) if is_map_style(part) else None
    return description


def _facts(description: dict[str, Any], with_contents: bool) -> Iterator[str]:
    """What the ranks must agree on. The hashes come last, as they explain the least."""
    skipped = (*_STATISTICS, *_FILE_FORMAT, *(() if with_contents else _CONTENTS))
    for key in sorted(description, key=lambda key: key in _CONTENTS):
        if key == "classes" and description[key]:
            yield from (f"class {i} is {name!r}" for i, name in enumerate(description[key]))
        elif key not in skipped:
            yield f"`{key}` is {description[key]}"


def _changed_keys(job: Job, saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    # A run from before fingerprints has its statistics and some labels to tell its data by.
    skipped = (*_FILE_FORMAT, *(_STATISTICS if "fingerprint" in saved else ()))
    if "labels_checksum" in saved and isinstance(job.train_data, LabelledDataset):
        current = current | {"labels_checksum": _labels_checksum(job.train_data)}
    return [key for key in saved if key not in skipped and not _same(saved[key], current.get(key))]


def _labels_checksum(data: LabelledDataset) -> int:
    targets = data.targets if data.rows is None else data.targets[data.rows]
    return zlib.crc32(np.array(targets[:: -(-len(targets) // 128)], "<f4").tobytes())


def _same(saved: Any, current: Any) -> bool:
    """Statistics of the same data may differ in their last digits on another machine."""
    if isinstance(saved, float) and isinstance(current, float):
        return abs(saved - current) <= 1e-6 * max(abs(saved), 1e-6)
    if isinstance(saved, list) and isinstance(current, list):
        return len(saved) == len(current) and all(map(_same, saved, current))
    return saved == current


def _show(value: Any) -> str:
    return f"[{abridged([str(each) for each in value])}]" if isinstance(value, list) else str(value)
