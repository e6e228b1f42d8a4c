"""Notes the signals that ask a job to stop, so that it can save first."""

import signal
import threading

_received: list[int] = []


def catch_stop_signals(*, ctrl_c: bool = False) -> None:
    """From now on, SIGTERM and SIGUSR1 only ask a `Checkpointer` for a stop.

    `stop_requested()` calls this itself. Call it earlier to cover a slow start-up too. With
    `ctrl_c`, the first Ctrl-C also asks for a stop, and a second interrupts as usual.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1, *([signal.SIGINT] if ctrl_c else [])):
        signal.signal(number, _note)


def catch_unhandled_stop_signals() -> None:
    """The same, for those that the program has no handler for. Only the main thread can."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            if not callable(signal.getsignal(number)):
                signal.signal(number, _note)


def received() -> int:
    """The first signal's number, or 0."""
    return _received[0] if _received else 0


def _note(number: int, frame: object) -> None:
    _received.append(number)
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.default_int_handler)
