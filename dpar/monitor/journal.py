"""What a rank did last, kept where its monitor can read it even after the rank has died."""

import mmap
import os
import struct
import tempfile
from collections import deque

# The number of collectives so far, the step, and the last collective.
_PROGRESS = struct.Struct("qq300s")
# After it: whether the rank may end, and the wait status that its wrapper saw, or -1.
_ENDING = struct.Struct("?i")


class StatusRecord:
    """A few bytes that a rank, its wrapper and its monitor share. Writing them makes no call."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Without a `descriptor`, a new record."""
        self.descriptor = _unnamed_file() if descriptor is None else descriptor
        self.memory = mmap.mmap(self.descriptor, _PROGRESS.size + _ENDING.size)
        if descriptor is None:
            self.note_ending(is_finished=False)

    def progress(self) -> tuple[int, int, str]:
        count, step, collective = _PROGRESS.unpack_from(self.memory)
        return count, step, collective.rstrip(b"\0").decode(errors="replace")

    def ending(self) -> tuple[bool, int]:
        return _ENDING.unpack_from(self.memory, _PROGRESS.size)

    def note_ending(self, *, is_finished: bool, wait_status: int = -1) -> None:
        """A rank `is_finished` once no other can be waiting for it."""
        _ENDING.pack_into(self.memory, _PROGRESS.size, is_finished, wait_status)


class Journal:
    """The step and the last few collectives of the rank called `name`, for fault reports."""

    def __init__(self, name: str, record: StatusRecord) -> None:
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
    os.ftruncate(descriptor, _PROGRESS.size + _ENDING.size)
    return descriptor
