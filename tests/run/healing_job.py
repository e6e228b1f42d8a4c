"""A job for the train command that fails as the variable FAULTS says: one fault for each attempt.

A fault is [rank, step, place, how]. The job prints each step that it begins. So that no test
depends on the time, an automatic save is due every third step, and each lands before the next step.
"""

import json
import os
import signal
import time
from pathlib import Path

import torch

from dpar import Communicator
from dpar.checkpoint import format
from dpar.checkpoint.interval import SaveTimer
from dpar.checkpoint.saving import Save
from dpar.kernels.cpu import CpuKernels
from dpar.kernels.cuda import CudaKernels
from dpar.train.step import Stepper
from tests.train import user_job

_step = 0


def reach(place):
    faults = json.loads(os.environ.get("FAULTS", "[]"))
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    for *where, how in faults[attempt : attempt + 1]:
        if where == [user_job.rank(), _step, place]:
            _WAYS[how]()


def _wait_for_the_test():
    print(f"waiting in step {_step}", flush=True)
    while not Path(f"go on {_step}").exists():
        time.sleep(0.02)


_WAYS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(0),
    "raise": lambda: 1 / 0,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "wait": _wait_for_the_test,
}


def _after(owner, name, place, when=lambda *_: True):
    original = getattr(owner, name)

    def then_reach(*arguments):
        original(*arguments)
        if when(*arguments):
            reach(place)

    setattr(owner, name, then_reach)


def _packs_gradients(kernels, *_):
    return kernels.flat_dtype.itemsize < 8  # Counts and buffers go first, in float64.


def _count_steps(set_step=Communicator.set_step, step=Stepper.step):
    def noted(comm, number):
        global _step
        _step = number
        set_step(comm, number)

    def printed(self, parts):
        if self._job.comm.rank == 0:
            print(f"begins step {_step} on {self._job.comm.size}", flush=True)
        time.sleep(float(os.environ.get("STEP_S", 0)))
        step(self, parts)

    Communicator.set_step, Stepper.step = noted, printed


def _save_by_the_step(start=Save.start):
    def start_and_join(self, comm, *arguments):
        start(self, comm, *arguments)
        self.join()
        comm.barrier()

    SaveTimer.is_due, Save.start = lambda _: _step % 3 == 0, start_and_join


class Net(user_job.Net):
    def __init__(self, norm="batch", dropout=0.3):
        super().__init__(norm, dropout)
        _count_steps()
        _after(CpuKernels, "gather_window", "exchange", _packs_gradients)
        _after(CudaKernels, "memcpy_gather", "exchange", _packs_gradients)
        _after(format, "write_part", "save")
        _save_by_the_step()

    def forward(self, x):
        output = super().forward(x)
        reach("forward" if self.training else "evaluation")
        return output


class Halting(torch.optim.Optimizer):
    """SGD with momentum, which can fail when it has updated some of the weights."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in filter(lambda each: each.grad is not None, group["params"]):
                speed = self.state[each].setdefault("speed", torch.zeros_like(each))
                each.data.sub_(group["lr"] * speed.mul_(0.9).add_(each.grad))
                reach("update")


class Shrinking:
    """A callback that must run once for each step, and leaves no trace of its write."""

    def on_step(self, run):
        run.model.head.bias.data.mul_(0.9)
        reach("callback")
