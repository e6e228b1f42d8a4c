"""Notes the signals that ask a job to stop, so that it can save first."""

import os
import signal
import threading
from typing import Any

_received: list[int] = []
_earlier_handlers: dict[int, Any] = {}
_forking = threading.local()


def catch_stop_signals(*, ctrl_c: bool = False) -> None:
    """From now on, SIGTERM and SIGUSR1 only ask a `Checkpointer` for a stop.

    `stop_requested()` calls this itself. Call it earlier to cover a slow start-up too. With
    `ctrl_c`, the first Ctrl-C also asks for a stop, and a second interrupts as usual.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1, *([signal.SIGINT] if ctrl_c else [])):
        _catch(number)


def catch_unhandled_stop_signals() -> None:
    """The same, for those that the program has no handler for. Only the main thread can."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if not callable(signal.getsignal(number)):
                _catch(number)


def received() -> int:
    """The first signal's number, or 0."""
    return _received[0] if _received else 0


def _catch(number: int) -> None:
    if (earlier := signal.signal(number, _note)) is not _note:
        _earlier_handlers[number] = earlier or signal.SIG_DFL


def _note(number: int, frame: object) -> None:
    _received.append(number)
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _before_fork() -> None:
    """A SIGTERM that came before the child had its handler back would be lost."""
    is_caught = signal.getsignal(signal.SIGTERM) is _note
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * is_caught)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """`Process.terminate()` must end a child.

    The other signals stay caught, since launchers send them to a rank's whole process group, and
    the workers of a plain DataLoader must outlive that.
    """
    if signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, _earlier_handlers[signal.SIGTERM])
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
