"""Which checkpoints are kept, and which one a job resumes from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_AUTOMATIC_KEPT = 2  # The newest, and one in case that is damaged.


class Entry(NamedTuple):
    """A checkpoint as its manifest describes it. The lowest `score` is the best."""

    folder: Path
    score: float | None = None
    is_automatic: bool = False
    is_finite: bool = True


def in_order_of_preference(entries: Sequence[Entry], *, best: bool) -> list[Entry]:
    """The newest first, or the best, but no state that is not finite before one that is."""
    if best:
        scored = (each for each in entries if each.score is not None)
        return sorted(scored, key=lambda each: (not each.is_finite, each.score))
    return sorted(entries, key=lambda each: each.is_finite)[::-1]


def to_keep(entries: Sequence[Entry], keep: int) -> set[Entry]:
    """Of `entries`, which are oldest first. Only a finite requested one pushes out another."""
    requested = [each for each in entries if not each.is_automatic]
    finite = [each for each in requested if each.is_finite]
    kept = {*requested[-keep:], *finite[-keep:]}
    for group in (finite, [each for each in entries if each.is_finite]):
        kept.update(in_order_of_preference(group, best=True)[:1])
    for each in in_order_of_preference(entries, best=False)[: min(keep, _AUTOMATIC_KEPT)]:
        if not each.is_automatic:  # No job would resume from those before it.
            break
        kept.add(each)
    return kept
