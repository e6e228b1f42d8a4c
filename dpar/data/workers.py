"""Keeps loader workers alive through a stop signal, and no longer than their rank.

Launchers signal a rank's whole process group. A worker that died of it would fail the rank just
as it was about to save a checkpoint.
"""

import atexit
import ctypes
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.utils.data import get_worker_info

from dpar.util.torch_private import show_worker_its_dataset

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Workers started in this block inherit the hold, which covers their start-up."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@cache
def _exit_flag() -> ctypes.c_bool:
    # multiprocessing ends its children with SIGTERM and waits for them, so they need another cue.
    flag = multiprocessing.RawValue(ctypes.c_bool, False)
    atexit.register(setattr, flag, "value", True)
    return flag


class WorkerSetup:
    """The `worker_init_fn`: ignores stop signals, and ends the worker when its rank ends."""

    def __init__(self, users_setup: Callable[[int], None] | None) -> None:
        self._rank_is_exiting, self._users_setup = _exit_flag(), users_setup

    def __call__(self, worker: int) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=self._end_with_rank, args=(os.getppid(),), daemon=True).start()
        info: Any = get_worker_info()
        show_worker_its_dataset(info.dataset.dataset)
        if self._users_setup is not None:
            self._users_setup(worker)

    def _end_with_rank(self, parent: int) -> None:
        rank = multiprocessing.parent_process()
        while os.getppid() == parent and rank and rank.is_alive():
            if self._rank_is_exiting.value:
                break
            time.sleep(0.1)
        os._exit(0)
