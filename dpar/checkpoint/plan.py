"""Decides which rank writes which file of a checkpoint."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from dpar.checkpoint.contents import Contents
from dpar.checkpoint.pieces import Part, into_parts, size_of

# Less than this is quicker to write than to share out.
SMALLEST_SHARE_BYTES = 8 << 20


class Job(NamedTuple):
    """What one rank writes."""

    writers: list[int]  # All the ranks that write anything.
    pieces: Part  # Those that change from one checkpoint to the next.
    frozen: dict[str, Part]  # By the file's name. The last checkpoint may have them already.


def plan(contents: Contents, rank: int, own_bytes: Sequence[int], can_write: Sequence[bool]) -> Job:
    """Every rank works out the same plan, from each rank's size of `contents.own`."""
    loads = {index: own_bytes[index] for index, can in enumerate(can_write) if can}
    loads[0] += sum(size for size, can in zip(own_bytes, can_write, strict=True) if not can)
    writers = {0, *(index for index, load in loads.items() if load)}
    queue = sorted((load, index) for index, load in loads.items())

    def give_to_least_loaded(part: Part) -> int:
        load, index = queue[0]
        heapq.heapreplace(queue, (load + size_of(part), index))
        writers.add(index)
        return index

    mine, is_small = list(contents.own), size_of(contents.common) < SMALLEST_SHARE_BYTES
    for part in into_parts(contents.common, SMALLEST_SHARE_BYTES):
        writer = 0 if is_small else give_to_least_loaded(part)
        if writer == rank:
            mine += part

    # These are dealt out afresh, since comparing one takes far less time than writing one.
    queue = [(0, index) for index in loads]
    frozen = {n: part for n, part in contents.frozen.items() if give_to_least_loaded(part) == rank}
    return Job(sorted(writers), mine, frozen)
