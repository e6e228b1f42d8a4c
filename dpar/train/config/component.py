"""A named part of a run, such as the model or the optimizer, with its keyword arguments."""

from dataclasses import dataclass, field
from typing import Any

from dpar import InputError
from dpar.train.config.messages import NOWHERE, Place
from dpar.train.config.secrets import hidden


@dataclass(frozen=True)
class Component:
    """`name` is a built-in, `file.py:callable` or `package.module:callable`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    key: str = field(default="", compare=False, repr=False)  # "optimizer", "metrics.top5"
    places: dict[str, Place] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, value: Any) -> "Component":
        """From a name, or a mapping with `name` and the options."""
        if isinstance(value, Component):
            return value
        options = dict(value) if isinstance(value, dict) else {"name": value}
        name = options.pop("name", None)
        if not isinstance(name, str) or not name.strip():
            raise ValueError("should be a name, or a mapping with a `name` and options")
        return cls(name.strip(), {str(key): option for key, option in options.items()})

    def plain(self) -> dict[str, Any]:
        """As it is stored, logged and compared: without its secrets."""
        return {"name": self.name, **hidden(self.options, [self.key])}

    def place(self, option: str | None = None) -> Place:
        return self.places.get(option or "name") or self.places.get("name", NOWHERE)

    def error(self, message: str, option: str | None = None) -> InputError:
        """An error that points at the option's line, or else at the name's."""
        subject = self.key or self.name
        return self.place(option).error(f"{subject}{f'.{option}' if option else ''}: {message}")
