"""Which differences between two configs make resuming a different run."""

import os
import re
from collections.abc import Iterator
from typing import Any

from dpar.train.config.component import Component
from dpar.train.config.messages import show
from dpar.train.config.schema import Config, Section
from dpar.train.config.secrets import REFERENCE, hidden

HARMLESS_KEYS = frozenset(
    {
        "backend",
        "checkpoint",
        "checks",
        "compile",
        "cuda_graph",
        "device",
        "early_stopping",
        "epochs",
        "eval_every_steps",
        "export",
        "gpus",
        "init_weights",
        "inputs",
        "loader.stream",  # The loader refuses a state of the other kind.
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
    saved = hidden(saved)  # An earlier release stored them.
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
        _change(key, old, new)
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
    elif not _same(old, new):
        yield key, old, new


def _same(old: Any, new: Any) -> bool:
    """But for folders and secrets."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_same(old.get(name, _UNSET), new.get(name, _UNSET)) for name in old | new)
    if _fits(old, new) or _fits(new, old):
        return True
    return bool(_without_folders(old) == _without_folders(new))


def _fits(value: Any, template: Any) -> bool:
    """Whether `template` has references, and some values of theirs would make it `value`."""
    if not isinstance(template, str) or not REFERENCE.search(template):
        return False
    around = REFERENCE.split(_without_folders(template))[::2]
    return bool(re.fullmatch(f"(?s)(.*/)?{'.*'.join(map(re.escape, around))}", str(value)))


def _without_folders(value: Any) -> Any:
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


def _same_builtin(old: Any, new: str) -> bool:
    return isinstance(old, str) and ":" not in new and old.lower() == new.lower()


def _change(key: str, old: Any, new: Any) -> str:
    # What now comes from a variable may have been written out before.
    if set(REFERENCE.findall(str(new))) - set(REFERENCE.findall(str(old))):
        return f"{key}: (something else) -> {_show(new)}"
    return f"{key}: {_show(old)} -> {_show(new)}"


def _show(value: Any) -> str:
    return "(not set)" if value is _UNSET else show(value)
