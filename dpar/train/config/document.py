"""YAML text to a tree whose nodes know their line, within fixed limits.

PyYAML parses. The tree is built here from its events, because its own loaders follow YAML 1.1
(`1e-3` is text, `no` is false), accept duplicate keys and put no bound on aliases.
"""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from dpar.train.config.messages import Place, show

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_KEY_CHARACTERS = 1000
MAX_VALUES = 100_000  # with aliases expanded
MAX_CHARACTERS = 4 << 20  # likewise

_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_BASED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NON_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
# What web pages and word processors put in place of a space or a quote.
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000]"
_LOOKALIKE = re.compile(f"^{_ODD_SPACE}|(?<=:){_ODD_SPACE}|{_ODD_SPACE}$|^[\u2018\u201c\u201e]")
_TOO_DEEP = f"a config may be nested at most {MAX_DEPTH} levels deep."
_MERGE = object()
_LONGEST_NUMBER = 100
_STANDARD_TAG = "tag:yaml.org,2002:"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Node:
    value: Any  # a scalar, a list of nodes or a dict of nodes
    place: Place  # of the key, for a value in a mapping
    text: str = ""  # a scalar as it was written

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value


def read_document(path: Path) -> Node:
    place = Place(str(path), path.parent.resolve())
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise place.error(f"cannot read the config: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise place.error(f"a config may have at most {MAX_BYTES:,} bytes. Is this the right file?")
    return parse(_decode(data, place), replace(place, line=1))


def parse(text: str, place: Place) -> Node:
    """Parse one YAML document. Nodes get line numbers if `place` has one."""
    if match := re.search(yaml.reader.Reader.NON_PRINTABLE, text):
        place = _at_line(place, text.count("\n", 0, match.start()))
        raise place.error(f"the character U+{ord(match[0]):04X} is not allowed in a config.")
    try:
        return _TreeBuilder(yaml.parse(text, Loader=_LOADER), place).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, place) from None


def scalar_value(text: str) -> Any:
    """What unquoted text means: YAML 1.2's core schema, plus thousands written as 10_000."""
    if len(text) > _LONGEST_NUMBER:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _BASED_INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NON_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def needs_quotes(text: str) -> bool:
    """Whether this text, written unquoted, would be refused or read as something else."""
    return scalar_value(text) != text or not text.isprintable() or bool(_LOOKALIKE.search(text))


def _decode(data: bytes, place: Place) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise replace(place, line=line).error(
            f"this is not {encoding.upper()} text. Save the config as UTF-8."
        ) from None


def _at_line(place: Place, index: int) -> Place:
    return place if place.line is None else replace(place, line=index + 1)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, place: Place) -> Exception:
    mark, start = error.problem_mark, error.context_mark
    index = mark.line if mark else 0
    message = f"invalid YAML: {error.problem}"
    if start and start.line != index and place.line is not None:
        message += f" ({error.context} that starts on line {start.line + 1})"
    lines = [*text.splitlines(), ""]
    line = lines[min(index, len(lines) - 1)]
    # The parser may notice a line later.
    for suspect in range(max(0, index - 1), min(index + 1, len(lines))):
        if lookalike := _LOOKALIKE.search(lines[suspect]):
            return _lookalike_error(lookalike[0], _at_line(place, suspect))
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a limit of its own
        return _at_line(place, index).error(_TOO_DEEP)
    if line.startswith("```"):
        message += ". Remove the Markdown code fence"
    elif re.match(r" *\t", line):
        message += ". Indent with spaces, not tabs"
    elif "escape" in str(error.problem) or "hexdecimal" in str(error.problem):
        message += ". Put text with backslashes in single quotes"
    elif "mapping values" in str(error.problem):
        message += ". Check the indentation, and quote text that contains ': '"
    return _at_line(place, index).error(message + ".")


def _lookalike_error(character: str, place: Place) -> Exception:
    name = unicodedata.name(character).lower()
    return place.error(f"replace the {name} (U+{ord(character):04X}) with a plain space or quote.")


class _TreeBuilder:
    def __init__(self, events: Iterator[Any], place: Place) -> None:
        self._events = events
        self._place = place
        # Each anchor's node, with the values, characters and depth that an alias of it adds.
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def document(self) -> Node:
        root = Node(None, self._place)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), depth=0)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    raise self._where(event).error("a second YAML document starts here. Keep one.")
        return root

    def _where(self, event: Any) -> Place:
        return _at_line(self._place, event.start_mark.line)

    def _node(self, event: Any, depth: int) -> Node:
        place = self._where(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(f"*{event.anchor} needs a complete &{event.anchor} before it.")
            node, values, characters, height = self._anchors[str(event.anchor)]
            self._count(place, values, characters, depth + height)
            return node

        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = depth
        self._count(place, 1, len(getattr(event, "value", "")), depth)
        tag = (event.tag or "").removeprefix(_STANDARD_TAG)
        if tag not in ("", "!", "str", "int", "float", "bool", "null", "seq", "map"):
            raise place.error(f"the YAML tag {show(tag)} is not supported. Write a plain value.")
        if isinstance(event, yaml.ScalarEvent):
            is_text = tag in ("!", "str") or (not tag and bool(event.style))
            if not is_text and (lookalike := _LOOKALIKE.search(event.value)):
                raise _lookalike_error(lookalike[0], place)
            value = event.value if is_text else scalar_value(event.value)
            if tag == "float" and isinstance(value, int):
                value = float(value)
            node = Node(value, place, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._children()], place)
        else:
            node = Node(self._mapping(depth + 1), place)
        if event.anchor:
            added = self._values - values, self._characters - characters, self._deepest - depth
            self._anchors[event.anchor] = (node, *added)
        self._deepest = max(self._deepest, deepest)
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        for event in self._children():
            key = self._node(event, depth)
            if isinstance(key.value, list | dict):
                raise key.place.error("a key must be a name, not a list or a mapping.")
            if len(key.text) > MAX_KEY_CHARACTERS:
                raise key.place.error(f"a key may have at most {MAX_KEY_CHARACTERS:,} characters.")
            name: Any = key.value if type(key.value) is int else key.text
            if name == "<<" and not getattr(event, "style", None):
                name = _MERGE
            if name in own:
                first = own[name].place.line
                also = f", here and on line {first}" if first else ""
                raise key.place.error(f"the key '{key.text}' appears twice{also}. Keep one.")
            node = replace(self._node(next(self._events), depth), place=key.place)
            if own and type(key.value) in (int, float) and node.value is None and not node.text:
                # {lr: 0,001} is the two entries `lr: 0` and `001`.
                raise key.place.error(
                    f"{key.text} stands alone after a comma. Write numbers without commas."
                )
            own[name] = node
        if (merge := own.pop(_MERGE, None)) is None:
            return own
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise merge.place.error("'<<' takes a mapping, or a list of mappings.")
            for name, node in source.value.items():
                own.setdefault(name, node)
        return own

    def _count(self, place: Place, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise place.error(_TOO_DEEP)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise place.error(
                f"a config may hold at most {MAX_VALUES:,} keys and values and "
                f"{MAX_CHARACTERS:,} characters, with its aliases expanded."
            )
