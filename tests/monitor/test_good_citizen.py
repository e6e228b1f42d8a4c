"""dpar lives in someone else's process, beside their hooks, test runners and child processes."""

import os
import sys

import pytest

from dpar.util import launch_detection
from tests.monitor.test_faults import both_mpis, the_message
from tests.support import launch

START = 'import os, sys, subprocess, dpar\ncomm = dpar.create_communicator(device="cpu")\n'


def run(program, *arguments, **options):
    return launch.run(2, "-c", program, *arguments, timeout=90, **options)


def test_no_function_of_os_or_sys_is_replaced():
    program = """
import os, sys
def functions():
    return {(m, k): v for m in (os, sys) for k, v in vars(m).items() if callable(v)}
before = functions()
import dpar
assert functions() == before
dpar.create_communicator(device="cpu")
assert [key for key in before if functions()[key] != before[key]] == [(sys, "excepthook")]
"""
    run(program).succeeded()


@pytest.mark.parametrize("body", ["pass", 'dpar.create_communicator(device="cpu")'])
def test_a_pytest_run_with_an_expected_failure_succeeds(tmp_path, body):
    test = f"import dpar, pytest\n@pytest.mark.xfail\ndef test():\n    {body}\n    assert False\n"
    (tmp_path / "test_it.py").write_text(test)
    options = {"cwd": tmp_path, "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    result = launch.run(2, "-m", "pytest", "-p", "no:cacheprovider", **options).succeeded()
    assert result.stdout.count("1 xfailed") == 2
    assert "dpar:" not in result.stderr


@both_mpis
def test_a_ranks_children_cannot_end_the_job(mpi):
    program = """
import os, sys, dpar
def child(code):
    return os.waitstatus_to_exitcode(os.system(f"{sys.executable} -c 'import dpar; {code}'"))
assert child("1 / 0") == 1
comm = dpar.create_communicator(device="cpu")
if comm.rank == 0:
    assert child("1 / 0") == 1
    assert child("exit(dpar.create_communicator().size + 4)") == 5
    assert child("dpar.create_communicator(); 1 / 0") == 1
    stalls = "import os, time; os.close(2); c = dpar.create_communicator(progress_timeout=1)"
    assert child(stalls + "; time.sleep(99)") == 1
comm.barrier()
"""
    assert "dpar:" not in run(program, mpi=mpi, env={"CUDA_VISIBLE_DEVICES": ""}).succeeded().stderr


UNUSUAL_PROCESSES = {
    "a default timeout": (2, "import socket; socket.setdefaulttimeout(60)\n" + START),
    "no input": (None, "import os; os.close(0)\n" + START),
    "a NumPy timeout": (
        None,
        "import dpar, numpy; dpar.create_communicator(timeout=numpy.int64(9))",
    ),
    "an exec beside a fork": (
        None,
        START
        + "os.fork() or os.system('sleep 0.5') or os._exit(0)\nos.execlp('sleep', 'sleep', '1')",
    ),
}


@pytest.mark.parametrize("name", UNUSUAL_PROCESSES)
def test_the_monitor_leaves_an_unusual_process_alone(name):
    ranks, program = UNUSUAL_PROCESSES[name]
    assert "dpar:" not in launch.run(ranks, "-c", program, timeout=60).succeeded().stderr


def test_a_monitor_that_cannot_start_is_an_error():
    result = launch.run(
        None, "-c", "import sys; sys.executable = '/bin/false'\n" + START, timeout=60
    )
    assert result.code == 1 and "cannot start its monitor" in result.stderr


def test_a_rank_that_trains_alone_is_timed_alone():
    program = """
import time, dpar
from mpi4py import MPI
comm = dpar.create_communicator(mpi_comm=MPI.COMM_SELF, device="cpu", progress_timeout=1)
while True:
    time.sleep(600 if MPI.COMM_WORLD.rank else 0.1)
    comm.barrier()
"""
    assert the_message(run(program)).startswith("no progress")


def test_a_rank_may_start_a_job_of_its_own():
    inner = START + "assert comm.size == 2"
    program = START + "comm.rank or subprocess.run(sys.argv[1:], check=True)"
    run(program, *launch.launcher(2)[0], sys.executable, "-c", inner).succeeded()


def test_a_rank_of_an_inner_job_is_a_rank_even_if_its_launcher_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PMI_SIZE": "2", "PMI_RANK": "0"})
    launch_detection.mark_as_rank()
    monkeypatch.setattr(os, "getpid", lambda: 1)  # As in a container.
    monkeypatch.setattr(launch_detection, "ancestors", list)
    assert launch_detection.detect_launch() is None
    os.environ["PMI_RANK"] = "1"
    assert launch_detection.detect_launch().size == 2


FAILS_EARLY = """
import os, sys, dpar
os.environ["PMI_RANK"] == "1" and sys.exit(3)
dpar.create_communicator()
"""


def test_a_failure_before_start_up_gets_out_of_a_shell_script(tmp_path):
    (script := tmp_path / "run.sh").write_text('"$@"\nsleep 3\n')
    words = launch.launcher(2)[0]
    result = launch.run(None, "-c", FAILS_EARLY, prefix=[*words, "sh", script], timeout=90)
    assert "failed before start-up" in the_message(result)
    assert result.code == 3


def test_a_failure_before_start_up_gets_out_of_a_host_with_no_other_rank():
    hosts = ["-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2"]
    result = launch.run(None, "-c", FAILS_EARLY, prefix=launch.launcher(2)[0] + hosts, timeout=90)
    assert "failed before start-up" in the_message(result)


def test_a_shell_script_may_get_over_a_failed_program(tmp_path):
    (script := tmp_path / "run.sh").write_text('"$1" -c "import dpar; exit(3)"\n"$@"\n')
    result = launch.run(None, "-c", START, prefix=[*launch.launcher(2)[0], "sh", script])
    assert "dpar:" not in result.succeeded().stderr


HOOKS = {
    "buffers stderr, as torch.distributed's does": """
import contextlib, io
def hook(*error, previous=sys.excepthook):
    with contextlib.redirect_stderr(io.StringIO()) as text:
        previous(*error)
    sys.stderr.write(text.getvalue())
sys.excepthook = hook
""",
    "swallows the error": "sys.excepthook = lambda *error: None\n",
    "closes the streams": "sys.stdout.close(); sys.stderr.close()\n",
}


@pytest.mark.parametrize("hook", HOOKS)
def test_the_cause_is_printed_whatever_another_library_does(hook):
    program = START + HOOKS[hook] + "comm.rank and {}['planted' + ' cause']\ncomm.barrier()"
    assert "KeyError: 'planted cause'" in the_message(run(program))


def test_a_rank_that_leaves_between_two_communicators_is_named():
    program = START + "comm.close()\ncomm.rank or dpar.create_communicator()"
    assert "rank 1 on" in the_message(run(program))
