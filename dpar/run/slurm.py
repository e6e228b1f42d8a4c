"""Restarts under srun, where MPI can start only once in each job step.

Each task becomes the fork server of one rank, which so gets that task's cores, GPUs and container.
Task 0 is also the launcher. For each attempt it starts a step of stubs, whose connections to Slurm
let the ranks start MPI.
"""

import os
import re
import shutil
import subprocess
import sys
from argparse import Namespace

from dpar.run import fork_server
from dpar.util.launch_detection import SET_ONLY_BY_MPIEXEC

# These describe one task, or would have the stubs' step ask for more than this one has.
_NOT_PASSED_ON = re.compile(r"SLURM_(CPU_BIND|MEM_BIND|MEM_PER_|NTASKS_PER_|LABELIO).*")


def is_a_task() -> bool:
    """Whether srun, and no mpiexec since, has started this process."""
    by_mpiexec = os.environ.keys() & SET_ONLY_BY_MPIEXEC
    return "SLURM_STEP_NUM_TASKS" in os.environ and not by_mpiexec


class JobStep:
    """The step that the user's srun has started. Making it returns only in task 0."""

    def __init__(self, options: Namespace) -> None:
        self.name = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        is_first = os.environ["SLURM_PROCID"] == "0"
        if shutil.which("srun") is None:
            problem = (
                "dpar: --max-restarts needs srun in the tasks too, but it is not on their PATH, as "
                "in a container. Leave the option out, and run srun in a loop as train.sbatch does."
            )
            sys.exit(problem if is_first else 0)
        server_name = f"{self.name}-{os.environ['SLURM_LOCALID']}"
        fork_server.start(server_name, options, in_a_child=is_first)
        names = _output("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
        tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
        self.nodes = [name for name, n in zip(names, tasks, strict=True) for _ in range(n)]
        for name in filter(_NOT_PASSED_ON.fullmatch, list(os.environ)):
            del os.environ[name]

    def command(self) -> list[str]:
        """The words that start a program once beside each task."""
        return [
            *("srun", "--quiet", "--overlap", "--mem=0", "--export=ALL", "--kill-on-bad-exit=1"),
            *(f"--ntasks={len(self.nodes)}", f"--nodes={len(set(self.nodes))}"),
            *("--distribution=arbitrary", f"--nodelist={','.join(self.nodes)}"),
        ]

    def dismiss(self) -> None:
        """End those of the other tasks that have no connection to the launcher."""
        _output("scancel", f"--signal={fork_server.DISMISSAL:d}", self.name)


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
