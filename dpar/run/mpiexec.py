"""Finds the mpiexec of the MPI library that the ranks will load, and runs it."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from dpar import JobError
from dpar.monitor.channel import ADDRESS_VARIABLE
from dpar.run.arguments import Host
from dpar.util.mpi_library import missing_library

_OPEN_MPI = "Open MPI"
# What `--version` prints. MPICH's relatives, such as MVAPICH and Intel MPI, use its Hydra.
_SIGNATURES = {True: r"Open MPI|OpenRTE", False: r"HYDRA|Intel\(R\) MPI"}
# Debian keeps both MPIs in one folder, and `mpiexec` is a link to either.
_NAMES = {
    True: ("mpiexec.openmpi", "mpiexec"),
    False: ("mpiexec.mpich", "mpiexec.hydra", "mpiexec"),
}
# Open MPI passes on its own, and these describe one host or one login.
_NOT_PASSED_ON = re.compile(r"(OMPI|PRTE|PMIX|SLURM|SSH)_.*|HOSTNAME|DISPLAY|TMPDIR|_|.*\W.*")
_FOR_PYTHON = re.compile(r"PATH|HOME|LANG|LC_|LD_|PYTHON|DPAR_")


class MpiLauncher:
    """A running mpiexec or srun."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], *, quiet: bool = False
    ) -> None:
        self.name = Path(command[0]).name
        self.host_file: object = None  # Deleted with this object.
        output = subprocess.DEVNULL if quiet else None
        self._process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # So it does not get the terminal's Ctrl-C.
        )
        self._descendants: list[psutil.Process] = []

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def code(self) -> int:
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def note_descendants(self) -> None:
        """For `end` to kill. An ssh to a lost host, for one, outlives mpiexec."""
        if not self.has_ended():
            with suppress(psutil.Error):
                self._descendants = psutil.Process(self._process.pid).children(recursive=True)

    def end(self, patience_s: float = 1) -> None:
        """It first has time to forward the ranks' last output, and then to remove its files."""
        for insist in (self._process.terminate, self._process.kill):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience_s)
            insist()
        self._process.wait()
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()


def mpiexec(
    ranks: int,
    hosts: Sequence[Host],
    program: Sequence[str],
    variables: Mapping[str, str] = os.environ,
    *,
    quiet: bool = False,
) -> MpiLauncher:
    """Start `program` on each rank, bound to no core."""
    vendor, version, path = _installation()
    places = [f"{host.name}:{host.slots}" for host in hosts or [Host("localhost", ranks)]]
    host_file = None
    if vendor == _OPEN_MPI:
        words = [path, "--bind-to", "none", "--oversubscribe"]
        words += ["--output", ":raw"] if version >= 5 else []  # Or it holds back a prompt.
        words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        words += ["--host", ",".join(places)]
        for name in sorted(variables):
            words += [] if _NOT_PASSED_ON.fullmatch(name) else ["-x", name]
    elif not hosts and (forker := shutil.which("mpiexec.gforker", path=Path(path).parent)):
        # Hydra would listen on every interface. This takes few variables, but a stub needs few.
        words, variables = [forker], {n: v for n, v in variables.items() if _FOR_PYTHON.match(n)}
        program = ["sh", "-c", 'MPI_LOCALRANKID=$PMI_RANK exec "$@"', "sh", *program]
    else:  # Intel's takes "a:2" in -hosts for a name, and warns of -bind-to.
        words, variables = [path], {"I_MPI_PIN": "0", **variables, "HYDRA_BINDING": "none"}
        host_file = tempfile.NamedTemporaryFile("w", prefix="dpar-hosts-")  # noqa: SIM115
        print(*places, sep="\n", file=host_file, flush=True)
        words += ["-machinefile", host_file.name, *([] if hosts else ["-launcher", "fork"])]
        if address := os.environ.get(ADDRESS_VARIABLE):
            words += ["-localhost", address]
    mpi_launcher = MpiLauncher([*words, "-n", str(ranks), *program], variables, quiet=quiet)
    mpi_launcher.host_file = host_file
    return mpi_launcher


@cache
def _installation() -> tuple[str, int, str]:
    """The vendor, the major version and the mpiexec."""
    vendor, version, library = _loaded_library()
    return vendor, version, _find_mpiexec(vendor, library)


def _loaded_library() -> tuple[str, int, Path | None]:
    """The vendor, major version and file of mpi4py's library. This does not start MPI."""
    import mpi4py

    mpi4py.rc(initialize=False, finalize=False)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JobError(missing_library(error)) from None
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = re.search(r" (/.*/libmpi(?:ch)?\.so[\d.]*)$", maps, re.MULTILINE)
    vendor, (version, *_) = MPI.get_vendor()
    return vendor, version, Path(found[1]) if found else None


def _find_mpiexec(vendor: str, library: Path | None) -> str:
    is_open_mpi = vendor == _OPEN_MPI
    for candidate in _candidates(_NAMES[is_open_mpi], library):
        with suppress(OSError, subprocess.TimeoutExpired):
            answer = subprocess.run(
                [candidate, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
            )
            if re.search(_SIGNATURES[is_open_mpi].encode(), answer.stdout + answer.stderr):
                return candidate
    raise JobError(
        f"the MPI library is {vendor}'s ({library or 'its file is unknown'}), but its mpiexec is "
        "neither beside it nor on PATH. Put it on PATH, or start the ranks yourself and leave "
        "out -n, as in `srun python -m dpar.run script.py`."
    )


def _candidates(names: Sequence[str], library: Path | None) -> Iterator[str]:
    """Those in the library's own installation come first."""
    prefixes = [str(parent / "bin") for parent in library.parents[:3]] if library else []
    for folder in [*prefixes, *os.get_exec_path()]:
        yield from filter(None, (shutil.which(name, path=folder) for name in names))
