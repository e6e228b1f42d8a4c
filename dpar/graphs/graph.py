"""A captured step: one CUDA graph, or several with eager updates between them."""

import atexit
import gc
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dpar.graphs.runner import Arguments, Runner
from dpar.graphs.update import Scaling, Update
from dpar.sync.arriving import abandon_all, wait_for_all
from dpar.sync.communicating import current_stream
from dpar.sync.exchange import Exchange
from dpar.sync.saved_gradients import SavedGradients
from dpar.util.batches import map_batch, tensors_in
from dpar.util.torch_private import clear_cublas_workspaces, copy_all, end_capture


class EagerUpdate(NamedTuple):
    """An update between two graphs, with what the first of them leaves for it."""

    update: Update
    scaling: Scaling
    gradients: SavedGradients

    def run(self) -> None:
        self.gradients.restore(as_exchanged=True)
        self.update.step(self.scaling)
        wait_for_all()


class Graph:
    """It reads its own copy of the `arguments`. Graphs of one `pool` share their activations."""

    def __init__(self, runner: Runner, arguments: Arguments, pool: Any) -> None:
        self._runner, self._group, self.pool = runner, runner.group, pool
        self.arguments = map_batch(Tensor.clone, arguments)
        self._inputs = tensors_in(self.arguments)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._eager_updates: list[EagerUpdate] = []
        self._captured_updates: list[Update] = []
        # NCCL waits for its graphs to be destroyed before it lets a communicator go.
        self.destroy = weakref.finalize(self, _destroy, self._graphs)
        self._group.on_close(self.destroy)
        atexit.register(self.destroy)

    def capture(self, parameters: list[Tensor]) -> int:
        """Only `parameters` may get gradients. Returns a checksum that the ranks must agree on."""

        def on_update(update: Update, scaling: Scaling) -> None:
            if update.is_capturable:
                self._captured_updates.append(update)
                update.step(scaling)
                return
            gradients = SavedGradients(self._group, parameters)
            self._eager_updates.append(EagerUpdate(update, scaling, gradients))
            if update.wrapper is not None:
                update.wrapper.end_step()
            self._end()
            self._begin()

        clear_cublas_workspaces()
        torch.cuda.empty_cache()  # The allocator cannot give memory back during a capture.
        free_before, _ = torch.cuda.mem_get_info(self._runner.comm.device)
        collects = gc.isenabled()
        gc.disable()  # Freeing another graph would invalidate the capture.
        try:
            with self._runner.on_side_stream(), self._group.capturing() as mirror:
                self._begin()
                try:
                    self.result = self._runner.run(self.arguments, on_update)
                except BaseException:
                    self._abandon()
                    raise
                self._end()
        finally:
            clear_cublas_workspaces()
            if collects:
                gc.enable()
        free, _ = torch.cuda.mem_get_info(self._runner.comm.device)
        self._runner.step_bytes = max(self._runner.step_bytes, free_before - free)
        if free < self._runner.step_bytes:
            raise MemoryError("it would leave no room for an eager step, such as a short batch's")
        self._buckets, self._gradients = mirror.buckets, SavedGradients(self._group, parameters)
        return mirror.checksum

    def replay(self, inputs: list[Tensor]) -> Any:
        """Take a step. The result is a copy, which the next step leaves alone."""
        copy_all(self._inputs, inputs)
        self.launch(EagerUpdate.run)
        self._gradients.restore()
        for each in self._captured_updates:
            if each.wrapper is not None:
                each.wrapper.after_replay()
        return map_batch(Tensor.clone, self.result)

    def launch(self, between: Callable[[EagerUpdate], None]) -> None:
        """The GPU's part of `replay`."""
        group = self._group
        for each in self._captured_updates:
            each.write_rates()
            increment_version(each.parameters)  # As an eager update would.
        for index, graph in enumerate(self._graphs):
            if index:
                between(self._eager_updates[index - 1])
            if group.nccl is None:
                graph.replay()
            else:
                with group.selected():
                    group.nccl.queue(current_stream(group), lambda _, graph=graph: graph.replay())

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # Other threads, such as a checkpoint's writer, may go on using CUDA.
        self._graphs[-1].capture_begin(self.pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        wait_for_all()
        with warnings.catch_warnings():  # Often nothing follows an eager update.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            end_capture(self._graphs[-1], self.pool)

    def _abandon(self) -> None:
        """CUDA's errors here only repeat the one that ended the step."""
        abandon_all()
        with suppress(RuntimeError):
            self._group.shared(Exchange).abandon()
        with suppress(RuntimeError):
            self._end()


def _destroy(graphs: Sequence[torch.cuda.CUDAGraph]) -> None:
    for each in graphs:
        each.reset()
