"""What each rank does: it joins the job, sets torchrun's variables, and runs the script."""

import functools
import math
import os
import runpy
import secrets
import signal
import subprocess
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from dpar import Communicator, InputError
from dpar.adapters.job import job, rendezvous_variables
from dpar.host import container_quota, my_cores
from dpar.monitor.channel import LOOPBACK, Invitation
from dpar.monitor.client import monitor_client, on_order
from dpar.monitor.connection import MonitorConnection
from dpar.run.script import run_to_the_end
from dpar.run.signals import Signals
from dpar.util import supervision
from dpar.util.imports import after_import
from dpar.util.mpi_library import WITHIN_ONE_HOST, WITHOUT_CUDA, settings_for_mpi
from dpar.util.text import say

_OWN_FRAMES = ("<frozen runpy>", runpy.__file__, os.path.dirname(__file__) + os.sep)


def run_script(options: Namespace, connection: MonitorConnection | None = None) -> NoReturn:
    """MPI starts first, so that dpar reports whatever the script does, even on its first line."""
    signals, invitation = Signals(), connection.invitation if connection else None
    if connection and invitation:
        report_pause = partial(monitor_client(lambda: connection).tell, "paused")
        attempt = supervision.Supervision(invitation.run, invitation.attempt, report_pause)
        supervision.current, on_order["pause"] = attempt, attempt.ask_for_pause
    # Once MPI has started CUDA, the script's own CUDA_VISIBLE_DEVICES would be ignored.
    is_one_host = invitation and invitation.addresses == [LOOPBACK]
    with settings_for_mpi(WITHOUT_CUDA | (WITHIN_ONE_HOST if is_one_host else {})):
        comm = job(options.start_timeout)
    os.environ.update(_torchrun_variables(comm, options.max_restarts, invitation))
    if comm.size == 1:  # It has no cores to share, but MKL sees MPI's variables and takes only one.
        cores = min(len(my_cores()), container_quota() or math.inf)
        os.environ.setdefault("OMP_NUM_THREADS", str(math.ceil(cores)))
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if "torch" in sys.modules and threads.isdecimal():  # It was preloaded, and has missed that.
        sys.modules["torch"].set_num_threads(int(threads))
    if invitation:
        _set_input(invitation if comm.rank == options.debug_rank else None)
    if comm.rank != options.debug_rank:
        sys.breakpointhook = lambda *_, **__: _pass_breakpoint(comm.rank, options.debug_rank)
    comm.together("dpar.run's start-up", lambda: _relay_output(comm, options))
    for stream in (sys.stdout, sys.stderr):  # Whole lines, and none lost in a crash.
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    after_import("torch", partial(_prepare_torch, options.backend))

    # Leaving this block by SystemExit tells dpar the code, and waits for no other rank.
    with comm:
        try:
            run_to_the_end(options.command, is_module=options.is_module)
        except BaseException as ending:
            sys.excepthook = partial(_show_from_the_script, sys.excepthook)
            if not signals.end_script():
                raise
            has_failed = isinstance(ending, Exception)
            if has_failed and not signals.is_unhandled:
                say(f"rank {comm.rank} failed while the job was stopping:")
                _show_from_the_script(
                    traceback.print_exception, type(ending), ending, ending.__traceback__
                )
            signals.hold_exit(_exit_code(ending))
            if has_failed:
                sys.exit(1)
            raise


def _set_input(launcher: Invitation | None) -> None:
    """Give this rank the launcher's input, or else none. mpiexec's pipe would never end."""
    reading, writing = os.pipe()  # Not the connection itself, on which /dev/stdin cannot be opened.
    if launcher is not None:
        with launcher._replace(host_timeout_s=math.inf).connect("input").socket as connection:
            subprocess.Popen(
                ["cat"], stdin=connection.fileno(), stdout=writing, stderr=subprocess.DEVNULL
            )
    os.dup2(reading, 0)
    os.close(reading)
    os.close(writing)


@functools.cache
def _pass_breakpoint(rank: int, debug_rank: int) -> None:
    """pdb would read nothing here, and quit."""
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        say(
            f"rank {rank} passed a breakpoint, as only rank {debug_rank} stops. "
            f"To stop here, pass --debug-rank {rank}."
        )


def _torchrun_variables(
    comm: Communicator, max_restarts: int, invitation: Invitation | None
) -> dict[str, str]:
    variables = rendezvous_variables(comm)
    first_of_hosts = comm.allgather_object(comm.local_rank == 0)
    hosts = [host for host, is_first in zip(comm.hosts, first_of_hosts, strict=True) if is_first]
    mine = (invitation.run, invitation.attempt) if invitation else (secrets.token_hex(8), 0)
    run, attempt = comm.broadcast_object(mine)
    return {
        **variables,
        "GROUP_RANK": str(hosts.index(comm.hosts[comm.rank])),
        "GROUP_WORLD_SIZE": str(len(hosts)),
        "ROLE_NAME": "default",
        "ROLE_RANK": variables["RANK"],
        "ROLE_WORLD_SIZE": variables["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": run,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def _relay_output(comm: Communicator, options: Namespace) -> None:
    if not (options.label or options.log_dir):
        return
    logs = []
    if options.log_dir:
        path = options.log_dir / f"rank-{comm.rank}.log"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            logs.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        except OSError as error:
            raise InputError(
                f"cannot write logs in {path.parent} ({error.strerror}). Choose another --log-dir."
            ) from None
    label = f"[rank {comm.rank}] " if options.label else ""
    readings, writings = zip(os.pipe(), os.pipe(), strict=True)
    script = Path(__file__).with_name("relay.py")
    subprocess.Popen(
        [sys.executable, "-I", "-S", script, label, *map(str, (*readings, *(logs or [-1])))],
        stdin=subprocess.DEVNULL,
        pass_fds=(*readings, *logs),
        start_new_session=True,  # Out of reach of the signal that ends the rank.
    )
    for descriptor, pipe in enumerate(writings, 1):
        os.dup2(pipe, descriptor)
    for descriptor in (*readings, *writings, *logs):
        os.close(descriptor)


def _prepare_torch(backend: str) -> None:
    if not sys.modules["torch"].distributed.is_available():
        return
    from dpar.adapters import gloo, registration

    registration.keep_store_on_loopback()
    if backend == "dpar":
        registration.replace_torchs_backends()
    else:
        gloo.hang_up_at_exit()


def _show_from_the_script(
    hook: Callable[..., Any], kind: type, error: BaseException, trace: TracebackType | None
) -> None:
    """Leave out the frames that only started the script."""
    while trace and trace.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        trace = trace.tb_next
    hook(kind, error.with_traceback(trace), trace)


def _exit_code(ending: BaseException) -> int:
    if not isinstance(ending, SystemExit):
        return 128 + signal.SIGINT if isinstance(ending, KeyboardInterrupt) else 1
    return ending.code % 256 if isinstance(ending.code, int) else int(ending.code is not None)
