"""A temporary folder with the user's job in it, for cases that call the trainer in a launch."""

import io
import math
import os
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from dpar import Checkpointer
from dpar.checkpoint.interval import SaveTimer
from dpar.train.config import load_config
from dpar.train.loop import train
from dpar.util import stop_signals
from tests.train import user_job

JOB = user_job.__file__
two_ranks = {"only": ["shm"], "ranks": [2]}
two_gpus = {"only": ["nccl"], "ranks": [2]}
three_ranks = {"only": ["shm"], "ranks": [3], "gpu": False}


class Folder:
    def __init__(self, comm, path):
        self.comm, self.path, self.output = comm, path, path / "run"

    def call(self, command, *overrides, comm=None):
        config = load_config(self.path / "job.yaml", [f"output={self.output}", *overrides])
        # So that no case depends on how long it takes, saves are due only where it says so.
        never = mock.patch("dpar.checkpoint.interval.interval_s", return_value=math.inf)
        with never, redirect_stdout(io.StringIO()) as printed:
            code = command(config, comm or self.comm)
        self.printed = (comm or self.comm).broadcast_object(printed.getvalue())
        return code

    def train(self, *overrides, comm=None):
        assert self.call(train, *overrides, comm=comm) == 0

    def stop_at_call(self, call, *overrides):
        with mock.patch.dict(os.environ, SIGNAL_AT_CALL=f"{self.comm.size - 1}:{call}"):
            stop_signals.catch_stop_signals()
            assert self.call(train, *overrides) == 75
        stop_signals._received.clear()

    def fail_after_automatic_saves(self, last_step, *overrides):
        """Every step up to that one is saved, and then all ranks raise."""
        mark = Checkpointer.mark

        def mark_and_fail(checkpointer, step, **objects):
            mark(checkpointer, step, **objects)
            checkpointer.wait()
            if step == last_step:
                raise ZeroDivisionError

        with (
            mock.patch.object(SaveTimer, "is_due", return_value=True),
            mock.patch("dpar.checkpoint.saving.Save.is_writing", False),
            mock.patch.object(Checkpointer, "mark", mark_and_fail),
            pytest.raises(ZeroDivisionError),
        ):
            self.call(train, *overrides)


@contextmanager
def folder(comm):
    with tempfile.TemporaryDirectory() as own:
        Path(own, "job.yaml").write_text(user_job.CONFIG)
        yield Folder(comm, Path(comm.broadcast_object(own)))
        comm.barrier()
