import json
import os

import pytest

from dpar import JobError
from dpar.run import mpiexec
from dpar.run.arguments import parse
from tests.run import jobs
from tests.support import launch

DESCRIBE = """
    import json, os, sys
    import neighbour
    seen = {"argv": sys.argv[1:], "name": __name__, "path": sys.path[0], "env": dict(os.environ)}
    seen |= {"cores": len(os.sched_getaffinity(0)), "torch": "torch" in sys.modules}
    with open(f"seen-{os.environ['RANK']}.json", "w") as file:
        json.dump(seen, file)
"""
ARGUMENTS = ["-n", ":", "--mca", "a b", "", "--help", "--", "é%41\n'\""]


def seen(folder, ranks):
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_each_rank_gets_torchruns_variables_and_the_scripts_arguments(tmp_path, mpi):
    (tmp_path / "neighbour.py").touch()
    env = {"MY_SETTING": "a, b=c"}
    jobs.run(tmp_path, DESCRIBE, "-n", "3", mpi=mpi, arguments=ARGUMENTS, env=env).succeeded()

    ranks = seen(tmp_path, 3)
    for rank, each in enumerate(ranks):
        expected = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}
        expected |= {"GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", **env}
        expected |= {name: ranks[0]["env"][name] for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID")}
        assert {name: each["env"][name] for name in expected} == {
            name: str(value) for name, value in expected.items()
        }
        assert (each["argv"], each["name"], each["path"]) == (ARGUMENTS, "__main__", str(tmp_path))
        assert each["cores"] == len(os.sched_getaffinity(0)) and not each["torch"]


def test_it_needs_no_name_that_condas_python_lacks(tmp_path):
    """That Python is built against old headers of Linux."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, socket\n"
        "vars(os).pop('memfd_create', None), vars(socket).pop('TCP_USER_TIMEOUT', None)"
    )
    script = "import os; print(hasattr(os, 'memfd_create'))"
    env = {"PYTHONPATH": os.pathsep.join([str(site), str(launch.ROOT)])}
    assert jobs.run(tmp_path, script, "-n", "2", env=env).succeeded().stdout == "False\n" * 2


@pytest.mark.parametrize("ranks", [None, 2])
def test_without_n_it_only_runs_the_module(tmp_path, ranks):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "random.py").write_text("raise SystemExit('this hid the real one')")
    (tmp_path / "describe.py").write_text(DESCRIBE.replace("\n    ", "\n"))
    launch.run(ranks, "-m", "dpar.run", "-m", "describe", "-n", "5", cwd=tmp_path).succeeded()
    for each in seen(tmp_path, ranks or 1):
        assert each["argv"] == ["-n", "5"] and each["env"]["WORLD_SIZE"] == str(ranks or 1)


AS_PYTHON = """
import atexit, os, pickle, sys, multiprocessing
class Own: pass
assert sys.modules["__mp_main__"].Own is Own  # Where a spawned worker's results are looked up.
atexit.register(lambda: print(len(pickle.dumps(Own())) > 0, repr(sys.stdin.read()), sys.argv[0]))
never_closed = open("log-" + os.environ["RANK"], "w")
never_closed.write("flushed")
"""


@pytest.mark.parametrize("words", [["job/__main__.py"], ["job"], ["-m", "job"]], ids=" ".join)
def test_the_script_stays_main_to_the_end_and_no_rank_waits_for_input(tmp_path, words):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(AS_PYTHON)
    result = launch.run(None, "-m", "dpar.run", "-n", 2, *words, cwd=tmp_path).succeeded()
    program = tmp_path / "job/__main__.py" if "-m" in words else words[0]
    assert result.stdout == f"True '' {program}\n" * 2
    assert [path.read_text() for path in tmp_path.glob("log-*")] == ["flushed"] * 2


def test_n_under_another_launcher_is_refused(tmp_path):
    result = launch.run(2, "-m", "dpar.run", "-n", "2", "-m", "this", cwd=tmp_path)
    assert result.code == 2 and "has already started 2 ranks; leave out -n" in result.stderr


def test_restarts_under_mpiexec_are_refused(tmp_path):
    result = launch.run(1, "-m", "dpar.run", "--max-restarts", "1", "-m", "this", cwd=tmp_path)
    assert result.code == 2 and "needs -n, --hosts or srun" in result.stderr


TORCHRUN_SCRIPT = """
    import os, subprocess, sys
    os.environ["OMP_NUM_THREADS"] = "2"
    import torch
    from torch.distributed import *

    assert torch.get_num_threads() == min(2, os.cpu_count())
    for asked in sys.argv[1:]:
        init_process_group(asked or None)
        other = new_group([0, 1], backend="gloo")
        all_reduce(total := torch.ones(1), group=other)
        monitored_barrier(other)
        assert total == 2 and get_backend(other) == "gloo"
        assert get_backend() == (asked or "undefined")
        print(type(group.WORLD).__module__, type(other).__module__)
        destroy_process_group()
    child = "import dpar; assert dpar.create_communicator(device='cpu').size == 1"
    subprocess.run([sys.executable, "-c", child], check=True)
"""


def test_dpar_serves_torchs_back_ends_under_their_own_names(tmp_path):
    asked = ["gloo", "gloo", "nccl", "", "cpu:gloo,cuda:nccl", "mpi"]
    result = jobs.run(tmp_path, TORCHRUN_SCRIPT, "-n", "2", arguments=asked).succeeded()
    assert result.stdout.split() == ["dpar.adapters.process_group"] * 4 * len(asked)
    assert result.stderr.count("served by dpar") == 1 and "--backend torch" in result.stderr


def test_a_flag_keeps_torchs_own(tmp_path):
    options = "-n", "2", "--backend", "torch"
    result = jobs.run(tmp_path, TORCHRUN_SCRIPT, *options, arguments=["gloo"]).succeeded()
    assert result.stdout.count("torch.distributed") == 4 and "dpar" not in result.stdout
    assert "served by dpar" not in result.stderr


@pytest.mark.parametrize(
    ("words", "placed"),
    [
        ("-n 5 --hosts a,b", [("a", 3), ("b", 2)]),
        ("-np 1 --hosts a,b,", [("a", 1)]),
        ("--hosts a:2,me@b.example:4", [("a", 2), ("me@b.example", 4)]),
        ("-n 3 --hosts a:2,b:4,c:1", [("a", 2), ("b", 1)]),
    ],
)
def test_ranks_are_placed_on_the_hosts_in_blocks(words, placed):
    options = parse([*words.split(), "-m", "job"])
    assert options.hosts == placed and options.ranks == sum(slots for _, slots in placed)


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("-n 2", "name a script"),
        ("-n 2 missing.py", "there is no script missing.py"),
        ("-n 0 -m job", "at least one rank"),
        ("-n two -m job", "a whole number"),
        ("--nproc_per_node=2 -m job", "In place of torchrun's"),
        ("--nproc-per-node 2 job.py", "In place of torchrun's"),
        ("--hosts a,b -m job", "give every host its slots"),
        ("-n 3 --hosts a:2,b -m job", "give every host its slots"),
        ("-n 3 --hosts a:2 -m job", "only 2 slots"),
        ("-n 1 --hosts=-oProxyCommand=x -m job", "is not a HOST"),
        ("-n 2 --debug-rank 2 -m job", "below the number of ranks"),
        ("-n 2 --max-restarts 1 --min-ranks 1 -m job", "needs --hosts"),
        ("--hosts a:2 --max-restarts 1 --min-ranks 3 -m job", "cannot exceed"),
        ("-n 2 --preload troch -m job", "troch, which is not installed"),
        ("-n 2 --grace nan -m job", "positive number of seconds"),
    ],
)
def test_a_wrong_command_line_is_named(words, text, capsys):
    with pytest.raises(SystemExit) as stop:
        parse(words.split())
    assert stop.value.code == 2 and text in capsys.readouterr().err


def test_the_mpiexec_of_another_mpi_is_passed_over(tmp_path, monkeypatch):
    """As on Debian, where both are in one folder."""
    (tmp_path / "bin").mkdir()
    for name, says in [("mpiexec", "HYDRA build details"), ("mpiexec.openmpi", "(Open MPI) 4.1")]:
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{says}'\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", "")
    library = tmp_path / "lib" / "x86_64-linux-gnu" / "libmpi.so"
    assert mpiexec._find_mpiexec("Open MPI", library).endswith("bin/mpiexec.openmpi")
    assert mpiexec._find_mpiexec("MPICH", library).endswith("bin/mpiexec")
    (tmp_path / "bin" / "mpiexec.openmpi").unlink()
    with pytest.raises(JobError, match="neither beside it nor on PATH"):
        mpiexec._find_mpiexec("Open MPI", library)


ACROSS_HOSTS = """
    import os, signal, socket, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(total := torch.ones(100_000))
    dist.all_to_all_single(parts := torch.empty(size), torch.full([size], float(rank)))
    assert total[-1] == size and parts.tolist() == list(range(size))
    names = "RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR", "MY_SETTING"
    print(socket.gethostname(), *map(os.environ.get, names))
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit(75)))
    dist.barrier()
    print("ready")
    time.sleep(100)
"""


@pytest.mark.integration
@pytest.mark.parametrize("mpi", jobs.MPIS)
def test_a_job_on_two_hosts_trains_and_stops(tmp_path, mpi):
    with jobs.two_hosts(mpi, MY_SETTING="passed") as (_, others):
        options = "-n", "3", "--hosts", "host-a,host-b"
        with jobs.start(tmp_path, ACROSS_HOSTS, *options, **others) as job:
            job.wait_for(lambda: job.output()[0].count("ready") == 3)
            job.process.terminate()
            result = job.finish()
    assert result.code == 75, result
    assert sorted(result.stdout.splitlines()) == [
        "host-a 0 0 0 host-a passed",
        "host-a 1 1 0 host-a passed",
        "host-b 2 0 1 host-a passed",
        *["ready"] * 3,
        *["saved"] * 3,
    ]
