"""The files of a run's output folder. Each is replaced in one step, so none is ever half there."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dpar import Checkpointer, InputError, JobError
from dpar.train.config import Config, dump_config
from dpar.util.files import sync, way_to_write

MODEL = "model.safetensors"
LOSS = "loss.safetensors"
ADAPTER = "adapter"
METRICS = "metrics.jsonl"
CONFIG = "config.resolved.yaml"
DATA = "data.json"
STATUS = "status.json"
CURVES = "curves.png"
TRACE = "trace.json"
CHECKPOINTS = "checkpoints"


def replace_file(path: Path, write: Callable[[Path], object], *, durable: bool = True) -> None:
    """Have `write` fill a new file, and put that in the place of `path`; if `durable`, on disk."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        write(partial)
        if durable:
            sync(partial)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise cannot_write(path, error.strerror or str(error)) from None


def cannot_write(path: Path, reason: str) -> JobError:
    """The error for a file of the run."""
    return JobError(
        f"cannot write {path}: {reason}. {way_to_write(reason)}, then run the job again to resume."
    )


def require_unused(output: Path, *more: str) -> None:
    """Refuse to start a run that would overwrite one of the usual files, or one of `more`."""
    if not (output / CONFIG).exists():  # It is written first, and so marks the folder as dpar's.
        for name in (MODEL, LOSS, METRICS, DATA, STATUS, CURVES, TRACE, *more):
            if (output / name).exists():
                raise InputError(f"a run would overwrite {output / name}. Choose another output.")
    metrics = output / METRICS
    # A job killed while it wrote its first checkpoint may have left its first row.
    if (output / MODEL).exists() or (metrics.exists() and metrics.read_bytes().count(b"\n") > 1):
        raise InputError(
            f"{output} holds the results of an earlier run, but no checkpoint to resume from. "
            "Choose another output, or delete that run."
        )


class Folder:
    """The output folder, for as long as this job holds it. Only rank 0 writes."""

    def __init__(self, path: Path, checkpointer: Checkpointer) -> None:
        self._path, self._checkpointer = path, checkpointer

    def file(self, name: str) -> Path:
        """Ask just before each write: JobError means that the folder is no longer this job's."""
        self._checkpointer.require_directory()
        return self._path / name

    def write_description(self, config: Config, data: Mapping[str, Any]) -> None:
        """Store the resolved config and the description of the `data`, which dpar.predict reads."""
        self.write_text(CONFIG, dump_config(config))
        self.write_text(DATA, json.dumps(data, indent=2) + "\n")

    def write_text(self, name: str, text: str, *, durable: bool = True) -> None:
        replace_file(
            self.file(name), lambda path: path.write_text(text, encoding="utf-8"), durable=durable
        )
