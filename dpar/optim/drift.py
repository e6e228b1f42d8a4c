"""Checks that the ranks' replicas are still the same, and says what parted them.

A comparison reads every tensor, so most steps have none. A fault in the program shows in its first
steps, so those are checked more often: 1, 2, 4, 8 and so on.
"""

import operator
import weakref
from itertools import zip_longest

import torch
from torch import Tensor, nn

from dpar.communicator import Communicator, group_of
from dpar.nn.fingerprints import differing
from dpar.sync.reducer import Reducer
from dpar.sync.tracked import TrackedOptimizer
from dpar.util.text import listing, warn
from dpar.util.torch_private import BatchNorm, has_several_gradient_hooks, versions

_LARGEST_ROUNDING = 4e-6  # Of the largest element. In 16 bits, a rounding is as large as an update.
_ADD_A_TERM = (
    "To add a term of this rank's own, put it in the loss, or assign it: p.grad = p.grad + term."
)


class DriftCheck:
    """Watches one wrapped optimizer's parameters, and the rest of its `model`."""

    def __init__(
        self,
        comm: Communicator,
        reducer: Reducer | None,
        record: TrackedOptimizer,
        model: nn.Module | None,
        every_steps: int,
    ) -> None:
        """There is no `reducer` where gradients stay local until the update."""
        self._comm, self._group = comm, group_of(comm)
        self._record, self._every = record, every_steps
        self._reducer = reducer if every_steps else None
        # Weak, because the reducer holds on to this until the first step.
        self._model = None if model is None else weakref.ref(model)
        self._step, self._passes = 1, 0
        self._reported: set[str] = set()
        self.averages_again = self._has_mended = False
        # Gathering the shards hides a fault for good, so under sharding writes are watched.
        self._watches_weights = self._watches_gradients = False
        self._patterns: set[tuple[int, ...]] = set()  # Of the writes to the gradients.
        self._gradient_versions: list[int] = []
        self._versions: list[int] = []  # Of the parameters, as the last step left them.

    def start(self, *, is_sharded: bool) -> None:
        """The optimizer has been wrapped."""
        self._record.is_being_checked = self._is_due(1)
        if self._reducer is not None:
            self._reducer.after_backward[self._record] = self._after_backward
            self._watches_weights = is_sharded
            self._watches_gradients = is_sharded and not self._record.pieces

    def _after_backward(self) -> None:
        """Only before the first step, which a program that updates in its hooks may never take.

        Without such hooks, the weights may be perturbed for this pass alone, as SAM does.
        """
        self._passes += 1
        if self._passes > 1 and self._is_due(self._passes):
            trained = self._trained().values()
            is_hooked = any(map(has_several_gradient_hooks, trained))
            is_suspect = is_hooked or all(each.grad is None for each in trained)
            if self._group.check("looking for updates in hooks", is_suspect).high:
                self.check_weights(in_a_step=True)

    def before_update(self, parameters: list[Tensor]) -> None:
        if self._reducer is not None:
            self._reducer.after_backward.pop(self._record, None)
        if self._record.is_being_checked:
            self.check_weights(in_a_step=True)
        elif self._watches_weights:
            self._check_written_weights(parameters)

    def after_step(self, parameters: list[Tensor]) -> None:
        self._step += 1
        self._record.is_being_checked = self._is_due(self._step)
        if self._watches_weights:
            self._versions = versions(parameters)

    @torch.compiler.disable
    def check_weights(self, *, in_a_step: bool = False) -> None:
        """Raise if a trained parameter differs, and warn once of any other tensor. Collective.

        The checks that run `in_a_step`, unasked, mend a difference that is only rounding.
        """
        trained = self._trained()
        self._require_same(trained, in_a_step)
        model = self._model() if self._model else None
        rest = {each.name: each.parameter() for each in self._record.members}
        if model is not None:
            rest = {**dict(model.named_buffers()), **dict(model.named_parameters())}
        known = set(trained.values())
        others = {
            name: each
            for name, each in rest.items()
            if each is not None and each not in known and name not in self._reported
        }
        if found := differing(self._group, "the buffers", others):
            self._reported.update(found)
            if self._group.rank == 0:
                _warn_of_buffers(list(found), model, self._group.logical_ranks)

    def _trained(self) -> dict[str, Tensor]:
        members = ((each.name, each.parameter()) for each in self._record.members)
        return {name: each for name, each in members if each is not None and each.requires_grad}

    def _check_written_weights(self, parameters: list[Tensor]) -> None:
        now, before = versions(parameters), self._versions
        if self._group.check("looking for changed weights", now != before).high:
            mine = [
                index for index, pair in enumerate(zip_longest(now, before)) if len(set(pair)) > 1
            ]
            anywhere = set().union(*self._group.allgather_object(mine, "the changed weights"))
            written = {each for index, each in enumerate(parameters) if index in anywhere}
            trained = {name: each for name, each in self._trained().items() if each in written}
            self._require_same(trained, in_a_step=True)

    def _require_same(self, trained: dict[str, Tensor], in_a_step: bool) -> None:
        if not (found := differing(self._group, "the weights", trained)):
            return
        if in_a_step and self._mend_rounding({name: trained[name] for name in found}):
            return
        step = self._group.journal.step - (0 if in_a_step else 1)
        raise self._group.mismatch(
            "the weights, which have drifted apart",
            next(iter(found.values())),
            f"Seen at step {max(step, 1)}. Something changed it on some ranks "
            "only, or from one rank's own data or random numbers: a gradient hook that steps an "
            "optimizer before the gradients are averaged (step after backward instead), a term "
            "added to .grad in place (assign it instead), an optimizer's eval() (call it on every "
            "rank), or the model itself. Otherwise the ranks' hardware is unlike or faulty. "
            "drift_every_steps=0 turns this check off.",
        )

    @torch.no_grad()
    def _mend_rounding(self, weights: dict[str, Tensor]) -> bool:
        """Take rank 0's, unless one is further from it than a few roundings would put it."""
        for name, mine in weights.items():
            if not mine.is_floating_point() or mine.layout is not torch.strided:
                return False
            first = self._comm.broadcast(mine.detach().clone(memory_format=torch.contiguous_format))
            tolerance = min(16 * torch.finfo(mine.dtype).eps, _LARGEST_ROUNDING) * first.abs().max()
            is_far = not (mine - first).abs().max() <= tolerance
            if self._group.check(f"measuring the drift of {name}", is_far).high:
                return False
            mine.copy_(first)
        if self._group.rank == 0 and not self._has_mended:
            warn(
                f"the ranks differ by rounding in {listing(list(weights))}, so all take rank 0's. "
                "Some rank has changed the weights and changed them back, as a schedule-free "
                "optimizer's eval() and train() do. Do that on every rank, or on a copy."
            )
        self._has_mended = True
        return True

    @torch.compiler.disable
    def check_gradients(self, parameters: list[Tensor]) -> None:
        """Just before an update, look for a rank's own change to the mean gradients. Collective."""
        reducer, record = self._reducer, self._record
        if reducer is None:
            return
        if self.averages_again:
            reducer.average_again(record)
            return
        is_due = record.is_being_checked
        if self._watches_gradients:
            is_new = self._are_written_in_a_new_way(parameters)
            is_due |= self._group.check("looking for changed gradients", is_new).high > 0
        if is_due:
            self._compare_gradients(reducer)

    def _are_written_in_a_new_way(self, parameters: list[Tensor]) -> bool:
        """A new gradient's version counts this step's writes, and a reused one's grows by them."""
        now = versions(list(map(operator.attrgetter("grad"), parameters)))
        before, self._gradient_versions = self._gradient_versions, now
        if tuple(now) in self._patterns:
            return False
        growth = tuple(map(operator.sub, now, before))
        if growth in self._patterns:
            return False
        self._patterns.update((tuple(now), growth))
        return True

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
        self.averages_again = True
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


def _warn_of_buffers(names: list[str], model: nn.Module | None, logical_ranks: int | None) -> None:
    if logical_ranks:
        warn(
            f"the ranks differ in {listing(names)}, so the result depends on their number. "
            "logical_ranks merges only the buffers that the model's state_dict() holds."
        )
        return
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
