"""A program, a config or a command line that worked with a release keeps working."""

import json
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import dpar
from tests.released.surface import surface
from tests.support import launch
from tests.train import user_job

ADDED_SINCE = [
    "Communicator",
    "InputError",
    "JobError",
    "Loader",
    "MismatchError",
    "Parts",
    "catch_stop_signals",
    "copy_from_rank_0",
    "excluded_from_batchnorm",
    "global_cat",
    "graphed",
]
RELEASED = Path(__file__).with_name("surface.txt").read_text().splitlines()


@pytest.mark.filterwarnings("ignore::pydantic.json_schema.PydanticJsonSchemaWarning")
def test_every_released_name_signature_key_and_flag_is_still_there(tmp_path):
    current = set(surface(tmp_path))
    assert [
        line for line in RELEASED if line not in current and not _asks_less(line, current)
    ] == []


def _asks_less(line, current):
    """A parameter that was required may have gained a default."""
    owner, requires, names = line.partition(" requires ")
    if requires:
        now = [each.partition(requires)[2] for each in current if each.startswith(owner + requires)]
        return any(set(re.findall(r"\w+", each)) <= set(re.findall(r"\w+", names)) for each in now)
    required, at, place = line.rpartition(" at ")
    with_default = re.compile(f"{re.escape(required)} = .*{at}{place}")
    return bool(at) and any(map(with_default.fullmatch, current))


def test_no_name_is_exported_by_accident():
    released = {line.split()[0] for line in RELEASED}
    assert [name for name in dir(dpar) if f"dpar.{name}" not in released] == ADDED_SINCE


def test_the_errors_keep_their_built_in_bases():
    assert issubclass(dpar.InputError, ValueError)
    assert issubclass(dpar.MismatchError, dpar.JobError) and issubclass(dpar.JobError, RuntimeError)


@pytest.mark.parametrize(
    "name", ["dpar.nn.convert:_new_layer", "dpar.nn.batch_norm:MultiNodeBatchNormalization"]
)
def test_the_names_inside_pickled_models_still_resolve(name):
    assert callable(resolve_name(name))


RUN_EACH = """
import json, os, runpy, sys
from dpar.util import stop_signals
codes = []
for command, variables, *arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    os.environ["SIGNAL_AT_CALL"] = variables
    try:
        runpy.run_module(command, run_name="__main__")
    except SystemExit as stop:
        codes.append(stop.code)
    stop_signals._received.clear()
print(codes)
"""


def test_the_exit_codes(tmp_path):
    (tmp_path / "job.yaml").write_text(user_job.CONFIG + "device: cpu\n")
    not_finite = ["data.poisoned=[0, 8, 16]", "checks.max_nonfinite_steps=1", "output=failed"]
    runs = [
        (75, "dpar.train", "0:2", "job.yaml"),
        (0, "dpar.train", "", "job.yaml"),
        (0, "dpar.train", "", "job.yaml", "--check"),
        (1, "dpar.train", "", "job.yaml", *not_finite),
        (2, "dpar.train", "", "job.yaml", "epochs=none"),
        (2, "dpar.train", "", "job.yaml", "--no-such-flag"),
        (2, "dpar.verify", "", "job.yaml", "--steps=0"),
        (2, "dpar.predict", "", "runs/job", "missing.npy"),
        (0, "dpar.doctor", "", "--help"),
    ]
    plan = json.dumps([run for _, *run in runs])
    printed = launch.run(None, "-c", RUN_EACH, plan, cwd=tmp_path).succeeded().stdout
    assert json.loads(printed.splitlines()[-1]) == [code for code, *_ in runs]
