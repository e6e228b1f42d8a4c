"""What makes a run the same run, so that it can be resumed."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpar import InputError
from dpar.train.best import best_mode_of_metric
from dpar.train.components import attribute_of, sizes_for_model
from dpar.train.config import unsafe_changes
from dpar.train.job import Job
from dpar.train.progress import Progress
from dpar.util.batches import is_map_style
from dpar.util.seeding import random_state_kept

_LABELS_COMPARED = 128


def of(job: Job) -> dict[str, Any]:
    """Stored in each checkpoint. Its "data" is also what dpar.predict reads."""
    data = job.train_data
    if type(data).__module__.startswith("dpar."):
        description = {**data.description, "labels_checksum": _labels_checksum(data)}
    else:
        sizes = sizes_for_model(job.config, data).items()
        description = {key: np.asarray(value).tolist() for key, value in sizes}
        if isinstance(classes := attribute_of(data, "classes"), list | tuple):
            description["classes"] = [str(name) for name in classes]
    for key, part in (("samples", data), ("validation_samples", job.validation_data)):
        description[key] = len(part) if is_map_style(part) else None
    return {"config": job.config.resolved(), "data": description}


def require_same_run(job: Job, current: dict[str, Any], states: dict[str, Any]) -> None:
    """Raise InputError unless a checkpoint's `states` are of the run that `current` describes."""
    config = job.config
    if "run" not in states:
        raise InputError(f"{config.output} was not written by dpar.train; choose another output")
    saved, progress = states["run"], Progress()
    progress.load_state_dict(states["progress"])
    changes = unsafe_changes(saved["config"], config)
    if "metrics" not in states and best_mode_of_metric(job):  # That release did not ask the metric.
        changes = [each for each in changes if not each.startswith("best.mode:")]
    changes += [
        f"the data's {key}"
        for key, value in saved["data"].items()
        if not _same(value, current["data"].get(key))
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
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{config.output} holds a run that cannot be resumed with these changes:{lines}\n"
            "Change them back, or set output to a new folder."
        )


def _labels_checksum(data: Any) -> int:
    """Tells another file of the same name and size from one that was only moved."""
    indices = range(0, len(data), -(-len(data) // _LABELS_COMPARED))
    with random_state_kept():
        labels = np.array([np.asarray(data[index][1]) for index in indices], "<f4")
    return zlib.crc32(labels.tobytes())


def _same(saved: Any, current: Any) -> bool:
    """Statistics of the same data may differ in their last digits on another machine."""
    if isinstance(saved, float) and isinstance(current, float):
        return abs(saved - current) <= 1e-6 * max(abs(saved), 1e-6)
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        return all(_same(saved[key], current.get(key)) for key in saved)
    if isinstance(saved, list) and isinstance(current, list):
        return len(saved) == len(current) and all(map(_same, saved, current))
    return saved == current
