"""The stages. Each takes the check, and returns a result."""

import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import running, sharing, targets
from tests.gpu_check import facts, probe, recorder
from tests.gpu_check.driver import TESTS, Stage
from tests.gpu_check.report import (
    CUT_SHORT,
    FAILED,
    NOT_NEEDED,
    PASSED,
    REFUSED,
    Result,
    fenced,
    tail,
)

ACCURACY = 0.97
PYTHON = (sys.executable, "-m")
_WATCHDOG_S = 30  # So that dpar names a stuck rank before the main job's allowance is spent.
_GRAPHS = ("--graphs", "--rounds=5")
_RECORDING_S = 5  # Tests stop this early, to record what their launches had found.
# Open MPI would bind the ranks of jobs that run side by side to the same cores.
_UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def packages(check):
    prefix, summary = check.folder / "packages", check.scratch / "packages.json"
    # The installer needs `packaging`, which the node may lack.
    path = _before("PYTHONPATH", check.kit.glob("packaging-*.whl"))
    command = [*PYTHON, "tests.gpu_check.install", check.kit, prefix, summary]
    ended = check.run(command, {"PYTHONPATH": path})
    advice = "Run `make gpu-kit` for this Python ({}.{}).".format(*sys.version_info)
    if ended.code != 0:
        return _unsuccessful(ended, "" if ended.code is None else advice)

    variables = {"PYTHONPATH": _before("PYTHONPATH", sorted(prefix.glob("**/*-packages")))}
    for library in prefix.glob("**/lib/libmpi.so.12"):
        variables["MPI4PY_LIBMPI"] = str(library)
        variables["PATH"] = _before("PATH", [library.parents[1] / "bin"])
        os.environ.pop("MPI4PY_MPIABI", None)  # It would override MPI4PY_LIBMPI.
    os.environ.update(variables)
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    (check.folder / "env.sh").write_text("".join(exports))

    found = json.loads(summary.read_text())
    if found["missing"]:
        return Result(FAILED, f"Missing: {', '.join(found['missing'])}. {advice}", found["notes"])
    return Result(PASSED, "Nothing is missing.", found["notes"])


def machine(check):
    def ask(topic):
        log = check.log.with_stem(f"{check.log.stem}-{topic}")
        log.write_bytes(b"")
        return replace(check, log=log).run([*PYTHON, facts.__name__, topic])

    with ThreadPoolExecutor(len(facts.TOPICS)) as pool:
        answers = dict(zip(facts.TOPICS, pool.map(ask, facts.TOPICS), strict=True))
    known = check.report.facts
    for topic, ended in answers.items():
        known.update(re.findall(r"^fact: (.+?): (.*)$", ended.output, re.MULTILINE))
        if ended.code != 0:
            last_line = ended.output.strip().rpartition("\n")[2][:200]
            known[f"Unavailable: {topic}"] = "no answer" if ended.code is None else last_line
    if "GPUs" not in known:
        status = CUT_SHORT if answers["torch"].code is None else FAILED
        return Result(status, "torch did not count the GPUs. Later stages assume one.")
    if not check.gpus:
        return Result(FAILED, "torch sees no CUDA GPU.")
    return Result(PASSED, f"{check.gpus} x {known.get('GPU 0', 'GPU')}")


