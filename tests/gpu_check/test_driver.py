"""The driver and its stages, with small programs in place of the GPU's."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from benchmarks import running, sharing
from tests.gpu_check import __main__ as command_line
from tests.gpu_check import driver, probe, process, stages
from tests.gpu_check.driver import Stage
from tests.gpu_check.process import Ended
from tests.gpu_check.report import PASSED, Result
from tests.support import launch

STAGES = {stage.name: stage for stage in stages.PREPARATION + stages.CHECKS}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("DPAR_SIMULATED_GPU", None)
        os.environ.pop(sharing.NCCL_REFUSES, None)
        yield


@pytest.fixture
def check(tmp_path):
    """Runs stages, and returns the names of those that did not pass and the report's text."""

    def run(*chosen, budget=600):
        path = tmp_path / "report.md"
        report = driver.run_stages(
            chosen, budget=budget, kit=tmp_path, folder=tmp_path, report_path=path
        )
        return report.not_passed, path.read_text()

    return run


def shell(name, script, weight=1):
    def run(check, seconds):
        ended = check.run(["sh", "-c", script], seconds)
        return Result(PASSED) if ended.code == 0 else stages._unsuccessful(ended, seconds, "")

    return Stage(name, weight, run)


def answer_with(monkeypatch, answer):
    """`answer(words)` takes the place of every program."""
    monkeypatch.setattr(process, "run", lambda command, *rest: answer(list(map(str, command))))


def test_failing_and_hanging_stages_do_not_stop_later_ones(check, tmp_path):
    bad, text = check(
        shell("fails", "seq 1000; exit 3"),
        Stage("raises", 1, lambda check, seconds: 1 / 0),
        shell("hangs", f"setsid sleep 60 & echo $! > {tmp_path}/pid; echo stuck; wait", 0.0005),
        shell("last", f"cp {tmp_path}/report.md {tmp_path}/so-far"),
    )
    assert bad == ["fails", "raises", "hangs"]
    assert "| fails | FAILED |" in text and "Exit code 3." in text and "| last | passed |" in text
    assert "\n1000\n" in text and "\n1\n" not in text
    assert "ZeroDivisionError" in text
    assert "| hangs | CUT SHORT |" in text and "\nstuck\n" in text
    so_far = (tmp_path / "so-far").read_text()
    assert "| hangs | CUT SHORT |" in so_far and "| last | not finished |" in so_far
    pid = int((tmp_path / "pid").read_text())
    assert pid not in [
        each.pid for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"]
    ]


def test_stages_that_all_hang_fit_the_budget_and_each_gets_time():
    left, everything = 570, list(STAGES.values())
    for index in range(len(everything)):
        limit = driver.time_limit(everything[index:], left)
        assert limit > 20
        left -= limit
    assert left == pytest.approx(0)


def test_children_inherit_variables_but_the_report_hides_secrets(check):
    os.environ.update(SOME_TOKEN="made-up-for-this-test", PYTHONPATH="/kept")
    _, text = check(shell("leaks", "echo $SOME_TOKEN $PYTHONPATH; false"))
    assert "<SOME_TOKEN> /kept" in text and "made-up" not in text


def test_a_simulated_gpu_is_declared_at_the_top(check):
    assert "simulated" not in check(shell("fine", "true"))[1]
    os.environ["DPAR_SIMULATED_GPU"] = "1"
    assert "simulated. No timing" in check(shell("fine", "true"))[1].split("\n\n")[1]


def test_facts_that_are_unavailable_do_not_hide_the_others(check, monkeypatch):
    answers = {
        "torch": Ended(1, "fact: GPUs: 1\nfact: GPU 0: A | B\nRuntimeError: no cuDNN\n"),
        "driver": Ended(None, ""),
        "mpi": Ended(0, "a warning\nfact: MPI: MPICH: 5\n"),
    }
    answer_with(monkeypatch, lambda words: answers.get(words[-1], Ended(0, "")))
    bad, text = check(STAGES["machine"])
    assert not bad
    for row in (
        r"GPU 0 | A \| B",
        "torch | RuntimeError: no cuDNN",
        "driver | no",
        "MPI | MPICH: 5",
    ):
        assert row in text


@pytest.mark.parametrize(
    ("probed", "accuracy", "backend", "not_passed"),
    [
        (Ended(0, probe.REACHED_NCCL), 0.98, "nccl", []),
        (Ended(0, probe.REACHED_NCCL), 0.97, "nccl", ["main-3"]),
        (Ended(1, f"{probe.REACHED_NCCL}\nDuplicate GPU"), 0.98, "mpi", []),
        (Ended(None, probe.REACHED_NCCL), 0.98, "mpi", []),
        (Ended(1, "No module named cupy"), 0.98, "nccl", ["sharing"]),
    ],
)
def test_the_main_job_falls_back_only_if_nccl_refuses(
    check, monkeypatch, probed, accuracy, backend, not_passed
):
    def answer(words):
        assert words[3:7] == list(sharing.WRAPPER)
        if probe.__name__ in words:
            return probed
        keys = dict(word.split("=") for word in words[words.index("configs/digits.yaml") + 1 :])
        assert (words[2], keys["device"], keys["backend"]) == ("3", "cuda", backend)
        Path(keys["output"], "metrics.jsonl").write_text(json.dumps({"val_accuracy": accuracy}))
        return Ended(0, "")

    answer_with(monkeypatch, answer)
    bad, text = check(STAGES["sharing"], STAGES["main-3"])
    assert bad == not_passed and f"accuracy {accuracy}" in text
    assert ("NCCL refused to share a GPU" in text) == (backend == "mpi")
    assert [sharing.gpu_backend(ranks, 2) for ranks in (None, 2, 3)] == ["nccl", "nccl", backend]


