"""What a rank did last, kept where its monitor can read it even after the rank has died."""

import mmap
import os
import struct
import tempfile
from collections import deque

# The number of collectives so far, the step, and the last collective.
_PROGRESS = struct.Struct("qq300s")
# After it, two numbers.
_IS_FINISHED, _WAIT_STATUS = 0, 1
_BYTES = _PROGRESS.size + 8


class SharedRecord:
    """A few bytes that a rank, its wrapper and its monitor share. Writing them makes no call."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Without a `descriptor`, a new record."""
        self.descriptor = _unnamed_file() if descriptor is None else descriptor
        self.memory = mmap.mmap(self.descriptor, _BYTES)
        self._ending = memoryview(self.memory)[_PROGRESS.size :].cast("i")
        if descriptor is None:
            self.note_wait_status(-1)

    def progress(self) -> tuple[int, int, str]:
        count, step, collective = _PROGRESS.unpack_from(self.memory)
        return count, step, collective.rstrip(b"\0").decode(errors="replace")

    @property
    def is_finished(self) -> bool:
        """Whether the rank may end, because no other can be waiting for it."""
        return bool(self._ending[_IS_FINISHED])

    @is_finished.setter
    def is_finished(self, value: bool) -> None:
        self._ending[_IS_FINISHED] = value

    def wait_status(self) -> int:
        """As the rank's wrapper saw it, or -1."""
        return self._ending[_WAIT_STATUS]

    def note_wait_status(self, status: int) -> None:
        self._ending[_WAIT_STATUS] = status


class StatusRecord:
    """The step and the last few collectives of the rank called `name`, for fault reports."""

    def __init__(self, name: str, record: SharedRecord) -> None:
        self.name = name
        self.hint = ""  # Something unusual about this rank's latest batch, for a report.
        self.recent: deque[tuple[int, str]] = deque(maxlen=5)
        self.collectives = 0  # On all communicators together.
        self._step, self._memory = 0, record.memory
        self.record(0, "start-up", b"start-up")

    @property
    def step(self) -> int:
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = int(step)
        _PROGRESS.pack_into(self._memory, 0, self.collectives, self._step, self._encoded)

    def record(self, sequence: int, collective: str, encoded: bytes) -> None:
        self.collectives += 1
        self.recent.append((sequence, collective))
        self._encoded = encoded
        _PROGRESS.pack_into(self._memory, 0, self.collectives, self._step, encoded)

    def where(self) -> str:
        sequence, collective = self.recent[-1]
        step = f"in step {self.step}, " if self.step else ""
        return f"{step}after collective {sequence}, {collective}"


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):  # conda's Python lacks it.
        descriptor = os.memfd_create("dpar-status")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _BYTES)
    return descriptor
