"""python -m tests.gpu_check.install KIT PREFIX SUMMARY: installs what this Python lacks."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from tests.gpu_check import needs


def choose(requirements, kit, installed):
    """The kit's wheels that meet what `installed(name)` does not, and the requirements left."""
    tags, offered = set(sys_tags()), []
    for wheel in kit.glob("*.whl"):
        name, version, _, its_tags = parse_wheel_filename(wheel.name)
        if its_tags & tags and name not in needs.NODES_OWN and _suits_this_python(wheel):
            offered.append((version, name, wheel))

    chosen, missing, queue = {}, [], list(map(Requirement, requirements))
    while queue:
        requirement = queue.pop(0)
        name, suits = needs.name_of(requirement.name), requirement.specifier.contains
        if name in chosen or (
            requirement.marker and not requirement.marker.evaluate({"extra": ""})
        ):
            continue
        if (present := installed(name)) and suits(present, prereleases=True):
            continue
        if fitting := [each for each in offered if each[1] == name and suits(each[0])]:
            chosen[name] = max(fitting)[2]
            queue += map(Requirement, _distribution(chosen[name]).requires or [])
        else:
            found = f" (found {present})" if present else ""
            missing.append(f"{requirement.name}{requirement.specifier}{found}")
    return chosen, list(dict.fromkeys(missing))


def install(kit, prefix):
    shutil.rmtree(prefix, ignore_errors=True)
    wanted, notes = needs.requirements(), []
    if _has_mpi():
        del wanted["mpich"]
    if not _version("scikit-learn") and (kit / needs.DIGITS).exists():
        del wanted["scikit-learn"]
        _add_digits(kit, prefix / "digits" / "site-packages" / "sklearn")
        notes.append("scikit-learn is absent: a stand-in gives the reader that package's digits.")

    chosen, missing = choose(wanted.values(), kit, _version)
    if chosen:
        pip = max(kit.glob("pip-*.whl")) / "pip"
        options = ["--isolated", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        # Without --ignore-installed, pip would remove an older copy from the environment.
        options += ["--ignore-installed", "--no-warn-script-location", "--root-user-action=ignore"]
        subprocess.run(
            [sys.executable, pip, "install", *options, f"--prefix={prefix}", *chosen.values()],
            env={**os.environ, "PIP_CONFIG_FILE": os.devnull},
            check=True,
        )
        names = (" ".join(wheel.name.split("-")[:2]) for _, wheel in sorted(chosen.items()))
        notes.append(f"From the kit: {', '.join(names)}.")
    return {"missing": missing, "notes": notes}


def _has_mpi():
    """An mpiexec elsewhere counts only with an mpi4py, since the kit's may not find its library."""
    beside_python = shutil.which("mpiexec", path=Path(sys.executable).parent)
    return beside_python or (shutil.which("mpiexec") and _version("mpi4py"))


def _add_digits(kit, package):
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("digits_stand_in.py"), package / "datasets.py")
    shutil.copy(kit / needs.DIGITS, package)


def _version(name):
    found = (each for each in metadata.distributions(name=name) if not _is_in_wheel(each))
    return next((each.version for each in found), None)


def _is_in_wheel(distribution):
    """This process imports `packaging` straight from the kit, which does not install it."""
    return isinstance(distribution.locate_file(""), zipfile.Path)


def _distribution(wheel):
    folders = zipfile.Path(wheel).iterdir()
    return metadata.PathDistribution(next(f for f in folders if f.name.endswith(".dist-info")))


def _suits_this_python(wheel):
    versions = _distribution(wheel).metadata.get("Requires-Python", "")
    return Requirement(f"python{versions}").specifier.contains("{}.{}.{}".format(*sys.version_info))


if __name__ == "__main__":
    kit, prefix, summary = map(Path, sys.argv[1:])
    summary.write_text(json.dumps(install(kit, prefix)))
