"""ruamel.yaml's parser, with our size limits and with advice added to its syntax errors."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from ruamel.yaml import YAML, AliasEvent, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from dpar import InputError
from dpar.train.config.messages import Place

MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
MAX_CHARACTERS = 4 << 20  # likewise

# What web pages and word processors put in place of a space or a quote.
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000]"
LOOKALIKE = re.compile(f"^{_ODD_SPACE}|(?<=:){_ODD_SPACE}|{_ODD_SPACE}$|^[\u2018\u201c\u201e]")


def compose(text: str, place: Place) -> list[tuple[Place, Any]]:
    """Where each document of `text` starts, and its root node. No tag constructs an object."""
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Composer = _TabScanner, partial(_LimitedComposer, place)
    try:
        return list(yaml.compose_all(text))
    except ReaderError as error:
        place = place.at(text.count("\n", 0, error.position))
        message = f"the character U+{error.character:04X} is not allowed in a config."
        raise place.error(message) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, place) from None
    except InputError:
        raise
    except (AssertionError, OverflowError, ValueError) as error:  # %YAML 1.3, or "\UFFFFFFFF"
        raise place.at(yaml.reader.line).error(f"invalid YAML: {error}.") from None


def refuse_lookalikes(text: str, place: Place) -> None:
    """Raise if `text` has a typographic space or quote where a plain one was surely meant."""
    if match := LOOKALIKE.search(text):
        character = f"{unicodedata.name(match[0]).lower()} (U+{ord(match[0]):04X})"
        raise place.error(f"replace the {character} with a plain space or quote.") from None


def _syntax_error(error: MarkedYAMLError, text: str, place: Place) -> InputError:
    index, start = (error.problem_mark or error.context_mark).line, error.context_mark
    # A password that starts with ! reads as a tag.
    message = re.sub(r" '!.+'", "", f"invalid YAML: {error.problem or error.context}")
    if start and start.line != index and place.line is not None:
        message += f" ({error.context} that starts on line {start.line + 1})"
    lines = dict(enumerate(text.splitlines()))
    for suspect in (index - 1, index):  # the parser may notice a line later
        refuse_lookalikes(lines.get(suspect, ""), place.at(suspect))
    if lines.get(index, "").startswith("```"):
        message += ". Remove the Markdown code fence"
    elif re.match(r" *\t", lines.get(index, "")):
        message += ". Indent with spaces, not tabs"
    elif "${env:" in lines.get(index, "") and "'{'" in message:
        message += ". Inside braces or brackets, put ${env:NAME} in quotes"
    elif "escape" in message:
        message += ". Put text with backslashes in single quotes"
    elif "mapping values" in message or "<block end>" in message:
        message += ". Check the indentation, and quote text that contains ': '"
    return place.at(index).error(message + ".")


class _TabScanner(Scanner):
    """Accepts tabs that do not indent. YAML allows them, but ruamel.yaml's scanner does not."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            blanks = self._blanks()
            if self.allow_simple_key and self.reader.peek(len(blanks)) not in "#\r\n\0":
                return  # a key may follow, so this tab is indentation
            self.reader.forward(len(blanks))
            super().scan_to_next_token()

    def scan_plain_spaces(self, indent: Any, start_mark: Any) -> Any:
        blanks = self._blanks()
        self.reader.forward(len(blanks))
        line_breaks = super().scan_plain_spaces(indent, start_mark)
        return [blanks] if blanks and line_breaks == [] else line_breaks

    def _blanks(self) -> str:
        length = 0
        while self.reader.peek(length) in " \t":
            length += 1
        return self.reader.prefix(length)


class _LimitedComposer(Composer):
    """Stops as soon as the text is too large or too deep, counting an alias as what it names."""

    def __init__(self, place: Place, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # YAML lets an anchor be defined again
        self._place, self._values, self._characters = place, 0, 0

    def compose_document(self) -> tuple[Place, Any]:
        return self._place.at(self.parser.peek_event().start_mark.line), super().compose_document()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        place = self._place.at(event.start_mark.line)
        if not isinstance(event, AliasEvent):
            self._count(event, self.depth, place)
            node = super().compose_node(parent, index)
            node.tag = event.tag or ""  # as written, in place of the type that ruamel.yaml guessed
            return node
        if event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
            raise place.error("an alias needs a complete anchor before it. Quote a leading *.")
        for node, depth in _descendants(self.anchors[event.anchor], self.depth):
            self._count(node, depth, place)
        return super().compose_node(parent, index)

    def _count(self, item: Any, depth: int, place: Place) -> None:
        self._values += 1
        if isinstance(text := getattr(item, "value", None), str):
            self._characters += len(text)
        if depth > MAX_DEPTH:
            raise place.error(f"a config may be nested at most {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise place.error(
                f"a config may hold at most {MAX_VALUES:,} keys and values and "
                f"{MAX_CHARACTERS:,} characters, with its aliases expanded."
            )


def _descendants(node: Any, depth: int) -> Iterator[tuple[Any, int]]:
    yield node, depth
    if not isinstance(node, ScalarNode):
        for child in node.value if isinstance(node, SequenceNode) else chain(*node.value):
            yield from _descendants(child, depth + 1)
