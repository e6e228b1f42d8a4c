"""Checks that the ranks' replicas are still the same, and says what parted them.

A comparison reads every tensor, so most steps have none. A fault in the program shows in its first
steps, so those are checked more often: 1, 2, 4, 8 and so on. Gradients that are written in a new
way bring a check too, and the model is compared before it is saved and when the job ends.
"""

import operator
import weakref
from collections.abc import Callable
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpar.comm.group import Group
from dpar.comm.label import StepLabel
from dpar.nn.batch_norm import keeps_own_statistics
from dpar.nn.fingerprints import differing, has_values
from dpar.nn.local_buffers import LocalBuffers
from dpar.sync.arriving import wait_for_all
from dpar.sync.parameters import Holds, OptimizerState, writes_to_means
from dpar.util.drift_schedule import is_drift_check_due
from dpar.util.text import listing, warn
from dpar.util.torch_private import (
    BatchNorm,
    buffer_slots,
    hooks_after_gradient,
    tensor_tables,
    versions,
)

_LARGEST_ROUNDING = 4e-6  # Relative. In 16 bits, a rounding is as large as an update.
_TURN_OFF = "drift_every_steps=0 turns this check off."
_parameter_of = operator.attrgetter("parameter")
_values_of = operator.methodcaller("values")


class Replicas:
    """The drift checks of a group's wrapped optimizers. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self._group, self.numbers = group, count()
        self.checks: dict[int, DriftCheck] = {}  # Ranks drop them at different times.
        self.comparisons = 0  # Of the weights, by any of them.
        group.end_checks.append(self.compare)

    def local_buffers(self) -> set[Tensor]:
        """The buffers of the optimizers' models that are meant to differ between ranks."""
        return self._group.shared(LocalBuffers).tensors()

    def compare(self, is_common: Callable[[Tensor], bool | None] = lambda _: None) -> None:
        """Raise unless training has left every rank with the same weights. Collective.

        A checkpoint has `is_common` say so of each weight that it holds, and None of any other.
        Those others count only as a step left them, since a rank may load a model of its own.
        """
        wait_for_all()
        # A signal may have ended the program before an update on one rank, and after it on another.
        if self._group.check("counting updates", self._group.shared(StepLabel).steps).differ:
            return
        weights, untrained, caches = {}, {}, set()
        for suffix, check in self._with_suffixes():
            unchecked = check.take_unchecked()
            for name, each in check.trained().items():
                verdict = is_common(each)
                if verdict is False or (verdict is None and each in unchecked):
                    weights[name + suffix] = each
            rest = check.untrained()
            caches |= rest.caches
            for name, each in rest.shared.items():
                if each in unchecked and not is_common(each):
                    untrained[name + suffix] = each
        _require_same(self._group, weights, fix_rounding=True)
        _require_same_untrained(self._group, untrained, caches)

    def compare_without_fixing(self, is_common: Callable[[Tensor], bool | None]) -> list[Tensor]:
        """For a save at a step that no other run repeats, which must leave no trace. Collective.

        It raises if trained weights have drifted, and returns what differs only by rounding.
        """
        group, trained, others = self._group, dict[str, Tensor](), dict[str, Tensor]()
        for suffix, check in self._with_suffixes():
            trained |= {name + suffix: each for name, each in check.trained().items()}
            others |= {name + suffix: each for name, each in check.untrained().shared.items()}
        suspects = {n: each for n, each in (others | trained).items() if is_common(each) is False}
        rounded = []
        for name, sides in differing(group, "the weights", suspects).items():
            if _rank_0s_if_near(group, name, suspects[name]) is not None:
                rounded.append(suspects[name])
            elif name in trained:
                raise _drifted(group, sides)
        return rounded

    def _with_suffixes(self) -> list[tuple[str, "DriftCheck"]]:
        """Each check, after what tells its tensors' names from another optimizer's."""
        checks = list(self.checks.items())
        return [(f" of optimizer {n + 1}" if n else "", check) for n, check in checks]


