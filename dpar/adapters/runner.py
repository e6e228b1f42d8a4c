"""Runs one process group's collectives in the order in which they were called.

Those on CPU tensors go to the group's thread, so the caller need not wait for the other ranks.
Those on GPU tensors are queued by the caller, on one stream that all groups share, because NCCL
needs the same order on every rank across all its communicators. As between gloo and NCCL, the two
kinds have no order between them: `async_save` sends objects while backward sends gradients.
"""

import atexit
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from dpar import Communicator, JobError, MismatchError
from dpar.adapters.collectives import announce, writing_to
from dpar.adapters.work import GpuWork, HostWork
from dpar.util.current_gpu import on_stream
from dpar.util.outcome import Outcome

_HANG_UP_S = 2

Action = Callable[[Communicator], object]


class Runner:
    """Owns `host`, a communicator on the CPU, and adds one for the GPU when that is first used."""

    def __init__(self, host: Communicator) -> None:
        self.host = host
        self._on_gpu: Communicator | None = None
        self.is_stopped = False
        # Unlike `Queue`, it may be used by a signal's handler that has interrupted its use.
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="dpar-collectives", daemon=True)
        self._thread.start()
        atexit.register(self._drain)  # MPI must not shut down under a collective.

    @property
    def is_finished(self) -> bool:
        """Whether it has been stopped, and has nothing left to do."""
        return not self._thread.is_alive()

    def start(
        self, action: Action, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, is_async: bool
    ) -> HostWork | GpuWork:
        """Have `action` called with the communicator, after all that was started before."""
        self.require_running()
        tensors = [*outputs, *inputs]
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1:
            raise ValueError(f"a collective's tensors must be on one device, not on {devices}")

        def run(comm: Communicator) -> None:
            with writing_to(tensors):
                action(comm)

        if not tensors or not tensors[0].is_cuda:
            return self._enqueue(HostWork(partial(run, self.host), outputs))
        comm, stream = self._comm_on(tensors[0].device), _side_stream(tensors[0].device)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with on_stream(stream):
            run(comm)
        work = GpuWork(stream, outputs)
        if is_async and not any(tensor.is_sparse for tensor in tensors):
            for tensor in tensors:  # The caller may drop them while the stream still works.
                tensor.record_stream(stream)
        else:
            work.wait()
        return work

    def barrier(self) -> HostWork:
        """It follows the GPU's collectives if there are any, so that a mismatch is seen at once."""
        self.require_running()
        if self._on_gpu is None:
            return self._enqueue(HostWork(self.host.barrier, []))
        self._drain()
        device = torch.device(self._on_gpu.device)
        _side_stream(device).synchronize()  # NCCL's barrier holds the host too.
        torch.cuda.current_stream(device).synchronize()
        work = HostWork(self._on_gpu.barrier, [])
        work.run()
        return work

    def require_running(self) -> None:
        if self.is_stopped:
            raise JobError("this process group was destroyed. Destroy it later, or make another.")

    def stop(self) -> None:
        """Take no more work. What was started goes on."""
        if not self.is_stopped:
            self.is_stopped = True
            self._queue.put(None)

    def hang_up(self) -> None:
        """Answer whatever the other ranks still call with a mismatch. This does not wait."""

        def refuse(comm: Communicator) -> None:
            if comm is self.host:
                self._drain()
            with suppress(JobError):  # An interrupt may have left it in the middle of a call.
                while not _all_have_ended(comm):
                    pass

        for comm in filter(None, (self.host, self._on_gpu)):
            thread = threading.Thread(target=refuse, args=[comm], name="dpar-hang-up", daemon=True)
            thread.start()
            atexit.register(thread.join, _HANG_UP_S)

    def close(self) -> None:
        """Free the communicators, once `is_finished`. Collective."""
        atexit.unregister(self._drain)
        if self._on_gpu is not None:
            self._on_gpu.close()
        self.host.close()

    def _enqueue(self, work: HostWork) -> HostWork:
        if threading.current_thread() is self._thread:
            work.run()  # From a future's callback, which may wait for it, as PowerSGD's does.
        else:
            self._queue.put(work.run)
        return work

    def _drain(self) -> None:
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            # Not a HostWork: a thread that is in torch when Python shuts down aborts the process.
            drained: Outcome[None] = Outcome()
            self._queue.put(drained.set)
            if self.is_stopped:  # It must not end while Python shuts down.
                self._thread.join()
            else:
                drained.wait()

    def _serve(self) -> None:
        while run := self._queue.get():
            run()
            del run

    def _comm_on(self, device: torch.device) -> Communicator:
        if self._on_gpu is None:
            self._on_gpu = self.host.subgroup(range(self.host.size), device=str(device))
        if self._on_gpu.device != str(device):
            raise ValueError(
                f"this process group has been used on {self._on_gpu.device}, and cannot take a "
                f"tensor on {device}. Call torch.cuda.set_device first, or make a group for each."
            )
        return self._on_gpu


def _all_have_ended(comm: Communicator) -> bool:
    try:
        announce(comm, "nothing, as a signal has ended its script")
    except MismatchError:
        return False
    return True


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # A high priority lets communication start while backward's kernels fill the GPU.
    return torch.cuda.Stream(device, priority=-1)
