"""The handles that a process group's operations return."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol

import torch
from torch import Tensor
from torch.futures import Future

from dpar import JobError
from dpar.adapters.torch_private import WorkBase
from dpar.util.current_gpu import has_finished, on_stream
from dpar.util.outcome import Outcome
from dpar.util.uncompiled import uncompiled_methods

_POLL_S = 0.001


class Message(Protocol):
    """What `Communicator.send` and `recv` return."""

    def done(self) -> bool: ...

    def wait(self) -> int: ...


@uncompiled_methods
class HostWork(WorkBase):
    """A collective on CPU tensors, which the group's thread runs."""

    def __init__(self, action: Callable[[], object], outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._action: Callable[[], object] | None = action
        self._outputs = list(outputs)
        self._outcome: Outcome[None] = Outcome()
        self._future: Future[None] = Future()

    def run(self) -> None:
        """Do the work, and then call what was chained to its future."""
        action, self._action = self._action, None
        error = None
        try:
            assert action is not None
            action()
        except Exception as failure:
            error = failure
        del action  # Its inputs must be free by the time that `wait` returns.
        self._outcome.set(error=error)
        self._future.set_result(None)

    def is_completed(self) -> bool:
        return self._outcome.is_set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._outcome.wait(timeout.total_seconds()):
            raise _late(timeout)
        self._outcome.result()
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        # DDP reads the value right after `wait`, maybe before `run` ends. And a callback would run
        # on this thread, where the future would swallow a KeyboardInterrupt.
        if self._outcome.has_succeeded():
            future: Future[list[Tensor]] = Future()
            future.set_result(self._outputs)
            return future
        # C++ code such as DDP's sees an error only if a callback raises it.
        return self._future.then(lambda _: self.result())


@uncompiled_methods
class GpuWork(WorkBase):
    """A collective that has been queued on `stream`. Waiting holds up a stream, not the host."""

    def __init__(self, stream: torch.cuda.Stream, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._stream, self._outputs = stream, list(outputs)
        self._ended = stream.record_event()

    def is_completed(self) -> bool:
        return has_finished(self._ended, self._stream.device)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            poll(self.is_completed, timeout)
        torch.cuda.current_stream(self._stream.device).wait_event(self._ended)
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future(devices=[self._stream.device])
        with on_stream(self._stream):  # The future's users then wait for this stream.
            future.set_result(self._outputs)
        return future


@uncompiled_methods
class MessageWork(WorkBase):
    """A send or a receive. `finish` runs once it has ended, on the thread that learns of that."""

    def __init__(self, message: Message, finish: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._message, self._finish = message, finish

    def is_completed(self) -> bool:
        return self._message.done() and self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            poll(self._message.done, timeout)
        self._message.wait()
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True

    def source_rank(self) -> int:
        return self._message.wait()


def poll(is_done: Callable[[], bool], timeout: timedelta) -> None:
    """Raise JobError unless `is_done()` becomes true in time."""
    deadline = time.monotonic() + timeout.total_seconds()
    while not is_done():
        if time.monotonic() > deadline:
            raise _late(timeout)
        time.sleep(_POLL_S)


def _late(timeout: timedelta) -> JobError:
    return JobError(f"wait() timed out after {timeout}; the operation is still under way")
