"""The train command's limit on a standstill, before and after it has read its config."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

DEFAULT_S = 1800.0


def of(config: Any) -> float:
    """The default gives way to a longer `timeout_s`, which shows that long waits are expected."""
    if "progress_timeout_s" in config.model_fields_set:
        return config.progress_timeout_s or math.inf
    return max(DEFAULT_S, config.timeout_s)


def before_config(overrides: Sequence[str]) -> float:
    """The default, or what an override sets. Reading the config reports one that is not valid."""
    limit_s = DEFAULT_S
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if key == "progress_timeout_s":
            with suppress(ValueError):
                limit_s = math.inf if text.lower() in ("", "~", "null") else float(text)
    return limit_s if limit_s > 0 else DEFAULT_S
