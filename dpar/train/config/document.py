"""Reading YAML into a tree whose values know their line, and writing YAML that reads back."""

import io
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from ruamel.yaml import YAML, MappingNode, SafeRepresenter, ScalarNode, SequenceNode

from dpar.train.config.messages import Place
from dpar.train.config.parser import LOOKALIKE, compose, refuse_lookalikes
from dpar.train.config.secrets import is_secret

MAX_BYTES = 1 << 20
MAX_KEY_CHARACTERS = 1000

# No 8-bit code page: given the choice, the detector reads some valid UTF-8 as one.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_DIGITS = r"[0-9]+(?:_[0-9]{3})*"
_NUMBERS: dict[str, Any] = {
    rf"[-+]?{_DIGITS}": int,
    r"0x[0-9a-fA-F]+|0o[0-7]+": lambda text: int(text, 0),
    rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?": float,
    r"(?i)[-+]?\.inf|\.nan": lambda text: float(text.replace(".", "")),
}
_LONGEST_NUMBER = 100
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_MERGE = object()


@dataclass(frozen=True)
class Node:
    """A value of a config, with the place where it was written."""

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
    """The tree of the YAML file at `path`."""
    place = Place(str(path), path.parent.resolve())
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise place.error(f"cannot read the config: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise place.error(f"a config may have at most {MAX_BYTES:,} bytes. Is this the right file?")
    if (text := from_bytes(data, cp_isolation=_ENCODINGS).best()) is None:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise replace(place, line=line).error("this is not UTF-8 text. Save the config as UTF-8.")
    return parse(str(text), replace(place, line=1))


def parse(text: str, place: Place) -> Node:
    """The tree of one YAML document. Its nodes get line numbers if `place` has one."""
    trees = [(start, _tree(root, place)) for start, root in compose(text, place)]
    trees = [(start, tree) for start, tree in trees if tree.value is not None]
    if len(trees) > 1:
        raise trees[1][0].error("a second YAML document starts here. Keep one.")
    return trees[0][1] if trees else Node(None, place)


def to_yaml(value: Any) -> str:
    """Plain values and paths as YAML that means the same to `parse` and to a YAML 1.1 reader."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.version = _Representer, (1, 1)
    yaml.default_flow_style, yaml.width = False, 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, stream)
    return stream.getvalue().removeprefix("%YAML 1.1\n---\n")


class _Representer(SafeRepresenter):
    """Quotes the text that `parse` would otherwise refuse, or read as something else."""

    def represent_str(self, data: str | Path) -> ScalarNode:
        text = str(data)
        is_safe = _scalar(text) == text and text.isprintable() and not LOOKALIKE.search(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_safe else '"')


_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_multi_representer(Path, _Representer.represent_str)


def _scalar(text: str) -> Any:
    """What unquoted text means. ruamel.yaml would make 1_2 a number, and .5e3 text."""
    for pattern, convert in _NUMBERS.items():
        if len(text) <= _LONGEST_NUMBER and re.fullmatch(pattern, text):
            return convert(text)
    return _WORDS.get(text.lower(), text)


def _tree(node: Any, place: Place) -> Node:
    place = place.at(node.start_mark.line)
    tag = node.tag.removeprefix("tag:yaml.org,2002:")
    if tag not in ("", "!", "str", "int", "float", "bool", "null", "seq", "map"):
        raise place.error("YAML tags are not supported. Write a plain value, or quote a leading !.")
    if isinstance(node, SequenceNode):
        return Node([_tree(item, place) for item in node.value], place)
    if isinstance(node, MappingNode):
        return Node(_mapping(node, place), place)
    if re.search("[\ud800-\udfff]", node.value):
        raise place.error("this escape is only half of a character. Write the character itself.")
    if tag in ("!", "str") or (node.style and not tag):
        return Node(node.value, place, node.value)
    refuse_lookalikes(node.value, place)
    value = _scalar(node.value)
    is_float = tag == "float" and isinstance(value, int)
    return Node(float(value) if is_float else value, place, node.value)


def _mapping(node: MappingNode, place: Place) -> dict[Any, Node]:
    # ruamel.yaml's safe loader overlooks a duplicate key in a mapping that also has `<<`.
    entries: dict[Any, Node] = {}
    for key_node, value_node in node.value:
        key, child = _tree(key_node, place), _tree(value_node, place)
        if isinstance(key.value, list | dict):
            raise key.place.error("a key must be a name, not a list or a mapping.")
        if len(key.text) > MAX_KEY_CHARACTERS:
            raise key.place.error(f"a key may have at most {MAX_KEY_CHARACTERS:,} characters.")
        glued = re.match(r"([\w-]+)[:= ](.+)", key.text)  # Messages would show it, as a key.
        if glued and child.value is None and is_secret(*glued.groups()):
            raise key.place.error(f"write `{glued[1]}: value`, with a space after the colon.")
        name: Any = key.value if type(key.value) is int else key.text
        if name == "<<" and not key_node.style:
            name = _MERGE
        if name in entries:
            also = f", here and on line {entries[name].place.line}" if place.line else ""
            raise key.place.error(f"the key '{key.text}' appears twice{also}. Keep one.")
        if entries and type(key.value) in (int, float) and child.value is None and not child.text:
            # {lr: 0,001} is the two entries `lr: 0` and `001`.
            raise key.place.error(
                f"{key.text} stands alone after a comma. Write numbers without commas."
            )
        entries[name] = replace(child, place=key.place)
    merge = entries.pop(_MERGE, Node([], place))
    for source in merge.value if isinstance(merge.value, list) else [merge]:
        if not isinstance(source.value, dict):
            raise merge.place.error("'<<' takes a mapping, or a list of mappings.")
        entries |= {name: child for name, child in source.value.items() if name not in entries}
    return entries
