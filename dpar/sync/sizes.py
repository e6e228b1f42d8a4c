"""How large buckets and their flat buffers are."""

from collections.abc import Mapping

HOST_BUCKET_BYTES = 2 << 20
GPU_BUCKET_BYTES = 25 << 20
# The first bucket is small so that the link starts early, and the last because nothing hides it.
_END_BUCKET_BYTES = 1 << 20
_HOST_END_BUCKET_BYTES = 256 << 10
# On a GPU, those two cost the host more than they save, unless there are this many full ones.
_FULL_BUCKETS_FOR_SMALL_ENDS = 4

# The flat buffers on a GPU take no more than this, or a seventh of the gradients if that is more.
SPARE_BYTES = 99 << 20
# A sharded optimizer's parameters pass through this share of it.
GATHER_SHARE = 0.25


def cut(nbytes: Mapping[int, int], *, on_gpu: bool, small_ends: bool) -> list[list[int]]:
    """The keys of `nbytes` in order, in runs that travel well together."""
    full = GPU_BUCKET_BYTES if on_gpu else HOST_BUCKET_BYTES
    small = min(full, _END_BUCKET_BYTES if on_gpu else _HOST_END_BUCKET_BYTES)
    left, runs, room = sum(nbytes.values()), list[list[int]](), 0
    small_ends &= not on_gpu or left > _FULL_BUCKETS_FOR_SMALL_ENDS * full
    for position, (key, size) in enumerate(nbytes.items(), 1):
        begins_the_last = small_ends and (left <= small or position == len(nbytes))
        if room <= 0 or begins_the_last:
            room = small if small_ends and not runs else full
            runs.append([])
        if begins_the_last:
            small_ends, room = False, left + 1
        runs[-1].append(key)
        room, left = room - size, left - size
    return runs


def spare_bytes(gradient_bytes: int, largest_bucket: int) -> int:
    """The most for flat buffers on a GPU. Room for four buckets keeps the link busy."""
    return max(SPARE_BYTES, min(gradient_bytes // 7, 4 * largest_bucket))
