"""Runs the train command several times in one launch, because starting torch takes seconds.

    mpiexec -n 2 python -m tests.train.commands PLAN

PLAN is a JSON file that lists, for each run, its arguments, variables and expected exit code.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from dpar.comm.backends.nccl import NcclBackend
from dpar.train.__main__ import main
from dpar.util import stop_signals

_BUCKET_BYTES = 40  # So that a small model has several buckets, as a large one does.


def run(arguments, variables, code):
    with (
        mock.patch.object(sys, "argv", ["dpar.train", *arguments]),
        mock.patch.dict(os.environ, variables),
        mock.patch("dpar.sync.sizes.GPU_BUCKET_BYTES", _BUCKET_BYTES),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    assert stop.value.code == code, f"exit code {stop.value.code} from {arguments}"
    # What a new process would not inherit.
    stop_signals._received.clear()
    NcclBackend._live.clear()


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        run(**each)
