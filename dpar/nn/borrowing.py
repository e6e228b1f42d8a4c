"""Whether the batch that this rank is working on is a borrowed sample, which counts for nothing.

dpar cannot see which batch a tensor came from, so it goes by the one that a loader gave last. The
loops in which that could be the wrong one get a warning.
"""

from dpar.comm.group import Group
from dpar.util.text import warn

_FIX = "or use loader.steps(), which gives the number of real samples with each batch."


class Borrowing:
    """Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self.latest: Loan | None = None
        self.uses = 0

    @property
    def is_borrowed(self) -> bool:
        return self.latest is not None and self.latest.is_borrowed

    def take_into_account(self) -> bool:
        """`is_borrowed`, for a caller that keeps a borrowed sample out of a result."""
        self.uses += 1
        return self.is_borrowed


class Loan:
    """One pass of a loader, and the batch that it gave last."""

    def __init__(self, group: Group) -> None:
        self._all = group.shared(Borrowing)
        self.is_borrowed = self.has_samples = False
        self._uses_before = -1
        self._has_lent = self._has_unused_batch = False
        self._interrupted: Loan | None = None

    @property
    def awaits_use(self) -> bool:
        return self._uses_before == self._all.uses

    def hand_over(self, *, is_borrowed: bool, has_samples: bool) -> None:
        """The pass is giving out its next batch."""
        self._check_last_batch()
        other = self._all.latest
        if other is not None and other is not self and other.awaits_use:
            self._interrupted = other
            if (is_borrowed and other.has_samples) or (other.is_borrowed and has_samples):
                warn(
                    'with on_empty="borrow", this rank holds a borrowed sample from one loader and '
                    "real ones from another, and dpar treats all as it does the later batch. "
                    f"Finish with one batch before you take the other, {_FIX}"
                )
        self.is_borrowed, self.has_samples = is_borrowed, has_samples
        self._has_lent |= is_borrowed
        self._uses_before, self._all.latest = self._all.uses, self

    def end(self) -> None:
        """The pass is over, or has been dropped."""
        if self._all.latest is self:
            self._all.latest = self._interrupted
        self.is_borrowed = self.has_samples = False
        self._interrupted = None
        self._check_last_batch()

    def _check_last_batch(self) -> None:
        self._has_unused_batch |= self.awaits_use
        self._uses_before = -1
        if self._has_lent and self._has_unused_batch:
            self._has_lent = False
            warn(
                'on_empty="borrow" gave this rank a borrowed sample, which may have been counted: '
                "the loop took a batch without calling global_mean or global_cat before the next. "
                f"Call one for each batch, check loader.is_borrowed yourself, {_FIX}"
            )