class Untrained(NamedTuple):
    """The tensors that an optimizer does not update, by name, apart from the local buffers."""

    shared: dict[str, Tensor]  # These must be the same on all ranks.
    caches: set[Tensor]  # Those among them that `state_dict()` leaves out.
    statistics: dict[str, Tensor]  # Of batch norm that was left unsynchronised.


class DriftCheck:
    """Watches one wrapped optimizer's parameters, and the rest of its `model`."""

    def __init__(
        self, group: Group, optimizer: OptimizerState, model: nn.Module | None, every_steps: int
    ) -> None:
        self._group, self._optimizer, self._every = group, optimizer, every_steps
        self._model = None if model is None else weakref.ref(model)
        self._step, self._passes = 1, 0
        self._has_warned_of_batch_norm = False
        # A way of writing to the gradients is a parameter's place and a number of writes.
        self._writes: list[int] = []
        self._known_writes: set[tuple[int, int]] = set()
        self._awaited_writes: set[tuple[int, int]] = set()  # Seen only on scattered gradients.
        self._awaited_until = 0
        self._tables: list[Any] = []  # Where the model keeps its untrained tensors.
        # The parameters, then the tables' values, and their versions, as the last step left them.
        self._stepped: list[Tensor | None] = []
        self._versions: list[int] = []
        # As at the latest comparison. A cast, a move or `p.data = ...` replaces a storage.
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_unchecked_steps = False
        optimizer.is_being_checked = is_drift_check_due(1, self._every)

    def after_backward(self) -> None:
        """Only before the first step, which a program that updates in its hooks may never take.

        Without such hooks, the weights may be perturbed for this pass alone, as SAM does.
        """
        if self._group.capture is not None:
            return
        self._passes += 1
        if self._passes > 1 and is_drift_check_due(self._passes, self._every):
            trained = self.trained().values()
            is_hooked = any(len(hooks_after_gradient(each)) > 1 for each in trained)
            is_suspect = is_hooked or all(each.grad is None for each in trained)
            if self._group.check("looking for updates in hooks", is_suspect).high:
                self.check_weights(fix_rounding=True)

    def before_update(self) -> bool:
        """Compare all if this step is checked. Returns whether to ask for a check of the next."""
        if self._group.capture is not None:
            return False
        new_writes = self._new_writes()
        if self._optimizer.is_being_checked:
            self.check_weights(fix_rounding=True)
            self._check_gradients()
            self._awaited_writes.difference_update(enumerate(self._writes))
            return False
        # Only a checked step can compare scattered gradients, so all are until it comes again.
        if new_writes and self._optimizer.pieces:
            self._awaited_writes, self._awaited_until = new_writes, self._step + self._every
        return bool(new_writes)

    def before_sharded_update(self, description: str) -> bool:
        """The same, but gathering the shards would hide a fault for good, so it cannot wait."""
        if (group := self._group).capture is not None:
            return False
        is_new, written = self.before_update(), self.written_since_step()
        if group.check(description, is_new or bool(written)).high:
            any_written, any_new = zip(*group.allgather_object((written, is_new)), strict=True)
            names = set().union(*any_written)
            weights = {name: each for name, each in self.trained().items() if name in names}
            _require_same(group, weights, fix_rounding=True)
            if any(any_new):
                self._check_gradients()
        return bool(self._awaited_writes) and self._step < self._awaited_until

    def written_since_step(self) -> list[str]:
        """The parameters that the program itself has changed."""
        members = self._optimizer.members
        now = versions(list(map(_parameter_of, members)))
        if not self._versions or now == self._versions[: len(now)]:
            return []
        return [m.name for m, a, b in zip(members, now, self._versions, strict=False) if a != b]

    def after_step(self) -> None:
        self._step += 1
        self._optimizer.is_being_checked = is_drift_check_due(self._step, self._every)
        if self._every:
            parameters = map(_parameter_of, self._optimizer.members)
            self._stepped = [*parameters, *chain(*map(_values_of, self._tables))]
            self._versions = versions(self._stepped)
            self._has_unchecked_steps = True

    def trained(self) -> dict[str, Tensor]:
        members = self._optimizer.members
        return {each.name: each.parameter for each in members if each.parameter.requires_grad}

    def untrained(self) -> Untrained:
        model = self._model() if self._model else None
        left_out = {*self.trained().values(), *self._group.shared(LocalBuffers).tensors(), None}
        parameters = {each.name: each.parameter for each in self._optimizer.members}
        parameters.update(model.named_parameters() if model is not None else ())
        rest = Untrained({n: p for n, p in parameters.items() if p not in left_out}, set(), {})
        for slot in buffer_slots(model) if model is not None else ():
            if (buffer := slot.get()) in left_out:
                continue
            is_own = keeps_own_statistics(slot.module, self._group.size)
            (rest.statistics if is_own else rest.shared)[slot.name] = buffer
            if not slot.is_persistent():
                rest.caches.add(buffer)
        return rest

    def take_unchecked(self) -> set[Tensor]:
        """The tensors that are as a step left them, if none has been compared since."""
        were_stepped, self._has_unchecked_steps = self._has_unchecked_steps, False
        now = versions(self._stepped) if were_stepped else []
        return {
            each
            for each, version, stepped in zip(self._stepped, now, self._versions, strict=False)
            if each is not None
            and version == stepped
            and (not isinstance(each, nn.Parameter) or _storage_of(each) in self._storages)
        }

    @torch.compiler.disable
    def check_weights(self, *, fix_rounding: bool = False) -> None:
        """Raise if a parameter differs, or a buffer that is not meant to. Collective."""
        group, trained, rest = self._group, self.trained(), self.untrained()
        self._has_unchecked_steps = False
        group.shared(Replicas).comparisons += 1
        tensors = *trained.values(), *rest.shared.values()
        self._storages = weakref.WeakSet(filter(None, map(_storage_of, tensors)))
        if self._model and (model := self._model()) is not None:
            self._tables = _tables_to_watch(model, set(trained.values()))
        _require_same(group, trained, fix_rounding=fix_rounding)
        _require_same_untrained(group, rest.shared, rest.caches)
        if self._has_warned_of_batch_norm:
            return
        if found := differing(group, "batch norm's statistics", rest.statistics):
            self._has_warned_of_batch_norm = True
            if group.rank == 0:
                warn(
                    f"batch norm is not synchronised: the ranks differ in {listing(list(found))}. "
                    "For one process's result, call dpar.convert_batchnorm(model, comm)."
                )

    def _new_writes(self) -> set[tuple[int, int]]:
        before = self._writes
        self._writes = writes_to_means(self._optimizer.members) if self._every else []
        if self._writes == before:
            return set()
        new = {each for each in enumerate(self._writes) if each[1]} - self._known_writes
        self._known_writes |= new
        return new

    def _check_gradients(self) -> None:
        gradients = {
            each.name: gradient
            for each in self._optimizer.members
            if (gradient := each.parameter.grad) is not None and each.holds is not Holds.SCATTERED
        }
        if found := differing(self._group, "the gradients", gradients):
            name, sides = next(iter(found.items()))
            raise self._group.mismatch(
                f"the gradient of {name}, which was changed in place after backward",
                sides,
                "To add a term of this rank's own, put it in the loss. Or assign it, with "
                "p.grad = p.grad + term, and call optimizer.prepare_gradients() before any "
                f"clipping. {_TURN_OFF}",
            )


