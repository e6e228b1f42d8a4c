"""Turns the rows that ranks own into the runs of memory that a bucket moves."""

from collections.abc import Iterable, Sequence

from dpar.kernels.table import Span
from dpar.sync.tracked import Piece


def parts_of(tensors: Iterable[tuple[int, Sequence[Piece]]], size: int) -> list[list[Span]]:
    """Each of `size` ranks' spans, given the number of elements and the pieces of each tensor."""
    parts: list[list[Span]] = [[] for _ in range(size)]
    for index, (elements, pieces) in enumerate(tensors):
        last = pieces[-1].rows
        row = elements if last is None else elements // last.stop
        for rank, rows in pieces:
            start, stop = (0, 1) if rows is None else (rows.start, rows.stop)
            parts[rank].append((index, start * row, (stop - start) * row))
    return parts


def padding_factor(parts: Sequence[Sequence[Span]]) -> float:
    """How many times more is sent because every part is padded to the longest."""
    lengths = [sum(count for *_, count in part) for part in parts]
    return len(lengths) * max(lengths) / max(1, sum(lengths))
