"""The stages. Each takes the check and its time limit, and returns a result."""

import json
import os
import re
import shlex
import sys
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from benchmarks import running, sharing
from tests.gpu_check import facts, probe, recorder
from tests.gpu_check.driver import Stage
from tests.gpu_check.report import CUT_SHORT, FAILED, PASSED, REFUSED, Result, fenced, tail

ACCURACY = 0.97
PYTHON = (sys.executable, "-m")


def packages(check, seconds):
    prefix, summary = check.folder / "packages", check.scratch / "packages.json"
    # The installer needs `packaging`, which the node may lack.
    path = _before("PYTHONPATH", check.kit.glob("packaging-*.whl"))
    command = [*PYTHON, "tests.gpu_check.install", check.kit, prefix, summary]
    ended = check.run(command, seconds, {"PYTHONPATH": path})
    advice = "Run `make gpu-kit` for this Python ({}.{}).".format(*sys.version_info)
    if ended.code != 0:
        return _unsuccessful(ended, seconds, advice)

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


def machine(check, seconds):
    deadline, known = time.monotonic() + seconds, check.report.facts
    for topic in facts.TOPICS:
        limit = (deadline - time.monotonic()) * 0.6  # One that hangs leaves time for the rest.
        ended = check.run([*PYTHON, facts.__name__, topic], limit)
        known.update(re.findall(r"^fact: (.+?): (.*)$", ended.output, re.MULTILINE))
        if ended.code != 0:
            last_line = ended.output.strip().rpartition("\n")[2][:200]
            known[f"Unavailable: {topic}"] = "no answer" if ended.code is None else last_line
    if "GPUs" not in known:
        return Result(FAILED, "torch did not count the GPUs. Later stages assume one.")
    check.gpus = int(known["GPUs"])
    if not check.gpus:
        return Result(FAILED, "torch sees no CUDA GPU.")
    return Result(PASSED, f"{check.gpus} x {known.get('GPU 0', 'GPU')}")