def _tables_to_watch(model: nn.Module, trained: set[Tensor]) -> list[Any]:
    """Those with an untrained tensor. Every step reads them, so batch norm's are left out."""
    tables = []
    for module in model.modules():
        parameters, buffers = tensor_tables(module)
        if not (trained.issuperset(each for each in parameters.values() if each is not None)):
            tables.append(parameters)
        if len(buffers) and not isinstance(module, BatchNorm):
            tables.append(buffers)
    return tables


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    return (
        tensor.untyped_storage() if has_values(tensor) and tensor.layout is torch.strided else None
    )


def _require_same(group: Group, weights: dict[str, Tensor], *, fix_rounding: bool) -> None:
    """The checks that run unasked mend a difference that is only rounding."""
    found = differing(group, "the weights", weights)
    if not found:
        return
    if not (fix_rounding and all(_fix_rounding(group, name, weights[name]) for name in found)):
        raise _drifted(group, next(iter(found.values())))
    if group.rank == 0:
        warn(
            f"the ranks differ by rounding in {listing(list(found))}, so all take rank 0's. "
            "Some rank has changed the weights and changed them back, as a schedule-free "
            "optimizer's eval() and train() do. Do that on every rank, or on a copy."
        )


def _drifted(group: Group, sides: list[str]) -> Exception:
    finished = max(group.status_record.step - 1, 0)
    return group.mismatch(
        "the weights, which have drifted apart",
        sides,
        f"Seen after step {finished}. Something changed it on some ranks only, or "
        "from one rank's own data or random numbers: a gradient hook that steps an optimizer "
        "(step after backward instead), a term added to .grad in place (put it in the loss), "
        "an optimizer's eval() or a write through .data (do it on every rank, or on a copy), "
        f"or the model itself. Otherwise the ranks' hardware is unlike or faulty. {_TURN_OFF}",
    )


