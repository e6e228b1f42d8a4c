"""Saves the tutorial's files, runs its commands, and compares what they print with the page."""

import re

import pytest

from tests.support import launch

PAGE = (launch.ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
FILES = re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL)
COMMANDS = re.findall(r"^\$ (?:mpiexec -n (\d) )?python (.*)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE)
LOSS = r"\d\.\d{4}"


def losses(text):
    return [float(each) for each in re.findall(LOSS, text)]


def test_no_code_on_the_page_is_left_out():
    assert len(FILES) == PAGE.count("```python")
    assert len(COMMANDS) == PAGE.count("\n$ ")


def test_the_page_shows_the_same_losses_for_every_version():
    plain, parallel, first, resumed = (losses(shown) for *_, shown in COMMANDS)
    assert plain == parallel == first + resumed


@pytest.mark.lockstep
def test_each_command_prints_what_the_page_shows(tmp_path):
    for name, code in FILES:
        (tmp_path / name).write_text(code)
    for ranks, arguments, shown in COMMANDS:
        result = launch.run(
            ranks or None, *arguments.split(), cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}
        ).succeeded()
        assert re.sub(LOSS, "", result.stdout) == re.sub(LOSS, "", shown)
        # Another processor may round the last digit the other way.
        assert losses(result.stdout) == pytest.approx(losses(shown), abs=1.5e-4)
