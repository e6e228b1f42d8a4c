"""One training step: micro-batches, loss scaling, clipping, and skipping a non-finite gradient."""

import math
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dpar
from dpar.train.job import Job
from dpar.train.tally import Tally
from dpar.util.torch_private import copy_all, sparse_entries


class StepResult(NamedTuple):
    """A step's figures over all ranks. `applied` is false if its gradient was not finite."""

    sums: list[float]  # A total and a count for the loss, then for each metric.
    samples: int
    applied: bool


class Stepper:
    """Takes the steps of `job`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._parameters = [p for group in job.optimizer.param_groups for p in group["params"]]
        # Gradients are the same everywhere, so each rank need only inspect some.
        largest_first = sorted(self._parameters, key=Tensor.numel, reverse=True)
        self._inspected = largest_first[job.comm.rank :: job.comm.size]
        self._statistics = [
            buffer
            for module in job.model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        # The schedule follows the data, so it steps even if the optimizer's first step is skipped.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")

    def step(self, parts: list[tuple[Any, int]]) -> StepResult:
        """Train on one item of the loader's `steps()`. Collective."""
        job, tally = self._job, Tally()
        job.optimizer.zero_grad()
        copy_all(self._statistics_before, self._statistics)
        self._backward(parts, tally)
        job.optimizer.prepare_gradients()
        job.scaler.unscale_(job.optimizer)

        own_samples = sum(samples for _, samples in parts)
        *sums, samples, probe = tally.over_ranks(job, own_samples, self._clip_and_probe())
        applied = math.isfinite(probe)
        if applied:
            job.scaler.step(job.optimizer)
        if not (applied and math.isfinite(sums[0])):
            copy_all(self._statistics, self._statistics_before)
        job.scaler.update()
        if job.schedule is not None:
            job.schedule.step()
        return StepResult(sums, round(samples), applied)

    def _backward(self, parts: list[tuple[Any, int]], tally: Tally) -> None:
        job, comm = self._job, self._job.comm
        for index, (batch, samples) in enumerate(parts):
            # Many models fail on an empty batch, so a rank with no sample runs a borrowed one.
            with (
                dpar.excluded_from_batchnorm(comm, not samples),
                job.optimizer.no_sync() if index < len(parts) - 1 else nullcontext(),
            ):
                measured = job.measure(batch)
                total, count = measured["loss"]
                if samples:
                    tally.add(measured)
                else:
                    total, count = total * 0, 0
                # With several parts, the real count is known only after the last.
                divisor = count if len(parts) == 1 else job.config.batch_size / comm.size
                job.scaler.scale(dpar.global_mean(total, divisor, comm)).backward()
        if len(parts) > 1:
            correction = job.config.batch_size / (tally.over_ranks(job)[1] or 1)
            for gradient in _values(self._parameters):
                gradient.mul_(correction)

    def _clip_and_probe(self) -> Tensor | float:
        """A number whose sum over the ranks is finite only if every gradient is."""
        limit = self._job.config.clip_grad_norm
        if limit is not None:
            for parameter in self._parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
            gradients = _values(self._parameters)
            norm = torch.nn.utils.get_total_norm(gradients)
            factor = (limit / (norm + 1e-6)).clamp(max=1)  # As clip_grad_norm_, but for sparse too.
            for gradient in gradients:
                gradient.mul_(factor)
            return norm
        sums = [
            each.sum(dtype=torch.float32 if each.itemsize == 2 else None)
            for each in _values(self._inspected)
        ]
        return torch.stack(sums).sum().abs() if sums else 0.0


def _values(parameters: list[Tensor]) -> list[Tensor]:
    gradients = (parameter.grad for parameter in parameters)
    return [sparse_entries(g)[1] if g.is_sparse else g for g in gradients if g is not None]
