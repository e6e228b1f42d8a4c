"""What a job needs of its host, and leaves on it. Each has namespaces of its own."""

import subprocess

import pytest

from dpar.run import mpiexec, relay
from dpar.run.arguments import Host
from tests.run import jobs
from tests.support import launch


def unshared(option, set_up, afterwards=":"):
    words = [
        "unshare",
        option,
        "sh",
        "-c",
        f'{set_up} || exit; "$@"; c=$?; {afterwards}; exit $c',
        "sh",
    ]
    if subprocess.run([*words, "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces")
    return words


def with_dev_shm(size):
    return unshared("--mount", f"mount -t tmpfs -o size={size} tmpfs /dev/shm", "ls /dev/shm")


KILLED = "import os, dpar; dpar.create_communicator().rank and os.kill(os.getpid(), 9)"


def test_a_crash_leaves_nothing_in_dev_shm():
    result = launch.run(2, "-c", KILLED, prefix=with_dev_shm("64m"))
    assert "was killed" in result.stderr and "mpich_shm" not in result.stdout
    assert "/dev/shm" not in result.stderr


def test_a_dev_shm_that_crashes_mpi_is_named(tmp_path):
    result = jobs.run(tmp_path, "", "-n", "2", prefix=with_dev_shm("16m"))
    assert result.code == 139 and "/dev/shm has only" in result.stderr, result


LISTENERS = """
    import os, psutil, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    print(*{each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"})
    dist.barrier()
"""


def test_a_job_on_one_host_listens_only_on_loopback(tmp_path):
    links = "ip link set lo up && ip link add v0 up type veth && ip addr add 192.0.2.1/24 dev v0"
    result = jobs.run(tmp_path, LISTENERS, "-n", "2", prefix=unshared("--net", links))
    assert result.succeeded().stdout.split() == ["127.0.0.1"] * 2


def test_a_host_with_only_ipv6_reaches_the_coordinator():
    program = """
from dpar.monitor import channel, server
listener, invitation = channel.listen(10, is_one_host=False)
control = server.ControlServer()
control.listen(listener, invitation)
monitor = invitation.connect("monitor")
while not control.monitors:
    list(control.receive(1))
print(monitor.socket.getpeername()[0])
"""
    prefix = unshared("--net", "ip link set lo up && ip address add 2001:db8::1/64 dev lo nodad")
    result = launch.run(None, "-c", program, prefix=prefix, env={"DPAR_RUN_ADDRESS": "2001:db8::1"})
    assert result.succeeded().stdout == "2001:db8::1\n"


def test_a_closed_output_ends_the_job_once(tmp_path):
    script = "import time\nwhile True: print(1); time.sleep(0.05)"
    head = ["bash", "-c", 'set -o pipefail; "$@" | head -1', "bash"]
    result = jobs.run(tmp_path, script, "-n", "2", "--max-restarts", "3", prefix=head)
    assert result.code == 141 and "closed the pipe" in result.stderr, result
    assert "starting the job again" not in result.stderr


def test_many_variables_and_arguments_and_any_output_get_through(tmp_path):
    script = "import os, sys; os.write(1, b'\\0' + (os.environ['V599'] + sys.argv[-1]).encode())"
    env = {f"V{number}": "v" for number in range(600)}
    result = jobs.run(tmp_path, script, "-n", "1", arguments=range(300), env=env)
    assert result.succeeded().stdout == "\0v299"


# PyPI's MPIs have no CUDA, so this shows what one that had would be told as it loads.
AS_MPI_LOADS = """
import os, sys
def report(event, arguments):
    if event == "import" and arguments[0] == "mpi4py.MPI" and "PMI_RANK" in os.environ:
        print(os.environ["MPIR_CVAR_ENABLE_GPU"], os.environ["UCX_MODULES"], flush=True)
sys.addaudithook(report)
"""


def test_mpi_is_kept_from_starting_cuda_unless_the_user_says_otherwise(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_MPI_LOADS)
    env = {"PYTHONPATH": f"{tmp_path}:{launch.ROOT}", "UCX_MODULES": "all"}
    script = "import os; print(os.environ.get('MPIR_CVAR_ENABLE_GPU'), os.environ['UCX_MODULES'])"
    lines = jobs.run(tmp_path, script, "-n", "1", env=env).succeeded().stdout.splitlines()
    assert (lines[0], lines[-1]) == ("0 all", "None all")


def test_hydra_gets_its_hosts_in_a_file_as_intels_needs(tmp_path, monkeypatch):
    (fake := tmp_path / "mpiexec").write_text(
        f'#!/bin/sh\n(echo $I_MPI_PIN; cat "$2") > {tmp_path}/seen'
    )
    fake.chmod(0o755)
    monkeypatch.setattr(mpiexec, "_installation", lambda: ("Intel MPI", 2021, str(fake)))
    mpi_launcher = mpiexec.mpiexec(3, [Host("a", 2), Host("b", 1)], ["true"])
    assert mpi_launcher.code == 0 and (tmp_path / "seen").read_text() == "0\na:2\nb:1\n"


def test_a_long_line_is_labelled_once_and_never_held_whole(tmp_path, monkeypatch):
    text = b"a\r" + b"x" * 10**6 + b"\nb"
    (tmp_path / "output").write_bytes(text)
    writes = []
    monkeypatch.setattr(relay, "_write", lambda target, data: target == 1 and writes.append(data))
    with open(tmp_path / "output") as source:
        relay.copy(source.fileno(), 1, b"> ", -1)
    assert b"".join(writes) == b"> a\r> " + text[2:-1] + b"> b"
    assert max(map(len, writes)) < 200_000
