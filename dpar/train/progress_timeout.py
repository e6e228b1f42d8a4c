"""The train command's limit on a standstill, until it has read its config."""

import math
from collections.abc import Sequence
from contextlib import suppress

DEFAULT_S = 1800.0


def before_config(overrides: Sequence[str]) -> float:
    """The default, or what an override sets. Reading the config reports one that is not valid."""
    limit_s = DEFAULT_S
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if key == "progress_timeout_s":
            with suppress(ValueError):
                limit_s = math.inf if text.lower() in ("", "~", "null") else float(text)
    return limit_s if limit_s > 0 else DEFAULT_S
