"""Whether the batch that this rank is working on is a borrowed sample, which counts for nothing.

dpar cannot see which batch a tensor came from, so it goes by the one that a loader gave last. The
loops in which that could be the wrong one get a warning.
"""

import weakref
from typing import Any

import torch

from dpar.comm.group import Group
from dpar.util.batches import tensors_in
from dpar.util.text import warn

_USE_STEPS = "or use loader.steps(), which gives the number of real samples with each batch."


class Borrowing:
    """Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self.loans: list[Loan] = []  # Of the open passes. The last gave the latest batch.

    @property
    def is_borrowed(self) -> bool:
        return bool(self.loans) and self.loans[-1].is_borrowed and not self.loans[-1].is_superseded

    def take_into_account(self, count: Any = None) -> bool:
        """`is_borrowed`, for a caller that keeps a borrowed sample out of a sum over `count`."""
        for loan in self.loans:
            loan.awaits_use = False
        if self.loans and self.loans[-1].is_superseded:
            warn(
                'on_empty="borrow" has given this rank a borrowed sample, and another loader has '
                "given real ones since. dpar takes this sum to be over those, and counts it. Make "
                f"all sums over a batch before you use another loader, {_USE_STEPS}"
            )
        if self.is_borrowed and isinstance(count, int):
            self.loans[-1].note_count(count)
        return self.is_borrowed

    def is_borrowed_from(self, loader: object) -> bool:
        """For a loop that deals with that loader's borrowed samples itself."""
        for loan in reversed(self.loans):
            if loan.loader is loader:
                loan.awaits_use, loan.is_watched = False, True
                return loan.is_borrowed
        return False


class Loan:
    """One pass of a loader, and the batch that it gave last."""

    def __init__(self, group: Group, loader: object) -> None:
        self._loans, self.loader = group.shared(Borrowing).loans, loader
        self.is_borrowed = self.has_samples = self.awaits_use = self.is_watched = False
        self.is_superseded = False  # By a later pass, whose samples are still to be summed.
        self._has_lent = self._has_unused_batch = False
        self._counts: set[int] = set()  # That the borrowed batch has been summed with.
        self._first_tensor: weakref.ref[torch.Tensor] | None = None
        self._batches = 0

    def hand_over(self, batch: Any, *, is_borrowed: bool, has_samples: bool) -> None:
        """The pass is giving out its next batch."""
        self._leave_batch()
        other = self._loans[-1] if self._loans else None
        if other and other.awaits_use:
            is_mixed = (is_borrowed and other.has_samples) or (other.is_borrowed and has_samples)
            if is_mixed:
                warn(
                    'with on_empty="borrow", this rank holds a borrowed sample from one loader and '
                    "real ones from another, and dpar treats all as it does the later batch. "
                    f"Finish with one batch before you take the other, {_USE_STEPS}"
                )
        if not self._batches:
            self._first_tensor = next(map(weakref.ref, tensors_in(batch)), None)
        self.is_borrowed, self.has_samples, self.awaits_use = is_borrowed, has_samples, True
        self._has_lent |= is_borrowed
        self._batches += 1
        self._loans.append(self)

    def note_count(self, count: int) -> None:
        """A sum without gradients, over another count than the loss's, is likely other data."""
        if self._counts and count not in {0, 1, *self._counts} and not torch.is_grad_enabled():
            warn(
                'on_empty="borrow" has given this rank a borrowed sample, so global_mean leaves '
                f"out this rank's total, which is over {count} values. If those are other data, "
                f"take them from a loader of dpar's too, {_USE_STEPS}"
            )
        self._counts.add(count)

    def end(self) -> None:
        """The pass is over, or has been dropped."""
        self._leave_batch()
        if self._loans and (self.awaits_use or self.is_watched):
            outer = self._loans[-1]
            outer.is_superseded = outer.is_borrowed and not outer.awaits_use
        is_kept = self._batches > 1 and self._first_tensor and self._first_tensor() is not None
        if self._has_lent and is_kept and not self.is_watched:
            warn(
                "the loop keeps its batches, as itertools.cycle does, and one is a borrowed "
                "sample, which will count if it is used again. Use batches_per_epoch, leave it "
                f"out where loader.is_borrowed, {_USE_STEPS}"
            )

    def _leave_batch(self) -> None:
        if self in self._loans:
            self._loans.remove(self)
        self._has_unused_batch |= self.awaits_use
        self.is_superseded = False
        self._counts.clear()
        if self._has_lent and self._has_unused_batch:
            self._has_lent = False
            warn(
                'on_empty="borrow" gave this rank a borrowed sample, which may have been counted: '
                "the loop took a batch without calling global_mean or global_cat before the next. "
                f"Call one for each batch, check loader.is_borrowed yourself, {_USE_STEPS}"
            )
