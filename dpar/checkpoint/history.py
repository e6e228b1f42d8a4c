"""What a run remembers across its attempts, to choose the interval between its saves.

It is a file beside the checkpoints, so it needs no launcher. The file says that an attempt is
running until that attempt ends well. So the next one finds out if it was killed.
"""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FILE = "history.json"


class History:
    """The running time, the failures and the cost of a save. Only rank 0 has one.

    The file is replaced by way of `workspace`, so a job that has lost the folder leaves it alone.
    """

    def __init__(self, workspace: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path, self._draft = workspace.parent / FILE, workspace / FILE
        self._clock = clock
        self._opened_at = self._began_at = clock()
        self._earlier_s, self.failures = 0.0, 0
        self.save_cost_s: float | None = None
        self.saved_at_s = 0.0  # The running time at which the last save began.
        self.previous_attempt_s = math.inf
        self._has_failed = False  # This attempt has.
        self._is_running = False
        self._writing = threading.Lock()

    @property
    def running_s(self) -> float:
        """Of all attempts, with this one."""
        return self._earlier_s + self._clock() - self._opened_at

    @property
    def attempt_s(self) -> float:
        """Since this attempt's first safe point."""
        return self._clock() - self._began_at

    def begin(self) -> None:
        """Count this job as an attempt. One that only reads checkpoints never does."""
        if self._is_running:
            return
        with suppress(OSError, ValueError):
            match json.loads(self._path.read_bytes()):
                case {
                    "running_s": float(running_s),
                    "failures": int(failures),
                    "save_cost_s": None | float() as cost_s,
                    "saved_at_s": float(saved_at_s),
                    "attempt_s": float(attempt_s),
                    "is_running": bool(was_cut_short),
                } if all(
                    0 <= each < math.inf
                    for each in (running_s, failures, cost_s or 0, saved_at_s, attempt_s)
                ):
                    self._earlier_s, self.failures = running_s, failures + was_cut_short
                    self.save_cost_s = self.save_cost_s or cost_s
                    # This attempt may have saved before its first safe point.
                    self.saved_at_s += running_s if self.saved_at_s else saved_at_s
                    self.previous_attempt_s = attempt_s
        self._is_running, self._began_at = True, self._clock()
        self.write()

    def note_save(self, cost_s: float) -> None:
        """Rises and falls count alike, so over many saves the estimates add up to the costs."""
        self.save_cost_s = (cost_s + (self.save_cost_s or cost_s)) / 2

    def note_error(self, error: BaseException | None) -> None:
        """This attempt ends with `error`. Ctrl-C and a planned exit are not failures."""
        is_planned = isinstance(error, SystemExit) and error.code in (None, 0, os.EX_TEMPFAIL)
        if not (error is None or is_planned or isinstance(error, KeyboardInterrupt)):
            self._has_failed = True

    def write(self, *, is_ending: bool = False) -> None:
        """Call it every few seconds, since an attempt that is killed cannot write at its end."""
        with self._writing, suppress(OSError):
            if not self._is_running:
                return
            self._is_running = not is_ending
            record = {
                "running_s": self.running_s,
                "failures": self.failures + (is_ending and self._has_failed),
                "save_cost_s": self.save_cost_s,
                "saved_at_s": self.saved_at_s,
                "attempt_s": self.attempt_s,
                "is_running": self._is_running,
            }
            self._draft.write_text(json.dumps(record) + "\n")
            self._draft.replace(self._path)