def _require_same_untrained(group: Group, tensors: dict[str, Tensor], caches: set[Tensor]) -> None:
    """Rounding is mended, since unlike hosts may differ by it in spectral norm's vectors."""
    found = differing(group, "the buffers", tensors)
    if not found:
        return
    mine = {name: (tensors[name].shape, tensors[name].dtype) for name in found}
    forms = group.allgather_object(mine, "comparing the buffers' shapes")
    drifted = []
    for name in found:
        if any(each[name] != mine[name] for each in forms):
            # Each rank's cache may be made for its own input, such as its longest sequence.
            if tensors[name] not in caches:
                drifted.append(name)
        elif drifted or not _fix_rounding(group, name, tensors[name]):
            drifted.append(name)
    if drifted:
        own_data = (
            "logical_ranks merges only the buffers that state_dict() holds, and only in the loop "
            "over the parts."
            if group.logical_ranks
            else "Take such statistics from the whole batch, with dpar.global_mean or "
            "dpar.global_cat, and run the model even on a rank that has no samples."
        )
        raise group.mismatch(
            f"the buffers or frozen parameters {listing(drifted)}",
            found[drifted[0]],
            "Something changed them on some ranks only, or from one rank's own data or random "
            f"numbers, so the result would depend on the number of ranks. {own_data} If a buffer "
            "is meant to differ, as a hidden state or a cache is, name it in "
            "create_multi_node_optimizer(..., local_buffers=[GLOB]), or in a config's "
            "checks.local_buffers. Those match no parameter, so make a frozen one a buffer first.",
        )


@torch.no_grad()
def _fix_rounding(group: Group, name: str, mine: Tensor) -> bool:
    """Take rank 0's, unless a rank is further from it than a few roundings would put it."""
    if (first := _rank_0s_if_near(group, name, mine)) is not None:
        mine.copy_(first)
    return first is not None


@torch.no_grad()
def _rank_0s_if_near(group: Group, name: str, mine: Tensor) -> Tensor | None:
    if not mine.is_floating_point() or mine.layout is not torch.strided:
        return None
    first = group.broadcast_object(mine.detach().to("cpu", copy=True)).to(mine.device)
    is_far = first.shape != mine.shape or not _differ_by_rounding(mine, first)
    return None if group.check(f"measuring the drift of {name}", is_far).high else first


def _differ_by_rounding(mine: Tensor, first: Tensor) -> bool:
    """Only the elements that differ set the scale, or a sentinel such as -1e9 would hide all."""
    differs = mine != first
    errors, sizes = (mine - first)[differs].abs(), first[differs].abs()
    if not len(errors):
        return True
    # An element near 0 is rounded as its neighbours are. A buffer's may be of any magnitudes.
    scale = sizes.clamp(min=sizes.max() if mine.requires_grad else sizes.median())
    tolerance = min(16 * torch.finfo(mine.dtype).eps, _LARGEST_ROUNDING)
    return bool((errors.double() / scale <= tolerance).all())