@pytest.mark.parametrize(("gpus", "expected"), [(1, ["dpar-rank-0", "dpar-rank-1"]), (2, [])])
def test_ranks_pose_as_hosts_only_when_gpus_are_short(monkeypatch, gpus, expected):
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    program = "import os; os.write(1, os.environb.get(b'NCCL_HOSTID', b'') + b' ')"
    assert sorted(launch.run(2, "-c", program, share_gpu=True).stdout.split()) == expected


SAMPLE_TESTS = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_passes(): pass
def test_skips(): pytest.skip("needs two GPUs")
def test_lacks_a_package(): pytest.importorskip("absent_package")
@pytest.mark.parametrize("n", range(7))
def test_fails(n): pytest.fail("one cause", pytrace=False)
def test_crashes(): os._exit(9)
def test_comes_later(): pass
"""


def test_a_test_run_that_dies_keeps_its_outcomes(check, tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    (tmp_path / "pytest.ini").touch()
    bad, text = check(Stage("tests", 1, lambda *given: stages.gpu_tests(*given, [tmp_path])))
    assert bad == ["tests"]
    assert "Exit code 9. 1 passed, 1 skipped, 8 failed, 1 unfinished, 1 not reached." in text
    assert "Skipped (needs two GPUs):\n- `test_sample.py::test_skips`" in text
    assert "Failed: `test_sample.py::test_lacks_a_package`" in text and "absent_package" in text
    assert text.count("one cause") == 1 and "and 2 more" in text
    assert "Running when the stage ended: `test_sample.py::test_crashes`" in text


SAMPLE_SUITE = """
import os, time, pytest
from tests.support import suite as suites

suite = suites.Suite(__file__)

@suite.case(ranks=[1], only=["shm"])
def passes(comm): pass
@suite.case(ranks=[1], only=["shm"])
def fails(comm): raise ValueError("its own cause")
@suite.case(ranks=[1], only=["shm"])
def ends_the_launch(comm): os._exit(9)
@suite.case(ranks=[1], only=["shm"])
def comes_later(comm): pass

@pytest.mark.gpu
@pytest.mark.parametrize("name", suite.cases)
def test(name): suites._launch(__file__, "cpu").check(name)
"""


def run_sample_suite(check, folder):
    (folder / "test_sample.py").write_text(SAMPLE_SUITE)
    (folder / "pytest.ini").touch()
    return check(Stage("tests", 1, lambda *given: stages.gpu_tests(*given, [folder])))


def test_a_launch_that_dies_keeps_its_earlier_cases(check, tmp_path):
    bad, text = run_sample_suite(check, tmp_path)
    assert bad == ["tests"] and "4 failed" in text and "its own cause" in text
    for ending in ("had passed with: shm on 1", "ended during this case", "was not reached"):
        assert text.count(ending) == 1, text


def test_cases_that_get_no_time_cut_the_stage_short(check, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "time", mock.Mock(time=lambda: 0))
    bad, text = run_sample_suite(check, tmp_path)
    assert bad == ["tests"] and "CUT SHORT" in text
    assert "4 tests ran out of time; the case was not reached" in text


def test_a_failed_benchmark_keeps_its_error_and_the_other_tables(check, monkeypatch):
    rows = [{"contender": f"number {n}", "ms": n / 3} for n in range(100)]

    def answer(words):
        output = Path(words[-1].removeprefix("--output="))
        output.mkdir()
        (output / "gpu_steps.json").write_text(json.dumps({"setting": "on 1 rank", "steps": rows}))
        return Ended(1, "a wrong gather" + running.table("steps on 1 rank", rows))

    answer_with(monkeypatch, answer)
    bad, text = check(STAGES["benchmarks"])
    assert bad == ["benchmarks"] and "a wrong gather" in text
    assert "steps on 1 rank\ncontender" in text and text.count("number 98  32.7") == 1


@pytest.mark.parametrize(("chosen", "code"), [(["good"], 0), (["good", "bad"], 1)])
def test_the_command_picks_stages_and_exits_by_their_results(monkeypatch, tmp_path, chosen, code):
    monkeypatch.setattr(stages, "PREPARATION", [])
    monkeypatch.setattr(stages, "CHECKS", [shell("bad", "false"), shell("good", "true")])
    options = [f"--folder={tmp_path}", f"--report={tmp_path}/new/out.md", "--stages", *chosen]
    assert command_line.main(options) == code
    assert ("| bad |" in (tmp_path / "new/out.md").read_text()) == ("bad" in chosen)


def test_the_driver_needs_only_the_standard_library(tmp_path):
    ended = process.run([sys.executable, "-S", "-m", "tests.gpu_check", "-h"], 60, tmp_path / "log")
    assert ended.code == 0, ended.output
