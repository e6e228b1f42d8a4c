"""A small process that labels a rank's output, and copies it to a log.

It outlives the rank, so a crash loses no line. This file runs as a script, and imports only the
standard library. Its arguments are the label and three descriptors: the rank's two pipes, and the
log or -1.
"""

import os
import select
import signal
import sys
import threading
from contextlib import suppress

# Long enough for `print` to finish its line, and short enough for a prompt or a progress bar.
_PARTIAL_LINE_S = 0.1
_LINE_ENDS = (b"\n", b"\r")
_CHUNK_BYTES = 1 << 16


def copy(source: int, target: int, label: bytes, log: int) -> None:
    """In whole lines where it can, until the rank and all that it has started have closed it."""
    held, is_at_start, is_open = b"", True, True
    while is_open:
        data = b""
        if select.select([source], [], [], _PARTIAL_LINE_S if held else None)[0]:
            is_open = bool(data := os.read(source, _CHUNK_BYTES))
            _write(log, data)
        lines, held = (held + data).splitlines(keepends=True), b""
        if data and not lines[-1].endswith(_LINE_ENDS) and len(lines[-1]) < _CHUNK_BYTES:
            held = lines.pop()
        if lines:
            _write(target, label * is_at_start + label.join(lines))
            is_at_start = lines[-1].endswith(_LINE_ENDS)


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):  # A full disk must not block the rank.
        while data:
            data = data[os.write(descriptor, data) :]


if __name__ == "__main__":
    for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, signal.SIG_IGN)  # Slurm sends them to every process of a job.
    text, stdout, stderr, log = sys.argv[1:]
    for number, pipe in enumerate((stdout, stderr), 1):
        threading.Thread(target=copy, args=(int(pipe), number, text.encode(), int(log))).start()