def nccl_sharing(check, seconds):
    os.environ.pop(sharing.NCCL_REFUSES, None)
    if check.gpus >= 3:
        return Result(PASSED, "Not needed: each rank has its own GPU.")
    # With -m mpi4py, a rank that fails ends the other too.
    command = [*_mpiexec(2), *sharing.WRAPPER, *PYTHON, "mpi4py", "-m", probe.__name__]
    ended = check.run(command, seconds, {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")})
    if ended.code == 0:
        return Result(PASSED, "NCCL sums on 2 ranks of one GPU, over loopback sockets.")
    if probe.REACHED_NCCL not in ended.output:
        return _unsuccessful(ended, seconds, "It did not get as far as NCCL.")
    os.environ[sharing.NCCL_REFUSES] = "1"
    check.report.notices.append(
        "**NCCL refused to share a GPU.** Jobs with more ranks than GPUs used `backend=mpi`, "
        "and say nothing about NCCL."
    )
    summary = "NCCL hung" if ended.code is None else "NCCL failed"
    return Result(REFUSED, f"{summary} on 2 ranks of one GPU.", [tail(ended.output)])


def main_job(check, seconds, ranks):
    backend, wrapper = sharing.gpu_backend(ranks, check.gpus), sharing.wrapper(ranks, check.gpus)
    setting = f"`backend={backend}`{', ranks share a GPU' if wrapper else ''}."
    output = Path(tempfile.mkdtemp(dir=check.scratch))
    # dpar's watchdog should name a stuck rank before the stage is killed.
    keys = ["device=cuda", f"backend={backend}", f"output={output}", f"timeout_s={seconds / 2:.1f}"]
    command = [*_mpiexec(ranks), *wrapper, *PYTHON, "dpar.train", "configs/digits.yaml", *keys]
    ended = check.run(command, seconds)
    if ended.code != 0:
        return _unsuccessful(ended, seconds, setting)
    accuracy = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["val_accuracy"]
    summary = f"Validation accuracy {accuracy:.4f} (must exceed {ACCURACY}). {setting}"
    if accuracy > ACCURACY:
        return Result(PASSED, summary)
    return Result(FAILED, summary, [tail(ended.output)])


def gpu_tests(check, seconds, selection):
    events = Path(tempfile.mkdtemp(dir=check.scratch), "events")
    events.touch()
    # Long tracebacks print arguments, and some of those are whole environments.
    options = ["-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", recorder.__name__, "-p", "no:cacheprovider"]
    variables = {recorder.FILE: str(events), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables[recorder.DEADLINE] = str(time.time() + 0.95 * seconds)
    ended = check.run([*PYTHON, "pytest", *options, *selection], seconds, variables)

    outcomes = _outcomes(events)
    counts = Counter(event for event, _ in outcomes.values())
    summary = ", ".join(f"{count} {event}" for event, count in counts.items())
    summary = f"{summary or 'No test ran'}."
    if ended.code is None or (ended.code and not counts["failed"]) or counts["unfinished"]:
        result = _unsuccessful(ended, seconds, summary)
    elif counts[recorder.OUT_OF_TIME]:
        result = Result(CUT_SHORT, summary)
    else:
        result = Result(FAILED if counts["failed"] else PASSED, summary)
    result.details += _describe(outcomes)
    return result


def benchmarks(check, seconds):
    output = check.scratch / "benchmarks"
    ended = check.run([*PYTHON, "benchmarks.gpu", f"--output={output}"], seconds)
    tables = []
    for file in sorted(output.glob("*.json")):
        content = json.loads(file.read_text())
        setting = content.pop("setting")
        tables += [running.table(f"{name} {setting}", rows) for name, rows in content.items()]
    for table in tables:  # It would push an earlier error out of the tail.
        ended = ended._replace(output=ended.output.replace(table, ""))
    summary = f"{len(tables)} tables."
    result = Result(PASSED, summary) if ended.code == 0 else _unsuccessful(ended, seconds, summary)
    result.details += map(fenced, tables)
    return result


def _outcomes(events):
    """Each test's last event and its text."""
    outcomes = {}
    for line in events.read_text().split("\n")[:-1]:  # A kill can leave half a line.
        event, test, text = json.loads(line)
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
            more = f", and {len(tests) - 5} more" if len(tests) > 5 else ""
            blocks += [f"Failed: {', '.join(tests[:5])}{more}", tail(text)]
        elif event == "skipped":
            blocks.append("\n- ".join([f"Skipped ({text}):", *tests]))
        elif event == recorder.OUT_OF_TIME:
            blocks.append(f"{len(tests)} tests ran {text}.")
        elif event == "unfinished":
            blocks.append(f"Running when the stage ended: {tests[0]}")
    return blocks


def _unsuccessful(ended, seconds, summary):
    if ended.code is None:
        return Result(CUT_SHORT, f"Stopped after {seconds:.0f} s. {summary}", [tail(ended.output)])
    return Result(FAILED, f"Exit code {ended.code}. {summary}", [tail(ended.output)])


def _before(variable, folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _mpiexec(ranks):
    return running.mpiexec(ranks) or ["mpiexec", "-n", str(ranks)]


def _tests(*selection):
    return partial(gpu_tests, selection=["--require-gpu", *selection])


PREPARATION = [
    Stage("packages", 2, packages),
    Stage("machine", 3, machine),
    Stage("sharing", 2, nccl_sharing),
]
# In the order of what is most worth learning.
CHECKS = [
    Stage("main-2", 4, partial(main_job, ranks=2)),
    Stage("main-3", 3, partial(main_job, ranks=3)),
    Stage("kernels", 3, _tests("tests/kernels")),
    Stage("nccl", 4, _tests("tests/comm")),
    Stage("benchmarks", 4, benchmarks),
    Stage("remaining", 12, _tests("tests", "--ignore=tests/kernels", "--ignore=tests/comm")),
]
