"""A user's file may have any name, in the working directory or elsewhere."""

import json
import sys

import pytest

from tests.support.configs import write_config
from tests.support.launch import run

# runpy imports these for `python -m`, from the working directory if they are there.
BEFORE_DPAR = {
    *("collections", "contextlib", "functools", "importlib", "keyword", "operator", "reprlib"),
    *("types", "warnings"),
}
WINDOWS_ONLY = {"_winapi", "msvcrt", "nt", "winreg"}  # The standard library probes for these.
PACKAGES = {"matplotlib", "numpy", "sympy", "torch", "tqdm"}

DATA = """
from __future__ import annotations
import dataclasses, multiprocessing, random, torch

@dataclasses.dataclass
class Samples:
    count: int
    def __len__(self): return self.count
    def __getitem__(self, index): return torch.tensor([random.random()]), index % 2

def data():
    import test, wave
    assert (test.WORD, wave.WORD) == ("mine", "mine")
    assert Samples.__module__.partition(".")[0] != "dpar"
    multiprocessing.set_start_method("spawn")
    return Samples(8)
"""
MODEL = "import torch\ndef net(): return torch.nn.Linear(1, 2)\n"


def test_files_in_the_working_directory_hide_nothing_from_the_command(tmp_path):
    for name in (sys.stdlib_module_names | PACKAGES) - BEFORE_DPAR - WINDOWS_ONLY:
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name}.py was imported')")
    (tmp_path / "random.py").write_text(DATA)
    for name in ("test.py", "wave.py"):
        (tmp_path / name).write_text("WORD = 'mine'")
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package" / "module.py").write_text(MODEL)
    write_config(
        tmp_path, model="my_package.module:net", data="random.py:data", loader="{workers: 1}"
    )
    result = run(None, "-m", "dpar.train", "run.yaml", cwd=tmp_path).succeeded()
    assert "4 parameters" in result.stdout


def test_a_file_elsewhere_hides_no_package(tmp_path):
    files = {
        "dpar.py": "WORD = 'dpar'",
        "__main__.py": "WORD = 'main'",
        "tqdm.py": "WORD = 'tqdm'",
        "b/pytest.py": "import pytest\nWORD = pytest.approx.__name__",
    }
    (tmp_path / "b").mkdir()
    for name, code in files.items():
        (tmp_path / name).write_text(f"{code}\ndef word(): return WORD")
    script = f"""
import multiprocessing, pathlib
from dpar.train.config.user_files import import_file
words = [import_file(pathlib.Path({str(tmp_path)!r}, name)).word for name in {list(files)}]
import dpar.train.report.console  # It needs the real tqdm.
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(*(pool.apply_async(word).get(60) for word in words))
"""
    assert run(None, "-c", script).succeeded().stdout == "dpar main tqdm approx\n"


@pytest.mark.parametrize("command", [["mine/main.py"], ["-m", "mine.main"]])
def test_importing_dpar_leaves_the_path_of_other_programs_alone(tmp_path, command):
    (tmp_path / "mine").mkdir()
    (tmp_path / "wave.py").touch()
    (tmp_path / "mine" / "__init__.py").write_text("import sys; old = [*sys.path]; import dpar")
    (tmp_path / "mine" / "main.py").write_text(
        "import json, sys; old = getattr(sys.modules.get('mine'), 'old', [*sys.path]); import dpar"
        "\nprint(json.dumps([old, sys.path, sys.flags.safe_path]))"
    )
    before, after, restarted = json.loads(run(None, *command, cwd=tmp_path).succeeded().stdout)
    assert (after, restarted) == (before, False)


def test_a_sibling_comes_before_a_package_whatever_else_is_in_the_folder(tmp_path):
    (tmp_path / "tqdm.py").touch()
    (tmp_path / "hypothesis.py").write_text("WORD = 'mine'")
    (tmp_path / "job.py").write_text("from hypothesis import WORD")
    script = f"""
import pathlib
from dpar.train.config.user_files import import_file
print(import_file(pathlib.Path({str(tmp_path / "job.py")!r})).WORD)
import dpar.train.report.console
"""
    assert run(None, "-c", script).succeeded().stdout == "mine\n"


def test_the_working_directory_stays_first_for_pickle_and_before_a_files_folder(tmp_path):
    (tmp_path / "job").mkdir()
    for name, word in {"hypothesis": "mine", "helper": "here", "job/helper": "there"}.items():
        (tmp_path / f"{name}.py").write_text(f"WORD = {word!r}")
    (tmp_path / "job/tqdm.py").touch()
    (tmp_path / "job/model.py").write_text(
        "import helper, pydoc, torch.nn as nn\n"
        "assert (helper.WORD, pydoc.locate('hypothesis.WORD')) == ('here', 'mine')\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    write_config(tmp_path, model="job/model.py:net")
    run(None, "-m", "dpar.train", "run.yaml", "--check", cwd=tmp_path).succeeded()
