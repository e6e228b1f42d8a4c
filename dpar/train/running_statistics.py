"""Takes back what a skipped step did to the model's buffers, such as batch norm's statistics."""

from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from dpar.util.batches import checksum
from dpar.util.torch_private import BufferSlot, copy_all, saved_buffers, versions

# A larger buffer is nearly always a constant, such as a mask. It is copied only once it changes.
_ALWAYS_COPIED_ELEMENTS = 1 << 14


def running_statistics_of(model: nn.Module) -> list[Tensor]:
    """The buffers of the layers that track them."""
    tracking = (each for each in model.modules() if getattr(each, "track_running_stats", False))
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


class RunningStatistics:
    """All the buffers of `model`, and a copy from before the step.

    A buffer that the step gives another shape is a cache, and is left alone. So is one that the
    step replaces and that is not persistent. The module may well have noted that it is filled.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._steps = model, 0
        self._known: set[BufferSlot] = set()
        self._persistent: set[BufferSlot] = set()
        self._norms: list[Tensor] = []  # torch's layers write in place, so these need no checks.
        self._slots: list[BufferSlot] = []  # The others that are copied before each step.
        self._constants: list[_Constant] = []
        self._saved: list[Any] = []  # What was in the slots then.
        self._sizes: list[Any] = []
        self._forms: list[Any] | None = None
        self._copies = _Copies([])

    @torch.no_grad()
    def save(self) -> None:
        self._slots += [each.slot for each in self._take_changed_constants()]
        self._steps += 1
        if self._steps <= 2:  # The first forward pass may add buffers.
            self._find_buffers()
        if self._forms is None or not self._are_in_place():
            self._saved = [slot.get() for slot in self._slots]
            self._sizes = _sizes(self._saved)
            if (forms := list(map(_form, self._saved))) != self._forms:
                self._forms, self._copies = forms, _Copies(self._norms + self._saved)
        self._copies.save(self._norms + self._saved)

    @torch.no_grad()
    def restore(self) -> None:
        self._restore(None)

    @torch.no_grad()
    def restore_unless(self, keep: Tensor) -> None:
        """As `restore`, but decided on the device."""
        self._restore(keep)

    def _restore(self, keep: Tensor | None) -> None:
        targets = self._saved
        if not self._are_in_place():
            targets = list(map(self._target, self._slots, self._saved, self._forms or []))
        self._copies.restore(self._norms + targets, keep)
        for each in self._take_changed_constants():
            target = self._target(each.slot, each.tensor, each.form)
            if target is not None and each.values is not None:
                old = each.values.to(target.device)
                target.copy_(old if keep is None else torch.where(keep, target, old))
            self._slots.append(each.slot)

    def _are_in_place(self) -> bool:
        """Whether the slots hold the saved tensors, and none has been resized."""
        now = [slot.get() for slot in self._slots]
        return _sizes(now) == self._sizes and all(map(is_, now, self._saved))

    def _target(self, slot: BufferSlot, saved: Tensor, form: Any) -> Tensor | None:
        """The tensor that the old values go into, or None if the buffer is left alone."""
        now = slot.get()
        if form is None or _form(now) != form or not (now is saved or slot in self._persistent):
            return None
        if now is not saved:  # It may be a view of the batch, or of a parameter.
            slot.set(now := now.clone())
        return now

    def _take_changed_constants(self) -> list["_Constant"]:
        if changed := [each for each in self._constants if each.has_changed()]:
            self._constants = [each for each in self._constants if each not in changed]
        return changed

    def _find_buffers(self) -> None:
        self._persistent, self._forms = set(saved_buffers(self._model)), None
        for path, module in self._model.named_modules():
            is_norm = getattr(module, "track_running_stats", False)
            for key, buffer in module.named_buffers(recurse=False):
                slot = BufferSlot(f"{path}.{key}".removeprefix("."), module, key)
                if slot in self._known or _form(buffer) is None:
                    continue
                self._known.add(slot)
                if is_norm and type(module).__module__.startswith(("torch.", "dpar.")):
                    self._norms.append(buffer)
                elif buffer.numel() <= _ALWAYS_COPIED_ELEMENTS:
                    self._slots.append(slot)
                else:
                    self._constants.append(_Constant(slot))


def _sizes(buffers: list[Any]) -> list[Any]:
    return [None if each is None else each.shape for each in buffers]


def _form(buffer: Tensor | None) -> Any:
    """None for one that cannot be written."""
    if buffer is None or buffer.layout is not torch.strided or buffer.is_inference():
        return None
    is_expanded = not buffer.is_contiguous() and 0 in buffer.stride()
    return None if is_expanded else (buffer.shape, buffer.dtype, buffer.device)


class _Constant:
    """A large buffer that has not changed so far."""

    def __init__(self, slot: BufferSlot) -> None:
        self.slot, self.tensor, self.form = slot, slot.get(), _form(slot.get())
        # For its first change. Integers may be all the weights of a quantised model.
        is_real = self.tensor.is_floating_point() or self.tensor.is_complex()
        self.values = self.tensor.to("cpu", copy=True) if is_real else None
        self._checksum = checksum(self.tensor)
        # A write through `.data` leaves the version as it is, so the first step's values are read.
        self._version: list[int] | None = None

    def has_changed(self) -> bool:
        """It waits for the device only after the first step, and after a write."""
        if self.slot.get() is not self.tensor:
            return True
        before, self._version = self._version, versions([self.tensor])
        return before != self._version and checksum(self.tensor) != self._checksum


class _Copies:
    """Room for the values of buffers like these, in blocks that a single launch can cover."""

    def __init__(self, buffers: list[Any]) -> None:
        alike: dict[Any, list[int]] = {}
        for index, form in enumerate(map(_form, buffers)):
            if form is not None:
                alike.setdefault(form[1:], []).append(index)
        groups = ((indices, [buffers[i] for i in indices]) for indices in alike.values())
        self._groups = [(indices, _FlatCopy(each), _FlatCopy(each)) for indices, each in groups]

    def save(self, buffers: list[Any]) -> None:
        for indices, before, _ in self._groups:
            copy_all(before.views, [buffers[i] for i in indices])

    def restore(self, buffers: list[Any], keep: Tensor | None) -> None:
        for indices, before, after in self._groups:
            places = [place for place, i in enumerate(indices) if buffers[i] is not None]
            targets = [buffers[indices[place]] for place in places]
            if keep is None:
                copy_all(targets, [before.views[place] for place in places])
                continue
            views = [after.views[place] for place in places]
            copy_all(views, targets)
            torch.where(keep.to(after.flat.device), after.flat, before.flat, out=after.flat)
            copy_all(targets, views)


class _FlatCopy:
    """Room for tensors of one dtype, in one block."""

    def __init__(self, tensors: list[Tensor]) -> None:
        lengths = [each.numel() for each in tensors]
        self.flat = tensors[0].new_empty(sum(lengths))
        pieces = zip(self.flat.split(lengths), tensors, strict=True)
        self.views = [piece.view(like.shape) for piece, like in pieces]
