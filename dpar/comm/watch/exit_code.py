"""The code that this process is exiting with, which Python does not tell exit handlers."""

import dis
import sys
import traceback
from types import FrameType
from typing import NoReturn

_last_request: list[tuple[object, list[FrameType]]] = []


def record_exits() -> None:
    plain_exit = sys.exit

    def exit(code: str | int | None = None, /) -> NoReturn:
        _last_request[:] = [(code, [frame for frame, _ in traceback.walk_stack(sys._getframe())])]
        plain_exit(code)

    sys.exit = exit


def exit_code() -> int:
    """0 too if the program caught its own `sys.exit`, so that one of the callers returned."""
    for code, callers in _last_request:
        endings = (dis.opname[frame.f_code.co_code[frame.f_lasti]] for frame in callers)
        if code is not None and not any(name.startswith("RETURN") for name in endings):
            return code if isinstance(code, int) else 1
    return 0
