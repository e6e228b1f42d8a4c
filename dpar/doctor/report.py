"""The text of the doctor's report."""

from collections import defaultdict
from collections.abc import Sequence

from dpar.doctor.facts import Facts
from dpar.doctor.problems import Findings
from dpar.doctor.wording import cuda, numbered, size


def describe_ranks(everyone: Sequence[Facts]) -> str:
    """A line for each topic, or several if the ranks differ in it."""
    topics: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for facts in everyone:
        for topic, text in _topics(facts).items():
            topics[topic][text].append(facts.rank)
    lines = [row("ranks", str(len(everyone)))]
    for topic, holders in topics.items():
        for index, (text, ranks) in enumerate(holders.items()):
            where = f"{numbered('rank', ranks)}: " if len(holders) > 1 else ""
            lines.append(row("" if index else topic, where + text))
    return "\n".join(lines)


def describe_problems(findings: Findings) -> str:
    """A paragraph for each problem, with its ranks and its fix."""
    return "".join(
        f"\nProblem on {numbered('rank', ranks)}: {cause}\n" + (f"  Fix: {fix}\n" if fix else "")
        for (cause, fix), ranks in findings.items()
    )


def row(topic: str, text: str) -> str:
    """One line of the report's two columns."""
    return f"{topic:<16}{text}"


def _topics(facts: Facts) -> dict[str, str]:
    versions = facts.versions
    mpi = versions.pop("MPI") or ("broken" if facts.mpi_error else "not started")
    threads = {True: ", THREAD_MULTIPLE", False: ", no THREAD_MULTIPLE", None: ""}
    bound = len(facts.cpus) < facts.host_cpus
    binding = f"bound to {numbered('CPU', facts.cpus)}" if bound else "not bound"
    quota = "" if facts.cpu_quota is None else f", limit {facts.cpu_quota:g}"
    gpus = [f"{name} ({identity[:8]})" for identity, name in facts.gpus.items()]
    return {
        "host": facts.host,
        "launcher": facts.launcher or "none; start this with mpiexec to check MPI",
        "MPI": mpi + threads[facts.thread_multiple],
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "cores": f"{len(facts.cores)} on a host of {facts.host_cpus} CPUs, {binding}{quota}",
        "shared memory": f"{size(facts.shm_free_bytes)} free in /dev/shm",
        "GPUs": ", ".join(gpus) or "none",
        "CUDA": f"driver: {cuda(facts.driver_cuda)}; torch: {cuda(facts.torch_cuda)}",
        "CuPy": f"{facts.cupy} for {cuda(facts.cupy_cuda)}" if facts.cupy else "none",
        "NCCL": facts.nccl or "none",
    }
