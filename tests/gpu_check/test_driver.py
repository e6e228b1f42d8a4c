"""The driver and its stages, with small programs in place of the GPU's."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest

from benchmarks import running, sharing, workloads
from tests.gpu_check import __main__ as command_line
from tests.gpu_check import driver, probe, process, stages
from tests.gpu_check.driver import Stage
from tests.gpu_check.process import Ended
from tests.gpu_check.report import CUT_SHORT, PASSED, Result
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
    """Runs stages, and returns the names of those that failed and the report's text."""

    def run(*chosen, budget=600, jobs=1):
        path = tmp_path / "report.md"
        places = {"kit": tmp_path, "folder": tmp_path, "report_path": path}
        report = driver.run_stages(chosen, budget=budget, jobs=jobs, command_for=str, **places)
        return report.failed, path.read_text()

    return run


def shell(name, script, allowance=600, **options):
    def run(check):
        ended = check.run(["sh", "-c", script])
        return Result(PASSED) if ended.code == 0 else stages._unsuccessful(ended, "")

    return Stage(name, allowance, run, **options)


def is_alive(pid):
    return pid in [each.pid for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"]]


def answer_with(monkeypatch, answer):
    """`answer(words)` takes the place of every program."""
    monkeypatch.setattr(process, "run", lambda command, *rest: answer(list(map(str, command))))


def test_failing_and_slow_stages_do_not_stop_later_ones(check, tmp_path):
    bad, text = check(
        shell("fails", "seq 1000; exit 3"),
        Stage("raises", 1, lambda check: 1 / 0),
        shell("slow", f"setsid sleep 60 & echo $! > {tmp_path}/pid; echo stuck; wait", 0.5),
        shell("last", f"cp {tmp_path}/report.md {tmp_path}/so-far"),
    )
    assert bad == ["fails", "raises"]
    assert "| fails | FAILED |" in text and "Exit code 3." in text and "| last | passed |" in text
    assert "\n1000\n" in text and "\n1\n" not in text
    assert "ZeroDivisionError" in text
    assert "| slow | cut short |" in text and "\nstuck\n" in text
    so_far = (tmp_path / "so-far").read_text()
    assert "| slow | cut short |" in so_far and "| last | not finished |" in so_far
    assert not is_alive(int((tmp_path / "pid").read_text()))


@pytest.fixture
def default_run(monkeypatch, tmp_path):
    """The default command on a fake clock. `needs(stage)` is the seconds that a stage would take.

    It returns the exit code, the start and end of each stage that ran, and the report's text.
    """

    def run(needs):
        clock, spans = mock.Mock(), {}
        clock.monotonic.return_value = 0

        def spend(stage, check):
            began, fits = clock.monotonic(), needs(stage) <= check.seconds_left
            slowest_kill = process._KILL_S + process._REAP_S
            spent = needs(stage) if fits else check.seconds_left + slowest_kill
            clock.monotonic.return_value += spent
            spans[stage.name] = began, clock.monotonic()
            return Result(PASSED if fits else CUT_SHORT)

        monkeypatch.setattr(driver, "time", clock)
        for name in ("PREPARATION", "CHECKS"):
            fakes = [each._replace(run=partial(spend, each)) for each in getattr(stages, name)]
            monkeypatch.setattr(stages, name, fakes)
        code = command_line.main([f"--folder={tmp_path}", "--jobs=1"])
        return code, spans, (tmp_path / "report.md").read_text()

    return run


@pytest.mark.parametrize("seconds", [20, 44, 10_000])
def test_the_default_run_ends_within_8_minutes_and_leaves_time_for_tests(default_run, seconds):
    code, spans, text = default_run(lambda stage: seconds)
    assert max(end for _, end in spans.values()) < 8 * 60 - 5
    groups = list(dict.fromkeys(STAGES[name].group for name in spans))
    assert groups[:2] == ["", "main"] and groups[-1] == "tests"
    assert spans["test-kernels"][0] < 8 * 60 - 140 and "test-nn" in spans
    assert code == command_line.INCOMPLETE and "No stage failed" in text and "hung" not in text

    (command,) = [line for line in text.splitlines() if line.startswith("    make gpu-check")]
    rest = command_line.parse(shlex.split(shlex.split(command)[-1].removeprefix("ARGS=")))
    unfinished = [each.name for each in stages.CHECKS if f"| {each.name} | passed |" not in text]
    assert rest.stages == unfinished and "| test-remaining | not reached |" in text
    assert rest.report.name == "report-rest.md"


def test_a_slow_benchmark_costs_the_others_nothing(default_run):
    _, spans, text = default_run(lambda stage: 10_000 if stage.name == "gpt-2" else 5)
    assert list(spans) == list(STAGES) and "in part: gpt-2. To run" in text
    assert spans["main-3"] < spans["gpt-2"] < spans["test-kernels"]


def test_a_stage_that_runs_alone_gets_all_the_time():
    assert driver.time_limit(STAGES["gpt-2"], [], 400, 480) == 400


def test_tests_run_side_by_side_but_not_beside_a_benchmark(check):
    events, meeting = [], threading.Barrier(2, timeout=60)

    def alone(check):
        time.sleep(0.1)
        events.append("alone")
        return Result(PASSED)

    def together(check):
        events.append("together")
        meeting.wait()
        return Result(PASSED)

    runs = {"kernels": alone, "compiled": alone, "test-nn": together, "test-comm": together}
    bad, _ = check(*(STAGES[name]._replace(run=run) for name, run in runs.items()), jobs=4)
    assert not bad and events == ["alone", "alone", "together", "together"]
    assert {each.group for each in STAGES.values() if each.side_by_side} == {"tests"}


def start_command(folder, stage, *options):
    """The real command, with one stage that runs the expression `stage`."""
    program = (
        "import runpy, signal, threading, time; from tests.gpu_check import driver, stages; "
        "driver.CLOSING_S = 2; "
        f"stages.PREPARATION = [driver.Stage('only', 0.1, lambda check: {stage})]; "
        "stages.CHECKS = []; runpy.run_module('tests.gpu_check', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, f"--folder={folder}", *options]
    variables = {**os.environ, "TMPDIR": str(folder)}
    return subprocess.Popen(command, cwd=running.ROOT, env=variables, stderr=subprocess.PIPE)


def test_a_driver_that_is_stuck_still_ends_with_its_budget(tmp_path):
    with start_command(tmp_path, "time.sleep(100)", "--budget=3") as command:
        assert b"Timeout" in command.communicate()[1] and command.returncode == 1
    assert "| only | not finished |" in (tmp_path / "report.md").read_text()


def test_a_signal_ends_the_running_stage(tmp_path):
    # The worst case, in which the signal goes to the stage's thread.
    alarm = "signal.pthread_kill, [threading.get_ident(), signal.SIGTERM]"
    script = f"echo $$ > {tmp_path}/pid; exec sleep 100"
    run = f"stages._unsuccessful(check.run(['sh', '-c', {script!r}]), '')"
    stage = f"threading.Timer(1, {alarm}).start() or {run}"
    with start_command(tmp_path, stage) as command:
        assert command.wait() == 128 + signal.SIGTERM
    assert "| only | cut short |" in (tmp_path / "report.md").read_text()
    assert not is_alive(int((tmp_path / "pid").read_text()))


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
        (Ended(1, f"{probe.REACHED_NCCL}\nTimeout (0:00:25)!"), 0.98, "mpi", []),
        (Ended(None, probe.REACHED_NCCL), 0.98, "nccl", []),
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
    assert ("hung" in text) == ("Timeout" in probed.output)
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


def run_sample(check, folder, source):
    (folder / "test_sample.py").write_text(source)
    (folder / "pytest.ini").touch()
    return check(Stage("tests", 1, partial(stages.gpu_tests, selection=[folder])))


def test_a_test_run_that_dies_keeps_its_outcomes(check, tmp_path):
    bad, text = run_sample(check, tmp_path, SAMPLE_TESTS)
    assert bad == ["tests"]
    assert "Exit code 9. 1 passed, 1 skipped, 8 failed, 1 unfinished, 1 not reached." in text
    assert "Skipped (needs two GPUs):\n- `test_sample.py::test_skips`" in text
    assert "Failed: `test_sample.py::test_lacks_a_package`" in text and "absent_package" in text
    assert text.count("one cause") == 1 and "and 2 more" in text
    assert "Not reached: `test_sample.py::test_comes_later`" in text
    assert "Running when the stage ended: `test_sample.py::test_crashes`" in text


SAMPLE_SUITE = """
import os, time, pytest
from tests.gpu_check import recorder
from tests.support import launch, suite as suites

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


def test_a_launch_that_dies_keeps_its_earlier_cases(check, tmp_path):
    bad, text = run_sample(check, tmp_path, SAMPLE_SUITE)
    assert bad == ["tests"] and "4 failed" in text and "its own cause" in text
    for ending in ("had passed with: shm on 1", "ended during this case", "was not reached"):
        assert text.count(ending) == 1, text


# The time is up as soon as the third case has begun.
SLOW_SUITE = (
    SAMPLE_SUITE.replace("os._exit(9)", "open(BEGUN, 'w').close(), time.sleep(100)")
    + """
BEGUN = __file__ + ".begun"
recorder.seconds_left = lambda: 0 if os.path.exists(BEGUN) else 100
@pytest.mark.gpu
def test_another_launch(): launch.run(None, "-c", "pass")
"""
)


def test_a_case_that_lacks_time_is_not_called_hung(check, tmp_path):
    _, text = run_sample(check, tmp_path, SLOW_SUITE)
    assert "4 out of time, 1 failed" in text and "its own cause" in text and "hung" not in text
    assert "Out of time; the case had passed with: shm on 1: `test_sample.py::test[passes]`" in text
    assert "the case was not reached: `test_sample.py::test[ends_the_launch]`, `" in text
    assert "Out of time: `test_sample.py::test_another_launch`" in text
    assert "| tests | FAILED |" in text and "in part: tests. To run" in text


def test_a_job_is_hung_only_when_it_outlasts_its_limit_without_progress(monkeypatch):
    clock = mock.Mock()
    clock.monotonic.return_value = 0
    clock.sleep = lambda _: setattr(clock.monotonic, "return_value", clock.monotonic() + 1)
    monkeypatch.setattr(launch, "time", clock)
    with (
        launch.Job(None, "-c", "import time; time.sleep(100)") as job,
        pytest.raises(pytest.fail.Exception, match="hung for 10 s"),
    ):
        job.finish(10, progress=lambda: min(clock.monotonic(), 50))
    assert clock.monotonic() == 61


def test_the_stages_name_real_folders_and_every_workload():
    assert all((running.ROOT / "tests" / name).is_dir() for name in stages.TEST_FOLDERS)
    options = [getattr(each.run, "keywords", {}) for each in stages.CHECKS]
    named = {each["words"][0] for each in options if "words" in each}
    assert named == {*workloads.WORKLOADS, "kernels"}


def answer_benchmarks(monkeypatch, ended):
    """Each writes its steps and half of its next table. Returns the commands that were run."""
    common = {"workload": "mlp", "parameters": 10, "tensors": 2}
    rows = [
        {**common, "contender": "DDP", "best_ddp": True, "overhead_ms": 1.25},
        {**common, "contender": "dpar", "best_ddp": False, "overhead_ms": 3.5},
    ]
    commands = []

    def answer(words):
        commands.append(words)
        output = Path(words[-1].removeprefix("--output="))
        output.write_text(json.dumps(["steps", rows]) + '\n["host pro')
        return ended

    answer_with(monkeypatch, answer)
    return commands


@pytest.mark.parametrize("code", [1, None])
def test_a_benchmark_that_stops_keeps_its_tables_and_verdicts(check, monkeypatch, code):
    answer_benchmarks(monkeypatch, Ended(code, "its last words"))
    bad, text = check(STAGES["mlp"])
    assert bad == (["mlp"] if code else []) and "its last words" in text
    assert "steps on 1 rank(s)\nworkload" in text and "Targets: 0 met, 1 missed." in text
    assert "mlp overhead_ms at most DDP's 3.5 1.25 1.25 MISSED" in " ".join(text.split())


def test_ranks_that_share_a_card_get_no_verdict(check, monkeypatch):
    commands = answer_benchmarks(monkeypatch, Ended(0, ""))
    _, text = check(STAGES["steps-sharing"])
    assert commands[0][1:7] == ["-n", "2", *sharing.WRAPPER]
    assert "SHARE ONE GPU" in text and "Targets" not in text
    os.environ[sharing.NCCL_REFUSES] = "1"
    assert "| steps-sharing | left out |" in check(STAGES["steps-sharing"])[1]


@pytest.mark.parametrize(("chosen", "code"), [(["good"], 0), (["good", "bad"], 1), (["both"], 1)])
def test_the_command_picks_stages_and_exits_by_their_results(monkeypatch, tmp_path, chosen, code):
    monkeypatch.setattr(stages, "PREPARATION", [])
    monkeypatch.setattr(
        stages, "CHECKS", [shell("bad", "false", group="both"), shell("good", "true", group="both")]
    )
    options = [f"--folder={tmp_path}", f"--report={tmp_path}/new/out.md", "--stages", *chosen]
    assert command_line.main(options) == code
    assert ("| bad |" in (tmp_path / "new/out.md").read_text()) == bool(code)


def test_the_driver_needs_only_the_standard_library(tmp_path):
    ended = process.run([sys.executable, "-S", "-m", "tests.gpu_check", "-h"], 60, tmp_path / "log")
    assert ended.code == 0, ended.output
