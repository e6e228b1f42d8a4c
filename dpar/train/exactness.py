"""Refuses a job whose loss or metrics depend on how a batch is split between the ranks.

A few small batches go forward twice: whole on rank 0, and in parts on ranks 0 and 1, or on one
rank in turn. The totals must agree. A control run of the whole shows how far rounding and chance
alone can move them.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import dpar
from dpar import InputError, MismatchError
from dpar.train.fixed_randomness import FixedRandomness
from dpar.train.forward_trace import NOT_A_SUM, ForwardTrace
from dpar.train.job import Job
from dpar.train.trial_batches import Split, splits_of
from dpar.util.batches import map_batch
from dpar.util.seeding import random_state_kept, seed_all
from dpar.util.text import warn
from dpar.util.torch_private import BatchNorm

_TOLERANCE, _SMALLEST_SCALE, _TIMES_THE_CONTROL = 1e-6, 0.1, 10
_CONTROLS, _LARGE_BYTES = 4, 1 << 20
_UNTRIED = "dpar could not try whether the result depends on how a batch is split; dpar.verify can."


class _Run(NamedTuple):
    means: dict[str, float]  # Empty if a rank could not run it.
    trace: ForwardTrace | None
    failure: str = ""


@torch.no_grad()
def require_exactness(job: Job) -> None:
    """Collective. Call it before loading a checkpoint, so that a restart gets the same answer."""
    config = job.config
    is_split = job.comm.size > 1 or config.micro_batches > 1
    if not is_split or config.logical_ranks or not config.checks.exactness:
        return
    splits, failure = splits_of(job)
    if failure and not splits:
        warn(f"{_UNTRIED} Cutting a small batch gave {failure}")
    # Evaluation mode turns off most randomness that cannot be held fixed, such as masks from NumPy.
    for training in (True, False):
        trial = _Trial(job, training)
        with random_state_kept(job.comm.device), _without_tf32():
            runs = [(trial.run(each), trial.run(each, in_parts=True)) for each in splits]
            failures = [whole.failure or parts.failure for whole, parts in runs]
            is_bad_input = any(each.startswith("InputError") for each in failures)  # Said later.
            if training and failures and all(failures) and not is_bad_input:
                warn(f"{_UNTRIED} A small batch without gradients gave {failures[0]}")
            if not any(_gaps(*pair) for pair in runs):
                return
            noise: dict[str, float] = {}
            for number in range(_CONTROLS):
                each, (whole, _) = splits[number % len(splits)], runs[number % len(splits)]
                for name, gap in _gaps(whole, trial.run(each, control=1 + number), 0).items():
                    noise[name] = max(gap, noise.get(name, 0))
            for name in job.measure_names:
                limit = _TIMES_THE_CONTROL * noise.get(name, 0)
                found = [i for i, pair in enumerate(runs) if _gaps(*pair).get(name, 0) > limit]
                # In one batch alone, rounding may have tipped a tie, as in a choice of experts.
                if len(found) >= min(2, len(splits)):
                    raise trial.refusal(splits[found[0]], name)


def _gaps(one: _Run, other: _Run, tolerance: float = _TOLERANCE) -> dict[str, float]:
    """The differences that count, between the means that are finite in both."""
    return {
        name: gap
        for name in one.means.keys() & other.means.keys()
        if math.isfinite(gap := abs(one.means[name] - other.means[name]))
        and gap > tolerance * max(abs(one.means[name]), _SMALLEST_SCALE)
    }


class _Trial:
    """Runs copies of the model and the loss, which forward is free to change."""

    def __init__(self, job: Job, training: bool) -> None:
        self._job, self._training = job, training
        weights = (each for each in job.modules.parameters() if type(each) is nn.Parameter)
        # A last layer that starts at zero gives all samples one loss, which would hide any fault.
        self._zeros = {w for w in weights if w.requires_grad and w.ndim > 1 and not w.any()}

    def run(
        self,
        split: Split,
        *,
        in_parts: bool = False,
        control: int = 0,
        traced: bool = False,
    ) -> _Run:
        """Collective. A rank with no part runs the whole, which then counts for nothing."""
        comm, trace = self._job.comm, None
        is_counted = comm.rank < 1 + in_parts
        batches = [split.whole]
        if in_parts and is_counted:
            batches = list(split.parts[comm.rank :: comm.size])
        measured: list[dict[str, Any]] = []
        failure = ""
        try:
            for batch in batches:
                with ExitStack() as stack:
                    job = self._copy_of_job()
                    stack.enter_context(dpar.excluded_from_batchnorm(comm, not is_counted))
                    if control:
                        self._disturb(job, batch, is_counted)
                    if traced:
                        trace = trace or stack.enter_context(ForwardTrace(job.model, comm.device))
                    elif not isinstance(job.model, torch.jit.ScriptModule):
                        job.model.register_forward_hook(_with_larger_numbers)
                    measured.append(self._measure(job, batch, is_counted, seed=control))
        except Exception as error:  # It is no verdict. Training reports it, if it fails there too.
            failure = f"{type(error).__name__}: {error}"
        if failures := self._failures_of_all(failure):
            return _Run({}, None, failures[0])
        # In 16 bits, rounding often tips an accuracy.
        names = ["loss"] if self._job.dtype.itemsize < 4 else self._job.measure_names
        sums = [[list(map(float, each[name])) for name in names] for each in measured]
        totals = torch.tensor(sums, dtype=torch.float64).sum(0)
        totals = comm.allreduce(totals if is_counted else totals.zero_())
        return _Run(dict(zip(names, (totals[:, 0] / totals[:, 1]).tolist(), strict=True)), trace)

    def refusal(self, split: Split, name: str) -> InputError:
        """Collective."""
        whole, parts = (self.run(split, in_parts=each, traced=True) for each in (False, True))
        samples, cause = sum(split.samples), None
        if whole.trace and parts.trace:
            cause = parts.trace.first_departure_from(whole.trace, 1e-3, (split.samples[0], samples))
        what = "the loss" if name == "loss" else f"the metric {name!r}"
        cause = self._job.comm.broadcast_object(cause) or f"{what} {NOT_A_SUM}"
        return InputError(
            f"the result would depend on how each batch is split. On {samples} samples, {what} is "
            f"{whole.means.get(name, math.nan):.9g} in one piece, and "
            f"{parts.means.get(name, math.nan):.9g} in two.\nLikely cause: {cause}\n"
            "Ways on: have the loss or metric return (total, count), as sums over its samples or "
            "tokens; set `logical_ranks`, which cuts each batch alike on any number of ranks; or "
            "accept the difference with `checks.exactness: false`.",
            on_every_rank=True,
        )

    def _copy_of_job(self) -> Job:
        job = self._job
        # Large weights are not copied, nor large tables of integers, such as packed weights.
        tables = [each for each in job.modules.buffers() if not each.is_floating_point()]
        shared = [job.train_data, *(each for each in tables if each.nbytes > _LARGE_BYTES)]
        # deepcopy refuses a tensor that was computed from weights, as weight_norm's is.
        attributes = (each for module in job.modules.modules() for each in vars(module).values())
        shared += [each for each in attributes if isinstance(each, Tensor) and not each.is_leaf]
        memo = {id(each): each for each in shared}
        memo |= {id(each): self._stand_in(each) for each in job.modules.parameters()}
        twin = job.plain_copy(memo)
        twin.modules.train(self._training)
        is_synchronised = job.config.sync_batchnorm and job.comm.size > 1
        for module in twin.modules.modules():
            if isinstance(module, BatchNorm) and not is_synchronised:
                # The user has chosen that it sees one part at a time.
                vars(module)["forward"] = nn.Identity().forward
            elif isinstance(module, BatchNorm) and not self._training:
                module.train()
        return twin

    def _stand_in(self, weight: nn.Parameter) -> nn.Parameter:
        if type(weight) is not nn.Parameter:
            return weight
        values = weight.detach()
        if weight in self._zeros:
            waves = (
                torch.arange(weight.numel(), device=weight.device).sin() / weight.shape[-1] ** 0.5
            )
            values = waves.view(weight.shape).to(weight.dtype)
        elif weight.nbytes <= _LARGE_BYTES:
            values = values.clone()
        twin = nn.Parameter(values, weight.requires_grad)
        vars(twin).update(vars(weight))
        return twin

    def _measure(self, job: Job, batch: Any, is_counted: bool, seed: int) -> dict[str, Any]:
        device = job.comm.device
        seed_all(device, job.config.seed, "trial", seed)
        batch = map_batch(lambda tensor: tensor.to(device, copy=True), batch)
        with FixedRandomness():
            return job.measure(batch, is_borrowed=not is_counted)

    def _disturb(self, job: Job, batch: Any, is_counted: bool) -> None:
        """Move on whatever state the model keeps, and have each layer round differently."""
        self._measure(job, batch, is_counted, seed=-1)
        for module in job.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(_rounded_otherwise)

    def _failures_of_all(self, mine: str) -> list[str]:
        while True:
            # If this rank has failed alone, the others are still in a collective of the model's.
            with suppress(MismatchError):
                failures = filter(None, self._job.comm.allgather_object(mine))
                return sorted(failures, key=lambda text: text.startswith("MismatchError"))


def _with_larger_numbers(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A term that balances experts has a small weight, and hardly varies before training."""
    return map_batch(lambda x: x if x.ndim or not x.is_floating_point() else 64 * x, output)


def _rounded_otherwise(module: nn.Module, inputs: Any, output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return output
    signs = (1000 * output.float().nan_to_num(0, 0, 0)).sin().sign().to(output.dtype)
    return output * (1 + torch.finfo(output.dtype).eps * signs)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Its rounding would hide what the trial looks for."""
    cudnn: Any = torch.backends.cudnn
    kinds = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    before = [each.fp32_precision for each in kinds]
    for each in kinds:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each, precision in zip(kinds, before, strict=True):
            each.fp32_precision = precision
