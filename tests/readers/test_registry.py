import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from dpar.readers import READERS, files

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "data.md").read_text(encoding="utf-8")


def rows_under(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]


def quoted(cell):
    return set(re.findall(r"`(\w+)`", cell))


def options_under(heading):
    return {name for row in rows_under(heading) if len(row) == 2 for name in quoted(row[0])}


OWN = {row[0].strip(" `"): quoted(row[2]) for row in rows_under("Readers") if len(row) == 3}


def test_the_page_lists_every_reader_and_explains_only_real_options():
    assert OWN.keys() == READERS.keys()
    assert options_under("Readers") <= set().union(*OWN.values())


@pytest.mark.parametrize("name", READERS)
def test_the_page_matches_the_signature(name):
    *own, shared = inspect.signature(READERS[name]).parameters.values()
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in own)
    assert {parameter.name for parameter in own} == OWN[name]
    documented = options_under("Options of every reader")
    if name != "csv":
        documented |= options_under("Options of every reader but csv")
    assert get_args(shared.annotation)[0].__annotations__.keys() == documented


def test_the_page_states_the_limits():
    for size_bytes in (files.MAX_ARRAY_BYTES, files.MAX_TEXT_BYTES, files.MAX_IMAGE_BYTES):
        assert f" {size_bytes / 2**30:g} GiB" in PAGE
    assert f" {files.MAX_IMAGE_PIXELS // 10**6} million pixels" in PAGE


def test_importing_the_readers_loads_no_heavy_parser():
    heavy = {"PIL", "charset_normalizer", "pyarrow", "scipy", "sklearn"}
    code = f"import sys, dpar.readers; print({heavy} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr
