"""One training step: micro-batches, loss scaling, clipping, and skipping a non-finite gradient.

On a GPU the host does not wait for a step. Its totals stay on the device, where they decide the
clipping and whether the optimizer skips, and the host gets a copy later.
"""

import math
import warnings
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dpar
from dpar.train import gradients
from dpar.train.job import Job
from dpar.train.readback import Readback
from dpar.train.running_statistics import RunningStatistics
from dpar.train.stateful_metrics import Outputs
from dpar.train.tally import Tally, Totals, tally_parts
from dpar.util.fused import FusedOptimizer, can_fuse, patched
from dpar.util.torch_private import has_step_hooks

# Places in a step's totals, which are the tally's sums, the samples and the gradient's size.
_LOSS, _LOSS_COUNT, _GRADIENT_SIZE = 0, 1, -1
_CLIP_EPSILON = 1e-6  # As in clip_grad_norm_.


class StepResult(NamedTuple):
    """A step's figures over all ranks. `applied` is false if its gradient was not finite."""

    sums: list[float]  # A total and a count for the loss, then for each metric.
    samples: int
    applied: bool


class Stepper:
    """Takes the steps of `job`. Make it after loading any checkpoint. Collective."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._statistics = RunningStatistics(job.modules)
        self._readback = Readback()
        self._unread_outputs: deque[list[Outputs]] = deque()  # They count if their step is applied.
        self.follow_optimizer()
        # The schedule follows the data, so it steps even if the optimizer's first step is skipped.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")

    def follow_optimizer(self) -> None:
        """Call it again whenever the optimizer has new parameter groups. Collective."""
        job = self._job
        self._parameters = job.optimized_parameters
        runs_users_code = job.step_runs_users_code or has_step_hooks(job.optimizer)
        fuses = can_fuse(job.optimizer) and not runs_users_code
        self._fused = FusedOptimizer(job.optimizer, job.comm.allreduce) if fuses else None
        is_graphed = job.uses_cuda_graph
        self._graphed = dpar.graphed(self._step_on_device, job.comm) if is_graphed else None

    def step(self, parts: dpar.Parts | list[tuple[Any, int]]) -> None:
        """Train on one item of `Job.batches`; `results` tells how it went. Collective."""
        job = self._job
        totals, outputs = (self._graphed or self._compute_gradients)(parts)
        self._unread_outputs.append(outputs)
        if self._graphed is not None:  # It has updated too.
            self._readback.put(totals)
        elif self._fused is not None and self._fused.can_skip_on_device():
            self._readback.put(totals)
            self._update_on_device(totals, self._fused.choosing(True))
        else:
            self._update_on_host(totals.tolist())
        if job.schedule is not None:
            job.schedule.step()
        if job.average is not None:
            job.optimizer.wait_for_parameters()
            job.average.update()

    @property
    def unread(self) -> int:
        """The number of steps whose results are still to come."""
        return len(self._readback)

    def wait(self) -> None:
        """Wait for the device, so that `results` gives all that are unread."""
        self._readback.wait()

    def results(self) -> list[StepResult]:
        """The new results that have reached the host, in order. Ranks may differ in how many."""
        results = [
            StepResult(sums, round(samples), math.isfinite(size))
            for *sums, samples, size in self._readback.take()
        ]
        for result in results:
            outputs = self._unread_outputs.popleft()
            self._job.train_metrics.update(outputs if result.applied else [])
        return results

    def _compute_gradients(self, parts: Any) -> tuple[Totals, list[Outputs]]:
        job = self._job
        job.optimizer.zero_grad()
        self._statistics.save()
        if isinstance(parts, dpar.Parts):
            return self._run_logical_ranks(parts)
        self._backward(parts, tally := Tally())
        return self._finish_gradients(parts, tally), job.train_metrics.gather(tally.take_outputs())

    def _step_on_device(self, parts: Any) -> tuple[Totals, list[Outputs]]:
        """Inside `dpar.graphed`, every optimizer can skip a step, and is fused where it can be."""
        totals, outputs = self._compute_gradients(parts)
        self._update_on_device(totals, nullcontext())
        return totals, outputs

    def _gradients(self) -> list[Tensor]:
        """What to scale. `gradient_shard()` would miss some that this rank's optimizer reads."""
        return [gradient for each in self._parameters if (gradient := each.grad) is not None]

    def _run_logical_ranks(self, parts: dpar.Parts) -> tuple[Totals, list[Outputs]]:
        job = self._job
        sums, outputs = tally_parts(job, parts, backward=True)
        if job.scaler.enabled:
            gradients.scale(self._gradients(), job.scaler.inverse())
        # Every rank measures the whole gradient, since shares would depend on their number.
        extras = sums.new_empty(2)
        extras[0].fill_(parts.samples)
        extras[1].fill_(self._size_of(self._gradients()))
        return torch.cat([sums, extras]), outputs

    def _backward(self, parts: list[tuple[Any, int]], tally: Tally) -> None:
        job, comm = self._job, self._job.comm
        for index, (batch, samples) in enumerate(parts):
            # Many models fail on an empty batch, so a rank with no sample runs a borrowed one.
            with (
                dpar.excluded_from_batchnorm(comm, not samples),
                job.optimizer.no_sync() if index < len(parts) - 1 else nullcontext(),
            ):
                measured = job.measure(batch, is_borrowed=not samples)
                total, count = measured["loss"]
                tally.add(measured if samples else None)
                if not samples:
                    total, count = total * 0, 0
                # With several parts, the real count is known only after the last.
                divisor = count if len(parts) == 1 else job.config.batch_size / comm.size
                job.scaler.scale(dpar.global_mean(total, divisor, comm)).backward()

    def _finish_gradients(self, parts: list[tuple[Any, int]], tally: Tally) -> Totals:
        """Leave in place the gradient to clip and apply, and return the step's totals."""
        job, samples = self._job, sum(samples for _, samples in parts)
        stale = job.config.double_buffering
        if not stale:
            job.optimizer.prepare_gradients()
        if (factor := self._correction(len(parts), tally)) is not None:
            gradients.scale(self._gradients(), factor)
        if stale and job.device_type == "cuda":
            # NCCL would queue a sum behind the gradient that is about to leave, and hold up the
            # update until it has arrived. So sum first, and inspect the whole gradient here.
            totals = tally.over_ranks(job, samples, 0)
            job.optimizer.prepare_gradients()
            totals[_GRADIENT_SIZE].fill_(self._size_of(self._gradients()))
            return totals
        if stale:  # This swaps in the last step's gradient, so the correction had to come first.
            job.optimizer.prepare_gradients()
        return tally.over_ranks(job, samples, self._size_of(job.optimizer.gradient_shard()))

    def _correction(self, parts: int, tally: Tally) -> Tensor | float | None:
        """The factor that undoes the loss scale and the micro-batches' guess at the count."""
        job = self._job
        factor = job.scaler.inverse() if job.scaler.enabled else None
        if parts == 1:
            return factor
        count = tally.over_ranks(job)[_LOSS_COUNT]
        correction = job.config.batch_size / (count + (count == 0))
        return correction if factor is None else factor * correction

    def _size_of(self, share: list[Tensor]) -> Tensor | float:
        """Finite only if all of `share` is. With clipping, it is the squared norm."""
        clips = self._job.config.clip_grad_norm is not None
        return gradients.squared_norm(share) if clips else gradients.probe(share)

    def _update_on_host(self, totals: list[float]) -> None:
        job, limit = self._job, self._job.config.clip_grad_norm
        self._readback.put(totals)
        applied = math.isfinite(totals[_GRADIENT_SIZE])
        if applied:
            if limit is not None:
                factor = limit / (math.sqrt(totals[_GRADIENT_SIZE]) + _CLIP_EPSILON)
                if factor < 1:
                    gradients.scale(self._gradients(), factor)
            with self._fused.choosing(False) if self._fused else nullcontext():
                job.optimizer.step()
        if not (applied and math.isfinite(totals[_LOSS])):
            self._statistics.restore()
        job.scaler.update(not applied)

    def _update_on_device(self, totals: Tensor, fusing: AbstractContextManager[None]) -> None:
        job, limit = self._job, self._job.config.clip_grad_norm
        finite = totals.abs() < math.inf  # Half the launches of isfinite.
        found_inf = (~finite[_GRADIENT_SIZE]).float()
        if limit is not None:
            factor = limit / (totals[_GRADIENT_SIZE].sqrt() + _CLIP_EPSILON)
            gradients.scale(self._gradients(), factor.clamp(max=1))
        with fusing, patched(vars(job.optimizer), found_inf=found_inf):
            job.optimizer.step()
        self._statistics.restore_unless(finite[_GRADIENT_SIZE] & finite[_LOSS])
        job.scaler.update(found_inf)
