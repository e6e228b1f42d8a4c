"""Where a setting came from, and the wording of errors about it."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import ErrorDetails

from dpar import InputError
from dpar.train.config.secrets import scrubbed


@dataclass(frozen=True)
class Place:
    """A line of a config file, or an override."""

    source: str
    directory: Path  # relative paths written here start from it
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"

    def at(self, index: int) -> "Place":
        """The line of the same file with this zero-based index. An override has no lines."""
        return self if self.line is None else Place(self.source, self.directory, index + 1)

    def error(self, message: str) -> InputError:
        return InputError(scrubbed(f"{self}: {message}"))


# For configs that were built in Python rather than loaded.
NOWHERE = Place("config", Path())


def show(value: Any) -> str:
    """A value on one short line, as it would be written in a config."""
    text = scrubbed(json.dumps(value, ensure_ascii=False, default=str))
    return text if len(text) <= 120 else text[:117] + "..."


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def suggest(word: str, choices: Iterable[str], noun: str = "keys") -> str:
    """A sentence that offers the closest choice, or lists them all."""
    by_lower = {choice.lower(): choice for choice in choices}
    if re.match(r"\w+[:=]", word) and re.split("[:=]", word)[0] in by_lower:
        return "Write `key: value`, with a space after the colon."
    spelling = word[:100].lower().replace("-", "_")
    initials = "".join(part[:1] for part in spelling.split("_"))
    close = difflib.get_close_matches(spelling, by_lower, n=1, cutoff=0.7)
    close += [choice for choice in by_lower if choice.startswith(f"{spelling}_")]  # without a unit
    if len(initials) > 1 and initials in by_lower:  # learning_rate for lr
        close.append(initials)
    if close:
        return f"Did you mean '{by_lower[close[0]]}'?"
    if not by_lower:
        return f"There are no {noun} here."
    return f"The {noun} are: {', '.join(by_lower.values())}."


def text_hint(value: Any) -> str:
    """How to fix text that was probably meant as something else."""
    if not isinstance(value, str):
        return ""
    if value.lower() in ("none", "nil"):
        return " For no value, write null."
    if re.fullmatch(r"[-+]?\d+(,\d+)+([eE][-+]?\d+)?", value):
        return " Write numbers with a decimal point and no commas."
    if re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", value):
        return " Remove the quotes: they make it text."
    if value.startswith("("):
        return " Write a list in square brackets."
    return ""


def describe(errors: Iterable[ErrorDetails], value: Any) -> str:
    """pydantic's complaints about one value (one for each branch of a union) as a sentence."""
    wishes = dict.fromkeys(_wish(error) for error in errors)
    return f"{' or '.join(wishes)}, not {show(value)}.{text_hint(value)}"


def _wish(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "should hold `key: value` pairs"
    if error["type"] == "missing":
        return "should be a longer list"
    if error["type"] == "tuple_type":
        return "should be a list"
    message = re.sub(r"^(Value error,|Input|String|List|Tuple) ", "", error["msg"])
    return re.sub(r", (unable to|got a) .*| after validation.*", "", message)
