"""Collects the wheels that a GPU node with only torch, NumPy and CuPy lacks."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.running import ROOT
from tests.gpu_check import needs

LIMIT_MIB = 50


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu_check.kit", description=__doc__)
    here = "{}.{}".format(*sys.version_info)
    add = parser.add_argument
    add("--python", nargs="+", default=[here], metavar="X.Y", help=f"the node's (default: {here})")
    add("--machine", default=platform.machine(), help="the node's (default: %(default)s)")
    add("--without", nargs="+", default=[], metavar="PACKAGE", help="what the node already has")
    add("--kit", type=Path, default=needs.KIT, help="where to put it (default: build/gpu-kit)")
    arguments = parser.parse_args()

    wanted = needs.requirements()
    without = set(map(needs.name_of, arguments.without))
    if unknown := without - set(wanted):
        parser.error(f"the kit has no {unknown.pop()}; choose from {', '.join(wanted)}")
    wanted = {name: text for name, text in wanted.items() if name not in without}
    with tempfile.TemporaryDirectory() as folder:
        collect(wanted, arguments.python, arguments.machine, Path(folder))
        mib = publish(Path(folder), arguments.kit)
    print(f"{arguments.kit}: {mib:.1f} MiB, for Python {', '.join(arguments.python)}")


def collect(wanted, pythons, machine, folder):
    # scikit-learn and scipy would fill the kit, and only the digits are wanted of them.
    wheels = [
        text for name, text in wanted.items() if name not in (*needs.NODES_OWN, "scikit-learn")
    ]
    for python in pythons:
        _download(folder, python, _platforms(machine), "pip", "packaging", *wheels)
    _take_out(folder, "numpy")
    # matplotlib needs fonttools, whose optional compiled parts are most of its size.
    if _take_out(folder, "fonttools"):
        for python in pythons:
            _download(folder, python, ["any"], "--no-deps", "fonttools")
    if "scikit-learn" in wanted:
        _download(folder, pythons[0], _platforms(machine), "--no-deps", wanted["scikit-learn"])
        with zipfile.ZipFile(next(folder.glob("scikit_learn-*.whl"))) as wheel:
            (folder / needs.DIGITS).write_bytes(wheel.read(f"sklearn/datasets/data/{needs.DIGITS}"))
        _take_out(folder, "scikit_learn")


def publish(folder, kit, limit_mib=LIMIT_MIB):
    """Replaces the kit with the files of `folder` if they fit, and returns their size in MiB."""
    mib = sum(file.stat().st_size for file in folder.iterdir()) / 2**20
    if mib >= limit_mib:
        raise SystemExit(
            f"The kit would take {mib:.1f} MiB, and the limit is {limit_mib}. Name fewer Python "
            "versions, or leave out what the node has, as in `--without matplotlib`."
        )
    kit.mkdir(parents=True, exist_ok=True)
    for old in (*kit.glob("*.whl"), kit / needs.DIGITS):
        old.unlink(missing_ok=True)
    for file in folder.iterdir():
        shutil.copy(file, kit)
    return mib


def _platforms(machine):
    """Up to glibc 2.28, which torch's own wheels need."""
    return [f"manylinux2014_{machine}", *(f"manylinux_2_{n}_{machine}" for n in range(28, 4, -1))]


def _download(folder, python, platforms, *words):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--dest={folder}", f"--python-version={python}"]
    command += [f"--constraint={ROOT / 'constraints.txt'}"]
    command += [f"--platform={name}" for name in platforms]
    if subprocess.run([*command, *words]).returncode:
        raise SystemExit(f"pip could not download the wheels for Python {python}.")


def _take_out(folder, name):
    wheels = list(folder.glob(f"{name}-*.whl"))
    for wheel in wheels:
        wheel.unlink()
    return wheels


if __name__ == "__main__":
    main()
