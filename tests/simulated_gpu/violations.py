"""Broken rules that a real GPU would punish only now and then, or in silence."""

import atexit
import os
import sys
from functools import cache
from pathlib import Path

_OWN_FOLDER = str(Path(__file__).parent)
_found = []


class Violation(AssertionError):
    pass


def report(text):
    """Raise, and remember: a program that swallows the error still ends with a failure."""
    _found.append(text)
    raise Violation(f"simulated GPU: {text}")


def take():
    """The violations so far, which then no longer fail the process."""
    found, _found[:] = _found[:], []
    return found


@cache
def _is_the_programs(file):
    own = file.startswith(_OWN_FOLDER) and not file.endswith("_cases.py")
    return not (own or "/torch/" in file)


def callers(depth=4):
    """The innermost lines on this thread's stack that are neither torch's nor the simulator's."""
    frame, places = sys._getframe(1), []
    while frame is not None:
        if _is_the_programs(file := frame.f_code.co_filename):
            places.append((file, frame.f_lineno))
            if len(places) == depth:
                break
        frame = frame.f_back
    return places


@atexit.register
def _fail_the_process():
    if _found:
        sys.stdout.flush()
        print(*(f"simulated GPU: {text}" for text in _found), sep="\n", file=sys.stderr, flush=True)
        os._exit(70)
