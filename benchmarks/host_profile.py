"""Where the host's time goes in dpar's code during a steady step, by thread and function.

cProfile will not do. Before Python 3.12 it misses autograd's device thread, where the hooks and the
end of backward run, and since then it mixes all the threads' calls on one stack.
"""

import gc
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

import dpar
from benchmarks.running import Row

STEPS = 10
_WARM_UP_STEPS = 20  # dpar checks more in a job's first steps.
_ROWS = 30
_PACKAGE = f"{Path(dpar.__file__).parent}{os.sep}"


@dataclass
class _Cost:
    """Of one of dpar's functions, in nanoseconds."""

    calls: int = 0
    own: int = 0
    libraries: Counter[str] = field(default_factory=Counter)  # Its callees outside dpar.
    total: int = 0


class _Call(NamedTuple):
    cost: _Cost | None  # Of the innermost of dpar's functions on the stack.
    library: str | None  # What that function called, if this call is outside dpar.
    began: int = 0
    calls_c: FrameType | None = None  # The caller, if this is a call of compiled code.


class _ThreadProfile:
    """A function for `sys.setprofile`, with a clock that stands still while it runs itself."""

    def __init__(self) -> None:
        self.costs: defaultdict[CodeType, _Cost] = defaultdict(_Cost)
        self._stack = [_Call(None, None)]
        self._clock = self._resumed = 0

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        elapsed = perf_counter_ns() - self._resumed
        self._clock += elapsed
        cost, library, began, calls_c = self._stack[-1]
        if cost and library:
            cost.libraries[library] += elapsed
        elif cost:
            cost.own += elapsed

        # Any event from the caller ends such a call: Python 3.12 leaves out some `c_return`s.
        if calls_c is frame:
            self._stack.pop()
            cost, library, began, _ = self._stack[-1]

        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            callee = self.costs[frame.f_code]
            callee.calls += 1
            self._stack.append(_Call(callee, None, self._clock))
        elif event == "call":
            self._stack.append(_Call(cost, library or frame.f_code.co_qualname))
        elif event == "c_call":
            self._stack.append(_Call(cost, library or argument.__qualname__, calls_c=frame))
        elif event == "return" and len(self._stack) > 1:  # Not of a call from before the profile.
            self._stack.pop()
            if cost and not library and all(call.cost is not cost for call in self._stack):
                cost.total += self._clock - began
        self._resumed = perf_counter_ns()


def measure(step: Callable[[], object], device: str) -> list[Row]:
    """A row for each thread, then the costliest functions. Figures are for one step."""

    def run(steps: int) -> None:
        for _ in range(steps):
            step()
            if device != "cpu":  # Or the host would be charged for waiting on a full queue.
                torch.cuda.synchronize()

    caller = threading.get_ident()
    profiles = {"main": _ThreadProfile(), "autograd": _ThreadProfile()}

    def start() -> None:
        sys.setprofile(profiles["main" if threading.get_ident() == caller else "autograd"])

    run(_WARM_UP_STEPS)
    gc.disable()  # A collection would be charged to whichever function it fell in.
    try:
        _on_both_threads(start, device)
        run(STEPS)
    finally:
        gc.enable()
        _on_both_threads(lambda: sys.setprofile(None), device)

    threads, functions = [], []
    for thread, profile in profiles.items():
        whole = _Cost()
        for code, cost in profile.costs.items():
            place = f"{code.co_filename.removeprefix(_PACKAGE)}:{code.co_firstlineno}"
            functions.append(_row(thread, f"{place} {code.co_qualname}", cost))
            whole.calls += cost.calls
            whole.own += cost.own
            whole.libraries += cost.libraries
        whole.total = whole.own + whole.libraries.total()
        threads.append(_row(thread, "all of dpar", whole))
    functions.sort(key=lambda row: row["own_us"] + row["library_us"], reverse=True)
    return threads + functions[:_ROWS]


def _on_both_threads(action: Callable[[], None], device: str) -> None:
    """Only a backward pass reaches autograd's thread. On a CPU, that is the caller's."""
    leaf = torch.zeros((), device=device, requires_grad=True)
    leaf.register_hook(lambda gradient: action())
    (leaf + 1).backward()
    action()


def _row(thread: str, function: str, cost: _Cost) -> Row:
    return {
        "thread": thread,
        "function": function,
        "calls": cost.calls / STEPS,
        "own_us": cost.own / STEPS / 1000,
        "library_us": cost.libraries.total() / STEPS / 1000,
        "total_us": cost.total / STEPS / 1000,
        "costliest_library_call": max(cost.libraries, key=cost.libraries.__getitem__, default=""),
    }
