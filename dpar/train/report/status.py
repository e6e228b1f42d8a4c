"""status.json, for liveness probes: the training loop itself rewrites it while it advances."""

import json
import os
import socket
import time
from contextlib import suppress

from dpar import JobError
from dpar.train.output import STATUS, Folder
from dpar.train.progress import Progress
from dpar.train.report.view import Snapshot, View

_EVERY_S = 2


class StatusFile(View):
    """Keeps the run's state in a file, for probes and scripts."""

    def __init__(self, folder: Folder, progress: Progress) -> None:
        self._folder, self._progress = folder, progress
        self._write("starting")

    def progress(self, snapshot: Snapshot) -> None:
        self._refresh("training")

    def evaluating(self) -> None:
        self._refresh("evaluating")

    def end(self, state: str, text: str) -> None:
        self._write(state)

    def _refresh(self, state: str) -> None:
        if self._state == "starting" or time.monotonic() - self._written_at >= _EVERY_S:
            self._write(state)

    def _write(self, state: str) -> None:
        self._state, self._written_at = state, time.monotonic()
        status = {
            "state": state,
            "step": self._progress.step,
            "epochs_done": self._progress.epoch,
            "updated_unix_s": round(time.time(), 3),
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        text = json.dumps(status) + "\n"
        with suppress(JobError):  # A full disk or a lost folder is the next checkpoint's to report.
            self._folder.write_text(STATUS, text, durable=False)
