"""A step replayed by dpar.graphed, beside eager DDP and DDP's two ways to a CUDA graph."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import dpar
from benchmarks.contenders import Ddp, Dpar, Plain, compiled, ddp_settings
from benchmarks.timing import Row, interleave, summarise
from benchmarks.workloads import WORKLOADS, Workload
from dpar import Communicator
from dpar.util.torch_private import clear_cublas_workspaces

GRAPHED, BY_HAND, REDUCE_OVERHEAD = "dpar graphed", "DDP captured by hand", "DDP reduce-overhead"
_EAGER_STEPS_BEFORE_CAPTURE = 11  # What DDP needs.
_CHECKED_STEPS = 16
_TOLERANCE = 0.1  # As a share of the update.
_EAGER_STEPS = 10
_REPLAYED_STEPS = 200  # So that each turn of dpar's includes one of its checks for drift.


class Graphed(Dpar):
    def __init__(self, workload: Workload, comm: Communicator, **options: Any) -> None:
        super().__init__(workload, comm, **options)
        self._batch = self.x, self.y
        self.step: Any = dpar.graphed(self._step, comm)

    def __call__(self) -> None:
        self.step(*self._batch)

    def _step(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y
        Plain.__call__(self)


class CapturedDdp(Ddp):
    """As PyTorch's notes on CUDA graphs advise. Like dpar, it copies each batch into place."""

    def __init__(self, workload: Workload, comm: Communicator, **options: Any) -> None:
        self._side, self._calls = torch.cuda.Stream(), 0
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._side):
            super().__init__(workload, comm, gradient_as_bucket_view=True, **options)
        torch.cuda.synchronize()
        self._batch = self.x.clone(), self.y.clone()
        for group in self.optimizer.param_groups:
            group["capturable"] = True

    def __call__(self) -> None:
        self._calls += 1
        if self._calls <= _EAGER_STEPS_BEFORE_CAPTURE:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._side):
                super().__call__()
            torch.cuda.synchronize()
            return
        if self._calls == _EAGER_STEPS_BEFORE_CAPTURE + 1:
            clear_cublas_workspaces()
            with torch.cuda.graph(self.graph, stream=self._side, capture_error_mode="thread_local"):
                super().__call__()
            clear_cublas_workspaces()
        self.x.copy_(self._batch[0])
        self.y.copy_(self._batch[1])
        self.graph.replay()


def measure(comm: Communicator, rounds: int, name: str) -> Iterator[Row]:
    """Batch norm is synchronised in every contender."""
    workload = WORKLOADS[name]._replace(decay_groups=True)
    makers = ddp_settings() | {BY_HAND: CapturedDdp}
    makers = {label: partial(make, sync_batchnorm=True) for label, make in makers.items()}
    if find_spec("triton") and shutil.which("gcc"):
        makers[REDUCE_OVERHEAD] = partial(compiled, makers["DDP view"], mode="reduce-overhead")
    makers[GRAPHED] = partial(Graphed, sync_batchnorm=True)
    contenders = {label: make(workload, comm) for label, make in makers.items()}
    try:
        _check(contenders)
        eager = ddp_settings().keys()
        steps = {label: _EAGER_STEPS if label in eager else _REPLAYED_STEPS for label in makers}
        turns = {label: partial(_repeat, contenders[label], steps[label]) for label in makers}
        times = interleave(comm, turns, rounds, warm_up=False)
    finally:  # NCCL would wait for it at the exit.
        by_hand: Any = contenders[BY_HAND]
        by_hand.graph.reset()
    for label, turn in times.items():
        figures = summarise(turn / steps[label])
        yield {"workload": name, "contender": label, "eager": label in eager, **figures}


def _check(contenders: Mapping[str, Any]) -> None:
    """Each must reach plain DDP's weights, and dpar's last steps must have been replays."""
    start = _weights(contenders["DDP"])
    for label, contender in contenders.items():
        _repeat(contender, _CHECKED_STEPS)
        expected = _weights(contenders["DDP"])
        error = ((_weights(contender) - expected).norm() / (expected - start).norm()).item()
        if not error < _TOLERANCE:
            raise AssertionError(f"{label} is {error:.1%} of the update away from DDP")
    if not contenders[GRAPHED].step.replays:
        raise AssertionError("dpar did not replay the step")


def _repeat(contender: Plain, steps: int) -> None:
    for _ in range(steps):
        contender()


def _weights(contender: Plain) -> Tensor:
    return parameters_to_vector(contender.model.parameters()).detach()
