"""Checks that the ranks' replicas are still the same, and says what parted them.

A comparison reads every tensor, so most steps have none. A fault in the program shows in its first
steps, so those are checked more often: 1, 2, 4, 8 and so on.
"""

import weakref

import torch
from torch import Tensor, nn

from dpar.comm.group import Group
from dpar.nn.fingerprints import differing
from dpar.nn.gradients.reducer import Reducer
from dpar.nn.gradients.tracked import TrackedOptimizer
from dpar.util.text import listing, warn
from dpar.util.torch_private import BatchNorm

_ADD_A_TERM = (
    "To add a term of this rank's own, put it in the loss, or assign it: p.grad = p.grad + term."
)


class DriftCheck:
    """Watches one wrapped optimizer's parameters, and the rest of its `model`."""

    def __init__(
        self,
        group: Group,
        reducer: Reducer | None,
        record: TrackedOptimizer,
        model: nn.Module | None,
        every_steps: int,
    ) -> None:
        """There is no `reducer` where gradients stay local until the update."""
        self._group, self._record, self._every = group, record, every_steps
        self._reducer = reducer if every_steps else None
        # Weak, because the reducer holds on to this until the first step.
        self._model = None if model is None else weakref.ref(model)
        self._step, self._passes = 1, 0
        self._reported: set[str] = set()
        self._patterns: set[tuple[int, ...]] = set()  # Of the writes to the mean gradients.
        self._averages_again = self._watches_writes = False

    def start(self, *, is_sharded: bool) -> None:
        """The optimizer has been wrapped."""
        self._record.is_being_checked = self._is_due(1)
        if self._reducer is not None:
            self._reducer.after_backward[self._record] = self._after_backward
            if is_sharded and not self._record.pieces:
                self._watches_writes = True
                self._reducer.count_writes()

    def _after_backward(self) -> None:
        """Only before the first step, which a program that updates in its hooks may never take."""
        self._passes += 1
        if self._passes > 1 and self._is_due(self._passes):
            self.check_weights()

    def before_update(self) -> None:
        if self._reducer is not None:
            self._reducer.after_backward.pop(self._record, None)
        if self._record.is_being_checked:
            self.check_weights()

    def after_step(self) -> None:
        self._step += 1
        self._record.is_being_checked = self._is_due(self._step)

    @torch.compiler.disable
    def check_weights(self) -> None:
        """Raise if a trained parameter differs, and warn once of any other tensor. Collective."""
        members = {each.name: each.parameter() for each in self._record.members}
        trained = {name: p for name, p in members.items() if p is not None and p.requires_grad}
        model = self._model() if self._model else None
        rest: dict[str, Tensor | None] = members
        if model is not None:
            rest = {**dict(model.named_buffers()), **dict(model.named_parameters())}
        known = set(trained.values())
        others = {
            name: each
            for name, each in rest.items()
            if each is not None and each not in known and name not in self._reported
        }
        if found := differing(self._group, "the weights", trained):
            raise self._group.mismatch(
                "the weights, which have drifted apart",
                next(iter(found.values())),
                f"Seen at step {max(self._group.journal.step, 1)}. Something changed it from one "
                "rank's own data or random numbers: a gradient hook that steps an optimizer "
                "before the gradients are averaged (step after backward instead), a term added to "
                ".grad in place (assign it instead), or the model or optimizer itself. Otherwise "
                "the ranks' hardware is unlike or faulty. drift_every_steps=0 turns this check "
                "off.",
            )
        if found := differing(self._group, "the buffers", others):
            self._reported.update(found)
            if self._group.rank == 0:
                _warn_of_buffers(list(found), model)

    @torch.compiler.disable
    def check_gradients(self) -> None:
        """Just before an update, look for a rank's own change to the mean gradients. Collective."""
        reducer, record = self._reducer, self._record
        if reducer is None:
            return
        if self._averages_again:
            reducer.average_again(record)
            return
        is_due = record.is_being_checked
        if self._watches_writes:
            # Gathering the shards would hide the fault for good, so no new kind of step may pass.
            pattern = reducer.writes_since_averaging(record)
            is_new = pattern not in self._patterns
            self._patterns.add(pattern)
            is_due |= self._group.check("looking for changed gradients", is_new).high > 0
        if is_due:
            self._compare_gradients(reducer)

    def _compare_gradients(self, reducer: Reducer) -> None:
        record, gradients = self._record, {}
        for each in record.members:
            if (gradient := each.gradient()) is not None and each.scattered is None:
                gradients[each.name] = gradient
        if record.pieces:
            self._look_outside_the_shard()
        if not (found := differing(self._group, "the gradients", gradients)):
            return
        name, sides = next(iter(found.items()))
        if self._step > 1 or record.pieces:
            raise self._group.mismatch(
                f"the gradient of {name}, which was changed in place after backward",
                sides,
                f"{_ADD_A_TERM} drift_every_steps=0 turns this check off.",
            )
        # No update has gone wrong yet, and a mean is linear, so a second one puts it right.
        self._averages_again = True
        reducer.average_again(record)
        if self._group.rank == 0:
            warn(
                f"the gradient of {name} was changed in place after backward, differently on each "
                "rank, so every step will average the gradients a second time. Clip them only "
                f"after optimizer.prepare_gradients(). {_ADD_A_TERM}"
            )

    def _look_outside_the_shard(self) -> None:
        """The reducer zeroed what this rank does not own. Scaling and clipping leave it zero."""
        written = {
            each.name: torch.cat([part.abs().gt(0).any()[None] for part in parts]).any()
            for each in self._record.members
            if (parts := each.foreign_parts(self._group.rank))
        }
        if name := next(filter(written.__getitem__, written), None):
            warn(
                f"something was added in place to the gradient of {name}. With shard_gradients, "
                "that is right only if every rank adds the same. To add a term of this rank's "
                "own, put it in the loss."
            )

    def _is_due(self, count: int) -> bool:
        if not self._every:
            return False
        return count % self._every == 0 or (count < self._every and count.bit_count() == 1)


def _warn_of_buffers(names: list[str], model: nn.Module | None) -> None:
    modules = dict(model.named_modules()) if model else {}
    norms = [name for name in names if isinstance(modules.get(name.rpartition(".")[0]), BatchNorm)]
    if norms:
        warn(
            f"batch norm is not synchronised: the ranks differ in {listing(norms)}. For one "
            "process's result, call dpar.convert_batchnorm(model, comm)."
        )
    if others := [name for name in names if name not in norms]:
        warn(
            f"the ranks differ in {listing(others)}, so the result depends on the number of ranks. "
            "A buffer that forward updates must take its statistics from the whole batch, with "
            "dpar.global_mean or dpar.global_cat."
        )
