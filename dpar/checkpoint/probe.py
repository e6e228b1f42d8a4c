"""Tries what a save asks of a file system. A mounted bucket, for one, may have no rename."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dpar.util.files import save_tensors, sync


def try_a_save(scratch: Path, outside: Path) -> None:
    """Raise an OSError that names the operation which fails.

    `scratch` is a new name in the job's workspace, and `outside` one beside the checkpoints.
    """
    note = scratch / "note"
    try:
        with _trying("writing a file"):
            scratch.mkdir()
            note.touch()
            note.write_text("written")
        with _trying("renaming a file"):
            note = note.rename(scratch / "renamed")
        with _trying("writing a file of tensors"):
            save_tensors({"tensor": torch.zeros(1, device="cpu")}, scratch / "tensors")
        with _trying("syncing to the disk"):
            sync(note)
            sync(scratch)
        with _trying("renaming a folder"):
            scratch.rename(outside)
    finally:
        for folder in (scratch, outside):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _trying(operation: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{operation} fails there ({error.strerror or error})") from None
