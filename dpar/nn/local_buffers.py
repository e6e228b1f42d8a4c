"""The buffers that the program has said are meant to differ between ranks."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dpar.comm.group import Group
from dpar.errors import InputError
from dpar.util.text import listing
from dpar.util.torch_private import BufferSlot, buffer_slots


class LocalBuffers:
    """What any of a group's optimizers was given as `local_buffers`. Get it with `group.shared`."""

    def __init__(self, _: Group) -> None:
        self._globs = WeakIdKeyDictionary()  # By model.

    def add(self, model: nn.Module, globs: Sequence[str]) -> None:
        """A glob that matches nothing is taken for a typo."""
        slots = buffer_slots(model)
        for glob in globs:
            if not any(_matches(slot, glob) for slot in slots):
                raise InputError(
                    f"local_buffers has {glob!r}, which matches none of the model's buffers: "
                    f"{listing([slot.name for slot in slots]) if slots else 'it has none'}. If "
                    "forward makes the buffer, first call register_buffer(name, None) in __init__.",
                    on_every_rank=True,
                )
        self._globs.setdefault(model, []).extend(globs)

    def slots(self) -> list[BufferSlot]:
        """Where the models keep them. Some may hold None."""
        return [
            slot
            for model, globs in self._globs.items()
            for slot in buffer_slots(model)
            if any(_matches(slot, glob) for glob in globs)
        ]

    def tensors(self) -> set[Tensor]:
        """Those that the models hold now, since forward may put new tensors in their places."""
        return {slot.get() for slot in self.slots() if slot.get() is not None}


def _matches(slot: BufferSlot, glob: str) -> bool:
    """torch.compile puts `_orig_mod.` into the names."""
    return fnmatchcase(slot.name, glob) or fnmatchcase(slot.name.replace("_orig_mod.", ""), glob)
