"""Notes SIGTERM and SIGUSR1, so that the job can save before it stops."""

import signal

_received: list[int] = []


def listen() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, frame: _received.append(number))


def received() -> int:
    """The first signal's number, or 0."""
    return _received[0] if _received else 0
