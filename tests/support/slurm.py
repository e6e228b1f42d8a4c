"""A real Slurm with two nodes, on the hosts that `make_hosts` makes from namespaces.

    with make_cluster() as cluster:
        srun = cluster.words("srun", "--mpi=pmi2", "--nodes=2", "--ntasks=4")
        run(None, "job.py", prefix=srun, env=cluster.variables)

The controller and Slurm's commands run on a third host. Only the hosts can reach the daemons, so
these ask for no authentication. All of them end with the hosts, even after SIGKILL.

Each node has two CPUs. MPICH runs with --mpi=pmi2, and Open MPI with --mpi=pmix, whose plugin
loads a library by a name that only libpmix-dev has.
"""

import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.hosts import INTERFACE, Host, HostsUnavailableError, make_hosts

NODES = ("host-a", "host-b")
_LOGIN = "login"
_CONFIGURATION = """
ClusterName=dpar
SlurmctldHost={login}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/{login}.pid
SlurmctldLogFile={folder}/{login}.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
TmpFS=/dev/shm
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
# The nodes claim what is written here. Binding tasks fails if they claim more cores than exist.
SlurmdParameters=config_overrides
NodeName={nodes} Sockets=1 CoresPerSocket=2 ThreadsPerCore=1 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, login: Host, nodes: list[Host], folder: Path) -> None:
        self.login, self.nodes, self.folder = login, nodes, folder
        self.variables = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            # Or UCX sees one kernel, and goes round the link through shared memory.
            "UCX_TLS": "tcp,self",
            "GLOO_SOCKET_IFNAME": INTERFACE,
        }

    def words(self, *command: str) -> list[str]:
        """The words that run a command, such as srun, in the current folder with `variables`.

        The process that they start passes no signal on to the command: use scancel.
        """
        return [*self.login.enter(), *self._settings(), *command]

    def run(self, *command: str) -> str:
        return self.login.run(*self._settings(), *command)

    def logs(self) -> str:
        return "\n".join(f"{log.name}:\n{log.read_text()}" for log in self.folder.glob("*.log"))

    def _settings(self) -> list[str]:
        return [f"{name}={value}" for name, value in self.variables.items()]

    def _start(self) -> None:
        self.run("slurmctld")
        for node in self.nodes:
            (self.folder / node.name).mkdir()
            node.run(*self._settings(), "slurmd")
        deadline = time.monotonic() + 30
        states = ["sinfo", "--noheader", "--Node", "--format=%T"]
        while self.run(*states).split() != ["idle"] * len(self.nodes):
            if time.monotonic() > deadline:
                raise RuntimeError("its nodes did not come up")
            time.sleep(0.1)


@contextmanager
def make_cluster():
    """An idle cluster. Leaving the block kills its daemons, its jobs and its commands."""
    for tool in ("slurmctld", "slurmd", "srun"):
        if shutil.which(tool) is None:
            packages = "slurmctld, slurmd and slurm-client"
            raise HostsUnavailableError(f"{tool} is missing; install {packages}")
    with (
        tempfile.TemporaryDirectory(prefix="dpar-slurm-") as name,
        make_hosts((*NODES, _LOGIN)) as (*nodes, login),
    ):
        folder = Path(name)
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(folder=folder, login=_LOGIN, nodes=",".join(NODES))
        )
        # Nothing here uses cgroups, but slurmd loads a plugin, and the one for v2 needs systemd.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        cluster = Cluster(login, nodes, folder)
        try:
            cluster._start()
        except RuntimeError as error:
            raise HostsUnavailableError(f"cannot start Slurm: {error}\n{cluster.logs()}") from None
        yield cluster