def nccl_sharing(check):
    os.environ.pop(sharing.NCCL_REFUSES, None)
    if check.gpus >= 3:
        return Result(PASSED, "Not needed: each rank has its own GPU.")
    # With -m mpi4py, a rank that fails ends the other too.
    command = [*_mpiexec(2), *sharing.WRAPPER, *PYTHON, "mpi4py", "-m", probe.__name__]
    ended = check.run(command, {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")})
    if ended.code == 0:
        return Result(PASSED, "NCCL sums on 2 ranks of one GPU, over loopback sockets.")
    hung = probe.HUNG in ended.output
    if ended.code is None and not hung:
        return _unsuccessful(ended, "Later stages assume that NCCL shares a GPU.")
    if probe.REACHED_NCCL not in ended.output:
        return _unsuccessful(ended, "It did not get as far as NCCL.")
    os.environ[sharing.NCCL_REFUSES] = "1"
    check.report.notices.append(
        "**NCCL refused to share a GPU.** Jobs with more ranks than GPUs used `backend=mpi`, "
        "and say nothing about NCCL."
    )
    summary = f"NCCL hung for {probe.LIMIT_S} s" if hung else "NCCL failed"
    return Result(REFUSED, f"{summary} on 2 ranks of one GPU.", [tail(ended.output)])


def main_job(check, ranks):
    backend, wrapper = sharing.gpu_backend(ranks, check.gpus), sharing.wrapper(ranks, check.gpus)
    setting = f"`backend={backend}`{', ranks share a GPU' if wrapper else ''}."
    output = Path(tempfile.mkdtemp(dir=check.scratch))
    keys = ["device=cuda", f"backend={backend}", f"output={output}", f"timeout_s={_WATCHDOG_S}"]
    command = [*_mpiexec(ranks), *wrapper, *PYTHON, "dpar.train", "configs/digits.yaml", *keys]
    ended = check.run(command)
    if ended.code != 0:
        return _unsuccessful(ended, setting)
    accuracy = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["val_accuracy"]
    summary = f"Validation accuracy {accuracy:.4f} (must exceed {ACCURACY}). {setting}"
    if accuracy > ACCURACY:
        return Result(PASSED, summary)
    return Result(FAILED, summary, [tail(ended.output)])


def gpu_tests(check, selection):
    events = Path(tempfile.mkdtemp(dir=check.scratch), "events")
    events.touch()
    # Long tracebacks print arguments, and some of those are whole environments.
    options = ["-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", recorder.__name__, "-p", "no:cacheprovider"]
    variables = {recorder.FILE: str(events), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables[recorder.DEADLINE] = str(time.time() + check.seconds_left - _RECORDING_S)
    ended = check.run([*PYTHON, "pytest", *options, *selection], variables | _UNBOUND)

    outcomes = _outcomes(events)
    counts = Counter(event for event, _ in outcomes.values())
    summary = ", ".join(f"{count} {event}" for event, count in counts.items())
    summary = f"{summary or 'No test ran'}."
    if ended.code is None or (ended.code and not counts["failed"]) or counts["unfinished"]:
        result = _unsuccessful(ended, summary)
    else:
        result = Result(CUT_SHORT if counts[recorder.OUT_OF_TIME] else PASSED, summary)
    if counts["failed"]:
        result.status, result.is_partial = FAILED, result.status == CUT_SHORT
    result.details += _describe(outcomes)
    return result


def benchmark(check, words, ranks=None):
    """By default, on every GPU. With one, NCCL moves nothing, and that needs no mpiexec."""
    ranks = ranks or check.gpus
    wrapper = sharing.wrapper(ranks, check.gpus)
    output = Path(tempfile.mkdtemp(dir=check.scratch), "tables")
    output.touch()
    launcher = [*_mpiexec(ranks), *wrapper] if ranks > 1 else []
    command = [*launcher, *PYTHON, "benchmarks.gpu", *words, f"--output={output}"]
    ended = check.run(command, running.KEEP_FREED_MEMORY | running.QUIET | dict(os.environ))

    tables = dict(_json_lines(output))
    judges = {} if wrapper else {"steps": targets.on_gpu, "graphed steps": targets.of_graphs}
    verdicts = [row for title in judges.keys() & tables for row in judges[title](tables[title])]
    summary = f"Measured: {', '.join(tables) or 'nothing'}."
    if verdicts:
        met = sum(row["result"] == "met" for row in verdicts)
        summary += f" Targets: {met} met, {len(verdicts) - met} missed."
    result = Result(PASSED, summary) if ended.code == 0 else _unsuccessful(ended, summary)
    setting = f"on {ranks} rank(s)"
    if wrapper:
        setting += " that SHARE ONE GPU over loopback sockets: not the speed of several GPUs"
    for title, rows in tables.items():
        result.details.append(fenced(running.table(f"{title} {setting}", rows)))
    result.targets = verdicts
    return result


def steps_sharing_a_gpu(check):
    """Its worth is that each contender's result is checked after real sums over NCCL."""
    if check.gpus > 1:
        return Result(NOT_NEEDED, "The other benchmarks sum over several GPUs.")
    if sharing.gpu_backend(2, check.gpus) != "nccl":
        return Result(NOT_NEEDED, "NCCL refused to share a GPU.")
    return benchmark(check, ["small resnet", "--rounds=1"], ranks=2)


def compiled_steps(check):
    if not (find_spec("triton") and shutil.which("gcc")):
        return Result(NOT_NEEDED, "torch.compile needs Triton and gcc.")
    return benchmark(check, ["compiled"])


def _json_lines(path):
    return map(json.loads, path.read_text().split("\n")[:-1])  # A kill can leave half a line.


def _outcomes(events):
    """Each test's last event and its text."""
    outcomes = {}
    for event, test, text in _json_lines(events):
        if event == "skipped" and text.startswith("could not import"):
            event = "failed"  # No test may be left out for a missing package.
        elif event == "skipped" and text.startswith(recorder.OUT_OF_TIME):
            event = recorder.OUT_OF_TIME
        outcomes[test] = event, text
    return outcomes


def _describe(outcomes):
    # The cases of one launch often all fail with the same text.
    groups = defaultdict(list)
    for test, outcome in outcomes.items():
        groups[outcome].append(f"`{test}`")
    blocks = []
    for (event, text), tests in sorted(groups.items()):
        if event == "failed":
            blocks += [f"Failed: {_some(tests)}", tail(text)]
        elif event == "skipped":
            blocks.append("\n- ".join([f"Skipped ({text}):", *tests]))
        elif event == recorder.OUT_OF_TIME:
            blocks.append(f"{text[0].upper()}{text[1:]}: {_some(tests)}")
        elif event == "not reached":
            blocks.append(f"Not reached: {_some(tests)}")
        elif event == "unfinished":
            blocks.append(f"Running when the stage ended: {tests[0]}")
    return blocks


def _some(tests):
    return ", ".join(tests[:5]) + (f", and {len(tests) - 5} more" if len(tests) > 5 else "")


def _unsuccessful(ended, summary):
    if ended.code is None:
        return Result(CUT_SHORT, f"Out of time. {summary}", [tail(ended.output)])
    return Result(FAILED, f"Exit code {ended.code}. {summary}", [tail(ended.output)])


def _before(variable, folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _mpiexec(ranks):
    return running.mpiexec(ranks) or ["mpiexec", "-n", str(ranks)]


def _benchmark(name, allowance, *words, **options):
    return Stage(name, allowance, partial(benchmark, words=words, **options), "benchmarks")


def _tests(name, *selection):
    run = partial(gpu_tests, selection=["--require-gpu", *selection])
    return Stage(f"test-{name}", math.inf, run, TESTS, side_by_side=True)


# Each of these folders of tests has a stage. The last stage takes all the others.
TEST_FOLDERS = (
    *("kernels", "nn", "graphs", "comm", "train"),
    *("checkpoint", "data", "distributed", "horovod"),
)
_KERNEL_TESTS, *_OTHER_TESTS = (_tests(name, f"tests/{name}") for name in TEST_FOLDERS)

PREPARATION = [
    Stage("packages", 60, packages),
    Stage("machine", 60, machine),
    Stage("sharing", 50, nccl_sharing),
]
# In the order of what is most worth learning.
CHECKS = [
    Stage("main-2", 75, partial(main_job, ranks=2), "main"),
    Stage("main-3", 75, partial(main_job, ranks=3), "main"),
    _benchmark("mlp", 45, "mlp", "--profile"),
    _benchmark("tiny-tensors", 70, "tiny tensors", "--profile"),
    _benchmark("gpt-2", 90, "gpt-2", "--profile"),
    _benchmark("small-resnet", 70, "small resnet", "--profile"),
    _benchmark("graphs-small-resnet", 120, "small resnet", *_GRAPHS),
    _benchmark("graphs-mlp", 60, "mlp", *_GRAPHS),
    _benchmark("resnet-50", 100, "resnet-50"),
    _benchmark("large-mlp", 45, "large mlp"),
    _benchmark("transformer", 45, "transformer"),
    _benchmark("resnet", 45, "resnet"),
    _benchmark("small-resnet-nchw", 70, "small resnet, NCHW"),
    _benchmark("graphs-tiny-tensors", 120, "tiny tensors", *_GRAPHS),
    _benchmark("graphs-transformer", 120, "transformer", *_GRAPHS),
    _benchmark("graphs-resnet", 120, "resnet", *_GRAPHS),
    _benchmark("graphs-large-mlp", 60, "large mlp", *_GRAPHS),
    _benchmark("kernels", 45, "kernels", ranks=1),
    Stage("steps-sharing", 70, steps_sharing_a_gpu, "benchmarks"),
    Stage("compiled", 120, compiled_steps, "benchmarks"),
    # They race the host against the device, and one takes much of its memory.
    _KERNEL_TESTS._replace(allowance=60, side_by_side=False),
    *_OTHER_TESTS,
    _tests("remaining", "tests", *(f"--ignore=tests/{name}" for name in TEST_FOLDERS)),
]
