"""docs/config.md says what the code does."""

import re
import typing
from inspect import Parameter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from dpar.train.config import Component, Config, document, load_config, parser
from dpar.train.config.changes import HARMLESS_KEYS
from dpar.train.config.schema import Section
from dpar.train.config.signatures import parameters_of
from dpar.train.measures import MEASURES
from dpar.train.models import MODELS
from dpar.train.schedules import SCHEDULES

PAGE = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")


def table(heading):
    """The first table under a heading, as {first cell: the other cells}."""
    lines = re.search(rf"# {heading}\n.*?\n(\|.*?)\n\n", PAGE, re.DOTALL)[1].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return {row[0].strip("`"): row[1:] for row in rows}


def fields(section=Config, prefix=""):
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        if inner:
            yield from fields(inner[0], f"{name}.")
        else:
            yield prefix + name, field


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def test_every_key_is_listed_with_its_choices_default_and_effect_on_resuming():
    rows = table("Keys")
    assert list(rows) == [key for key, _ in fields()]
    computed = {
        "output": "runs/<config stem>",
        "best.mode": Config.model_fields["best"].default.mode,
    }
    for key, field in fields():
        kind, default, on_resume, meaning = rows[key]
        expected = computed.get(key, "required" if field.is_required() else field.default)
        if isinstance(expected, Component):
            expected = expected.name
        assert YAML(typ="safe").load(default.strip("`")) == expected, key
        assert re.findall("`(.*?)`", kind) == choices(field.annotation), key
        harmless = {key, key.partition(".")[0]} & HARMLESS_KEYS
        assert on_resume == ("free" if harmless else "fixed"), key
        assert meaning and field.description, key


@pytest.mark.parametrize(
    ("heading", "builtins"),
    [("Models", MODELS), ("Schedules", SCHEDULES), ("Losses and metrics", MEASURES)],
)
def test_every_builtin_is_listed_with_its_options(heading, builtins):
    rows = table(heading)
    assert list(rows) == list(builtins)
    for name, factory in builtins.items():
        listed = {
            option: YAML(typ="safe").load(default) if default else Parameter.empty
            for option, default in re.findall(r"`(\w+)=?(.*?)`", rows[name][0])
        }
        assert listed == {
            p.name: list(p.default) if isinstance(p.default, tuple) else p.default
            for p in parameters_of(factory).values()
            if p.kind is p.KEYWORD_ONLY and p.name not in ("input_shape", "outputs", "total_steps")
        }


def test_the_limits_are_stated():
    constants = vars(document) | vars(parser)
    limits = [value for name, value in constants.items() if name.startswith("MAX_")]
    stated = re.findall(r"\| ([\d,]+)[ a-z]* \|$", PAGE.partition("| Limit |")[2], re.MULTILINE)
    assert stated == [f"{limit:,}" for limit in limits]


def test_the_examples_load(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("".join(re.findall("```yaml\n(.*?)```", PAGE, re.DOTALL)))
    assert list(load_config(path).metrics) == ["accuracy", "top5"]
