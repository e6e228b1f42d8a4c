"""The code that this process is exiting with, which Python does not tell exit handlers."""

import dis
import sys
from typing import NoReturn

_requests: list[SystemExit] = []


def record_exits() -> None:
    plain_exit = sys.exit

    def exit(code: str | int | None = None, /) -> NoReturn:
        try:
            plain_exit(code)
        except SystemExit as request:
            _requests[:] = [request]
            raise

    sys.exit = exit


def exit_code() -> int:
    """0 too if the program caught its own `sys.exit` and went on."""
    if not _requests or (trace := _requests[0].__traceback__) is None:
        return 0
    frame, code = trace.tb_frame, _requests[0].code
    returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
    if returned or frame.f_back is not None or code is None:
        return 0
    return code if isinstance(code, int) else 1
