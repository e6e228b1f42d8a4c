"""Walks up the tree of processes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def ancestors() -> Iterator[tuple[int, str]]:
    """The id and the name of this process's parent, then its parent's, and so on."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            name, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
            yield pid, name.partition("(")[2]
            pid = int(rest.split()[1])
