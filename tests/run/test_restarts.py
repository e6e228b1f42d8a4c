"""Which failures dpar.run retries. These scripts load no torch, so they are quick."""

import signal

import pytest

from tests.run import jobs

SCRIPT = """
    import os, signal, subprocess, sys, time, dpar

    comm, attempt = dpar.create_communicator(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if comm.rank == 0:
        print("attempt", attempt, "on", comm.size, "colorsys" in sys.modules)
    comm.set_step({step})
    comm.barrier()
    if comm.rank == comm.size - 1:
        {action}
    comm.barrier()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def run(folder, action, *options, step="attempt + 1", ranks="2", **others):
    script = SCRIPT.format(action=action, step=step)
    return jobs.run(folder, script, "-n", ranks, "--max-restarts", "2", *options, **others)


@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_a_fork_server_starts_each_attempt_and_nothing_is_left_behind(tmp_path, mpi):
    action = f"attempt < 2 and (subprocess.Popen(['sleep', '600']), {KILL})"
    result = run(tmp_path, action, "--preload", "colorsys", mpi=mpi).succeeded()
    assert result.stdout.splitlines() == [f"attempt {number} on 2 True" for number in range(3)]
    assert result.stderr.count("was killed") == 2 and "restart 2 of 2" in result.stderr


@pytest.mark.parametrize(
    ("action", "options", "attempts", "code", "text"),
    [
        ("1 / 0", {}, 3, 1, "has had all its --max-restarts of 2"),
        ("1 / 0", {"step": "5"}, 2, 1, "in the same way twice, in step 5"),
        ("1 / 0", {"step": "5", "ranks": "1"}, 2, 1, "in the same way twice, in step 5"),
        ("1 / 0", {"step": "0"}, 2, 1, "in the same way twice, soon after its start"),
        (KILL, {"step": "5"}, 2, 137, "in the same way twice, in step 5"),
        (f"1 / attempt; attempt == 1 and {KILL}", {"step": "5"}, 3, 0, "restart 2 of 2"),
        ("raise dpar.JobError('no disk')", {}, 3, 1, "rank 1 on"),
        ("raise dpar.InputError('no such label')", {}, 1, 2, "no such label"),
    ],
)
def test_only_a_failure_that_may_pass_is_retried(tmp_path, action, options, attempts, code, text):
    result = run(tmp_path, action, **options)
    assert (result.stdout.count("attempt"), result.code) == (attempts, code), result
    assert text in result.stderr


def test_kills_of_different_ranks_in_one_step_are_no_crash_loop(tmp_path):
    script = SCRIPT.format(action=KILL, step=5).replace("comm.size - 1", "attempt")
    result = jobs.run(tmp_path, script, "-n", "2", "--max-restarts", "2").succeeded()
    assert result.stderr.count("was killed in step 5") == 2


@pytest.mark.integration
@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_a_job_whose_wrapper_is_killed_is_started_again(tmp_path, mpi):
    action = "attempt or (os.kill(os.getppid(), signal.SIGKILL), time.sleep(600))"
    assert "rank 1 on" in run(tmp_path, action, mpi=mpi).succeeded().stderr


def test_a_job_whose_fork_server_is_killed_says_so(tmp_path):
    action = f"import psutil; psutil.Process().parent().parent().kill(); {KILL}"
    result = run(tmp_path, action)
    assert result.code == 1 and "fork server there has ended" in result.stderr


def test_a_preloaded_module_keeps_its_files_and_may_exit(tmp_path):
    (tmp_path / "logs.py").write_text("files = [open('log', 'a') for _ in range(30)]")
    (tmp_path / "quits.py").write_text("raise SystemExit(3)")
    script = "import logs\nfor each in logs.files: print(file=each, flush=True)"
    jobs.run(tmp_path, script, "-n", "2", "--preload", "logs,quits").succeeded()
    assert (tmp_path / "log").read_text() == "\n" * 60


def test_a_job_that_is_told_to_stop_is_not_started_again(tmp_path):
    action = (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(75)); print('ready'); time.sleep(60)"
    )
    script = SCRIPT.format(action=action, step=1)
    with jobs.start(tmp_path, script, "-n", "1", "--max-restarts", "2") as job:
        job.wait_for(lambda: "ready" in job.output()[0])
        job.process.send_signal(signal.SIGTERM)
        result = job.finish()
    assert (result.code, result.stdout.count("attempt")) == (75, 1)


@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_ranks_that_take_their_time_to_exit_keep_the_code_and_leave_no_child(tmp_path, mpi):
    script = """
        import os, subprocess, sys, time

        class Slow:
            def __del__(self, sleep=time.sleep, seconds=int(os.environ["RANK"])):
                sleep(seconds)

        slow, child = Slow(), subprocess.Popen(["sleep", "600"])
        sys.exit(2)
    """
    result = jobs.run(tmp_path, script, "-n", "2", "--max-restarts", "1", mpi=mpi)
    assert result.code == 2 and "dpar:" not in result.stderr


def test_a_request_to_stop_is_not_lost_while_the_job_starts(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "slow.py").write_text("import time; open('loading', 'w'); time.sleep(1)")
    script = """
        import signal, sys, time

        time.sleep(0.5)
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(75))
        time.sleep(600)
    """
    options = "-n", "1", "--max-restarts", "2", "--preload", "slow"
    with jobs.start(tmp_path, script, *options, env={"PYTHONPATH": f"{tmp_path}/lib"}) as job:
        job.wait_for((tmp_path / "loading").exists)
        job.process.send_signal(signal.SIGUSR1)
        assert job.finish(60)[::2] == (75, "")


def test_a_signal_that_the_script_passes_over_does_not_end_the_restarts(tmp_path):
    script = SCRIPT.format(action=f"attempt or (print('ready'), input(), {KILL})", step=1)
    with jobs.start(tmp_path, script, "-n", "1", "--max-restarts", "1", piped_input=True) as job:
        job.wait_for(lambda: "ready" in job.output()[0])
        job.process.send_signal(signal.SIGUSR1)
        job.process.communicate(b"die\n", 60)
        assert "attempt 1" in job.finish().succeeded().stdout


@pytest.mark.integration
@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ("--hosts host-a:2,host-b:1 --min-ranks 1", 0, "attempt 0 on 1"),
        ("--hosts host-a:2,host-b:2 -n 2 --min-ranks 2", 0, "attempt 0 on 2"),
        ("--hosts host-a:2,host-b:1 --min-ranks 2", 1, "no answer from host-a"),
    ],
)
def test_a_host_that_does_not_answer_is_left_out(tmp_path, options, code, text):
    limits = "--max-restarts", "1", "--host-timeout", "2", "--start-timeout", "5"
    with jobs.two_hosts() as (hosts, others):
        hosts.cut(hosts[0])
        script = SCRIPT.format(action="pass", step=1)
        result = jobs.run(tmp_path, script, *options.split(), *limits, **others)
    assert result.code == code and text in result.stdout + result.stderr, result
