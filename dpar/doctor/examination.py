"""The order of the checks. Each part prints at once, in case the next one hangs or crashes."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from dpar import Communicator, JobError, create_communicator
from dpar.doctor import facts, problems, report, trials
from dpar.doctor.problems import Findings, Problem
from dpar.host import check_kernels, detect_launch
from dpar.util.text import say

Value = TypeVar("Value")

TIMEOUT_S = 120

_CPU_KERNELS_FIX = "Reinstall numpy and ml_dtypes. If it persists, test the host's memory."
_GPU_KERNELS_FIX = (
    "CuPy compiles them with NVRTC and the CUDA headers: pip install 'cupy-cuda13x[ctk]' (or "
    "cuda12x), and let it write to CUPY_CACHE_DIR. If values are wrong, test the GPU."
)
_FIXES = {
    "mpi": "Try another MPI library or transport, such as UCX_TLS=tcp,self. If each rank has its "
    "own container, set MPIR_CVAR_CH4_CMA_ENABLE=0.",
    "shm": 'Give the ranks of a host one /dev/shm with free space, or set backend to "mpi".',
    "nccl": "Run again with NCCL_DEBUG=INFO. Name the hosts' common network in NCCL_SOCKET_IFNAME.",
}


def examine() -> int:
    """Collective. Returns the exit code."""
    launch, mine = detect_launch(), facts.gather()
    first_on_host = launch is None or launch.local_rank == 0
    if launch is not None and first_on_host:
        print(f"Starting MPI on {mine.host}. If nothing follows, it cannot connect.", flush=True)
    try:
        world = create_communicator("mpi", device="cpu", timeout=TIMEOUT_S)
        facts.add_mpi(mine)
    except JobError as error:
        if not first_on_host:
            return 0  # Some launchers kill the speaker as soon as any process fails.
        world, mine.mpi_error = None, str(error)

    examination = _Examination(world)
    everyone = examination.from_every_rank(mine)
    examination.say(report.describe_ranks(everyone))
    examination.note(problems.judge(everyone))
    examination.say("")
    examination.attempt("CPU kernels", partial(_try_kernels, "cpu"), _CPU_KERNELS_FIX)
    if world is not None:
        examination.attempt("mpi allreduce", partial(trials.try_allreduce, world), _FIXES["mpi"])
        examination.attempt("shm allreduce", _try_shm, _FIXES["shm"])
    if any(each.gpus for each in everyone):
        if mine.mpi_error or problems.judge_gpus(everyone):
            examination.say(report.row("GPUs", "not tried, because of the problems above"))
        else:
            examination.try_gpus()
    count = examination.problems
    examination.say(f"\n{count or 'No'} problem{'s' * (count != 1)} found.")
    return int(count > 0)


class _Examination:
    def __init__(self, world: Communicator | None) -> None:
        """Without `world`, MPI is broken and this process reports on itself."""
        self._world = world
        self._rank, self._size = (0, 1) if world is None else (world.rank, world.size)
        self.problems = 0

    def from_every_rank(self, value: Value) -> list[Value]:
        return [value] if self._world is None else self._world.allgather_object(value)

    def say(self, text: str) -> None:
        if self._rank == 0:
            print(text, flush=True)

    def note(self, findings: Findings) -> None:
        self.problems += len(findings)
        if findings:
            self.say(report.describe_problems(findings).rstrip())

    def attempt(self, name: str, trial: Callable[[], str], fix: str) -> bool:
        result, problem = "", None
        try:
            result = trial()
        except Exception as error:
            in_step = isinstance(error, JobError | trials.WrongResultError)
            cause = f"{name} failed: {error if in_step else facts.describe_error(error)}"
            problem = Problem(cause, "" if isinstance(error, JobError) else fix)
            if not in_step and self._size > 1:
                # The others may be waiting for this rank, and then the job ends in a timeout.
                say(f"rank {self._rank}: {cause}")
        findings: Findings = {}
        for rank, found in enumerate(self.from_every_rank(problem)):
            if found is not None:
                findings.setdefault(found, []).append(rank)
        self.say(report.row(name, "FAILED" if findings else result))
        self.note(findings)
        return not findings

    def try_gpus(self) -> None:
        comm: Communicator

        def connect() -> str:
            nonlocal comm
            comm = create_communicator("nccl", timeout=TIMEOUT_S)
            return "ranks take " + ", ".join(comm.allgather_object(comm.device))

        if self.attempt("NCCL start-up", connect, _FIXES["nccl"]) and self.attempt(
            "GPU kernels", lambda: _try_kernels(comm.device), _GPU_KERNELS_FIX
        ):
            self.attempt("nccl allreduce", lambda: trials.try_allreduce(comm), _FIXES["nccl"])


def _try_kernels(device: str) -> str:
    try:
        check_kernels(device)
    except JobError as error:
        raise trials.WrongResultError(str(error)) from None
    return "correct"


def _try_shm() -> str:
    comm = create_communicator("shm", timeout=TIMEOUT_S)
    if comm.backend != "shm":
        raise JobError(f"the ranks fell back to plain MPI. {_FIXES['shm']}")
    return trials.try_allreduce(comm)
