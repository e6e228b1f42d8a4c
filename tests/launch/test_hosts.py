import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.hosts import INTERFACE, HostsUnavailableError, make_hosts

PROGRAM = """
import socket, numpy
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Bcast(numpy.zeros(1_000_000, "u1"))
places = world.gather((socket.gethostname(), world.Split_type(MPI.COMM_TYPE_SHARED).size))
if world.rank == 0:
    print(places)
"""


def test_ranks_talk_over_the_link_and_nothing_outlives_the_hosts():
    if shutil.which("hydra_pmi_proxy", path=Path(sys.executable).parent) is None:
        pytest.skip("MPICH is not installed")
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(make_hosts())
        except HostsUnavailableError as error:
            pytest.skip(str(error))
        command = [*hosts.mpiexec(2), sys.executable, "-c", PROGRAM]
        output = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=120)
        assert output.strip() == str([("host-a", 2)] * 2 + [("host-b", 2)] * 2)
        assert int(hosts[1].run("cat", f"/sys/class/net/{INTERFACE}/statistics/rx_bytes")) > 1e6

        idler = ["sh", "-c", "echo started; exec sleep 600"]
        process = subprocess.Popen([*hosts[0].enter(), *idler], stdout=subprocess.PIPE)
        process.stdout.readline()
    process.communicate(timeout=30)
    assert process.returncode != 0


def test_a_machine_without_the_tools_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(HostsUnavailableError, match="install iproute2"), make_hosts():
        pass
