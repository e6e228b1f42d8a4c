"""Which differences between two configs make resuming a different run."""

import os
from collections.abc import Iterator
from typing import Any

from dpar.train.config.component import Component
from dpar.train.config.messages import show
from dpar.train.config.schema import Config, Section

HARMLESS_KEYS = frozenset(
    {
        "backend",
        "checkpoint",
        "checks",
        "compile",
        "device",
        "early_stopping",
        "epochs",
        "eval_every_steps",
        "export",
        "gpus",
        "init_weights",
        "inputs",
        "loader.workers",
        "max_steps",
        "output",
        "progress_timeout_s",
        "report",
        "shard",
        "timeout_s",
    }
)
_UNSET = object()


def unsafe_changes(saved: dict[str, Any], config: Config) -> list[str]:
    """Lines such as "optimizer.lr: 0.001 -> 0.01". `saved` is an earlier `resolved()`."""
    # A key that the saved run did not have yet counts as its default.
    defaults = Config.model_construct().resolved()
    before = defaults | saved
    for key, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            before[key] = defaults[key] | (saved.get(key) or {})
    names = {f"{key}.name" for key, value in config if isinstance(value, Component)}
    names |= {f"metrics.{metric}.name" for metric in config.metrics or {}}
    names |= {"loader.sampler.name", "loader.batch_sampler.name"}
    return [
        f"{key}: {_show(old)} -> {_show(new)}"
        for key, old, new in _differences("", before, config.resolved())
        if not (key in names and _same_builtin(old, new))
    ]


def _differences(key: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if key in HARMLESS_KEYS:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in new | old:
            child = f"{key}.{name}" if key else name
            yield from _differences(child, old.get(name, _UNSET), new.get(name, _UNSET))
    elif _without_folders(old) != _without_folders(new):
        yield key, old, new


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, str) and os.path.isabs(value):
        return os.path.basename(value)
    return value


def _same_builtin(old: Any, new: str) -> bool:
    return isinstance(old, str) and ":" not in new and old.lower() == new.lower()


def _show(value: Any) -> str:
    return "(not set)" if value is _UNSET else show(value)
