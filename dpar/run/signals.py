"""A rank's side of the launcher's signals."""

import faulthandler
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from functools import partial
from textwrap import indent
from types import FrameType

from dpar.adapters.job import hang_ups
from dpar.monitor.client import monitor_client, on_order
from dpar.run.stopping import STACK_SIGNALS, STOP_SIGNALS
from dpar.util.stacks import look_at_threads
from dpar.util.text import say_without_blocking

_DELIVERY = signal.SIGRTMAX - 1
_START_UP_S = 60
# DDP calls this after each wait for a group that is written in Python, so a signal often lands
# there. torch would turn a KeyboardInterrupt or SystemExit from it into a RuntimeError.
_SWALLOWING_FUNCTION = "_extract_tensors"


class Signals:
    """Make it on the main thread. Orders arrive on the monitor's."""

    def __init__(self) -> None:
        self.is_unhandled = False  # Whether the stop signal would have killed this rank.
        self._is_stopping = self._has_ended = False
        self._lock = threading.Lock()  # A stop comes either before the script's end or after it.
        self._exit_orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._due: deque[int] = deque()
        self._early: set[int] = set()  # The script may be about to set a handler for these.
        self._pid, self._starts_until = os.getpid(), time.monotonic() + _START_UP_S
        signal.signal(_DELIVERY, self._deliver)
        # A Python handler would wait for a blocked main thread, and displace Lightning's.
        self._wants_stacks, self._writing = socket.socketpair()
        for number in STACK_SIGNALS:
            faulthandler.register(number, self._writing, all_threads=False)
        on_order.update(signal=self._on_signal, poll=self._on_poll)
        for word in ("hang up", "release"):
            on_order[word] = partial(self._exit_orders.put, word)

    def end_script(self) -> bool:
        """Note that the script has ended, and return whether the job is stopping."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            self._has_ended = True
            return self._is_stopping

    def hold_exit(self, code: int) -> None:
        """Wait for the other scripts, since an exit would end their saving."""
        if not self.is_unhandled:
            monitor_client().tell("stopping", code)
        while self._exit_orders.get() == "hang up":
            for hang_up in hang_ups:
                hang_up()

    def _on_signal(self, number: int) -> None:
        with self._lock:
            is_stop = number in STOP_SIGNALS
            self._is_stopping |= is_stop
            if is_stop and self._has_ended:
                monitor_client().tell("stopping", "gone")
            elif callable(signal.getsignal(number)):
                self._due.append(number)
                self._interrupt_main_thread()
            elif is_stop:  # Dying of it would end the job under the ranks that do save.
                self.is_unhandled = True
                monitor_client().tell("stopping", "unhandled")
            elif number in STACK_SIGNALS:
                _print_stacks()
            elif time.monotonic() < self._starts_until:
                self._early.add(number)

    def _on_poll(self) -> None:
        early, self._early = self._early, set()
        for number in early:
            self._on_signal(number)
        with suppress(BlockingIOError):  # faulthandler's own pieces would mix with other ranks'.
            self._wants_stacks.recv(1 << 20, socket.MSG_DONTWAIT)
            _print_stacks()

    def _interrupt_main_thread(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, _DELIVERY)

    def _deliver(self, _: int, frame: FrameType | None) -> None:
        """Raise the signals on the main thread, when their handlers' exceptions get through."""
        if any(
            each.f_code.co_name == _SWALLOWING_FUNCTION for each, _ in traceback.walk_stack(frame)
        ):
            threading.Timer(0.001, self._interrupt_main_thread).start()
            return
        while self._due:
            signal.raise_signal(self._due.popleft())


def _print_stacks() -> None:
    name, (stack, _) = monitor_client().status_record.name, look_at_threads()
    say_without_blocking(f"Python stack of {name}:\n{indent(stack, '  ')}")
