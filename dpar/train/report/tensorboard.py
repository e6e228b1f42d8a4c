"""TensorBoard scalars."""

import os
import time
from contextlib import suppress

from dpar import JobError
from dpar.train.output import Folder
from dpar.train.progress import Row
from dpar.train.report.view import Snapshot, View
from dpar.train.timing import Split


class TensorBoard(View):
    """Writes on the caller's thread: SummaryWriter's own would hang the job on a full disk."""

    def __init__(self, folder: Folder, steps_done: int) -> None:
        self._folder = folder
        self._name = f"tensorboard/events.out.tfevents.{int(time.time())}.{os.getpid()}"
        with suppress(OSError):
            folder.file(self._name).parent.mkdir(exist_ok=True)
        self._append(file_version="brain.Event:2")
        # Tells TensorBoard to drop what an earlier process logged after its last checkpoint.
        self._append(step=steps_done + 1, session_log={"status": "START"})

    def progress(self, snapshot: Snapshot) -> None:
        names = ("loss", "lr", "samples_per_s")
        self._add(snapshot.step, {f"step/{name}": getattr(snapshot, name) for name in names})

    def timing(self, step: int, split: Split) -> None:
        names = ("data_ms", "compute_ms", "communication_ms")
        self._add(step, {f"time/{name}": getattr(split, name) for name in names})

    def row(self, row: Row) -> None:
        keys = [key for key in row if key.startswith(("train_", "val_")) and row[key] is not None]
        self._add(row["step"], {f"epoch/{key}": row[key] for key in keys})

    def _add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        chunks = (len(event).to_bytes(8, "little"), event)
        record = b"".join(chunk + masked_crc32c(chunk).to_bytes(4, "little") for chunk in chunks)
        with suppress(JobError, OSError), self._folder.file(self._name).open("ab") as file:
            file.write(record)
