"""What goes into the kit, and what a node takes from it."""

import shutil
import zipfile
from importlib import resources

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.gpu_check import digits_stand_in, install, kit, needs


def write_wheel(folder, name, version, *requires, tag="py3-none-any", python=">=3"):
    lines = [f"Name: {name}", f"Version: {version}", f"Requires-Python: {python}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requires]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))


@pytest.mark.parametrize(
    ("installed", "chosen", "missing"),
    [
        ({"numpy": "2.2"}, ["top-2.0", "the_core-1.0"], []),
        ({"numpy": "2.2", "the-core": "1.5"}, ["top-2.0"], []),
        ({"numpy": "2.2", "top": "1.0", "the-core": "0.9"}, ["top-2.0", "the_core-1.0"], []),
        ({"numpy": "2.3.0a1", "top": "2.1"}, [], []),
        ({"numpy": "1.26", "top": "2.1"}, [], ["numpy>=2 (found 1.26)"]),
    ],
)
def test_only_what_the_node_lacks_is_chosen(tmp_path, installed, chosen, missing):
    write_wheel(tmp_path, "top", "2.0", "The.Core>=1", "numpy>=2", "spare; extra == 'all'")
    write_wheel(tmp_path, "the_core", "1.0")
    write_wheel(tmp_path, "the_core", "1.1", tag="cp27-cp27m-manylinux1_x86_64")
    write_wheel(tmp_path, "the_core", "1.2", python=">=4")
    write_wheel(tmp_path, "spare", "1.0")
    write_wheel(tmp_path, "numpy", "2.4")
    wheels, left = install.choose(["numpy>=2", "top>=2"], tmp_path, installed.get)
    assert [wheel.name for wheel in wheels.values()] == [f"{w}-py3-none-any.whl" for w in chosen]
    assert left == missing


def test_without_a_kit_every_missing_package_is_named(tmp_path, monkeypatch):
    absent, version = ("pydantic", "scikit-learn"), install._version
    monkeypatch.setattr(install, "_version", lambda name: None if name in absent else version(name))
    found = install.install(tmp_path / "no kit", tmp_path / "prefix")
    assert found["missing"] == [needs.requirements()[name] for name in absent]


def test_a_kit_that_is_too_large_fails_and_leaves_the_old_one(tmp_path):
    new, old = tmp_path / "new", tmp_path / "kit"
    for folder in (new, old):
        folder.mkdir()
        (folder / f"{folder.name}.whl").write_bytes(bytes(2**20))
    with pytest.raises(SystemExit, match=r"1\.0 MiB"):
        kit.publish(new, old, limit_mib=1)
    assert [file.name for file in old.iterdir()] == ["kit.whl"]
    kit.publish(new, old, limit_mib=2)
    assert [file.name for file in old.iterdir()] == ["new.whl"]


def test_the_stand_in_gives_scikit_learns_digits(tmp_path, monkeypatch):
    shutil.copy(resources.files("sklearn.datasets.data") / needs.DIGITS, tmp_path)
    monkeypatch.setattr(digits_stand_in, "__file__", str(tmp_path / "datasets.py"))
    for name, array in vars(digits_stand_in.load_digits()).items():
        np.testing.assert_array_equal(array, load_digits()[name], strict=True)
