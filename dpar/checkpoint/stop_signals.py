"""Notes SIGTERM and SIGUSR1, so that the job can save before it stops."""

import signal

_received: list[int] = []


def listen() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: _received.append(number))


def listen_for_ctrl_c() -> None:
    """The first asks for a stop, and a second interrupts as usual."""

    def note(number: int, frame: object) -> None:
        _received.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)


def received() -> int:
    """The first signal's number, or 0."""
    return _received[0] if _received else 0
