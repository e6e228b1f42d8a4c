"""Runs a command with a time limit, and leaves none of its processes behind."""

import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.running import ROOT

_KILL_S = 3  # A process stuck in the GPU's driver cannot be killed.
_REAP_S = 1


class Ended(NamedTuple):
    code: int | None  # None if the time ran out.
    output: str


def run(command, seconds, log, variables=None, stopping=None):
    """The event `stopping` ends the command early."""
    deadline = time.monotonic() + seconds
    # MPI launchers give each rank its own process group, so descendants are found by a variable.
    mark = f"DPAR_STAGE_{uuid.uuid4().hex}"
    with log.open("ab") as file:
        start = file.tell()
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **(variables or {}), "PYTHONUNBUFFERED": "1", mark: "1"},
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            return Ended(127, f"cannot start {command[0]}: {error.strerror}")
    try:
        while (code := process.poll()) is None and time.monotonic() < deadline:
            if stopping and stopping.is_set():
                break
            time.sleep(0.02)
    finally:
        size = log.stat().st_size  # What follows is only the launcher's complaint about the kill.
        process.kill()
        _kill_marked(mark)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_REAP_S)
    return Ended(code, log.read_bytes()[start:size].decode(errors="replace"))


def _kill_marked(mark):
    deadline = time.monotonic() + _KILL_S
    while (marked := list(_marked(mark))) and time.monotonic() < deadline:
        for pid in marked:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _marked(mark):
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"{mark}=1".encode() in (path / "environ").read_bytes().split(b"\0"):
                yield int(path.name)
