"""How large buckets and their flat buffers are."""

from collections.abc import Mapping

from dpar.comm.group import Group
from dpar.sync.bucket import Flat

HOST_BUCKET_BYTES = 2 << 20
GPU_BUCKET_BYTES = 25 << 20
# The first bucket is small so that the link starts early, and the last because nothing hides it.
_END_BUCKET_BYTES = 1 << 20
_HOST_END_BUCKET_BYTES = 256 << 10

# A model with more bytes than this passes through one window, instead of keeping a second copy.
STREAMED_FROM_BYTES = 64 << 20
_LARGEST_WINDOW_BYTES = 32 << 20
_WINDOWS_IN_A_MODEL = 12


def cut(nbytes: Mapping[int, int], *, on_gpu: bool, small_ends: bool) -> list[list[int]]:
    """The keys of `nbytes` in order, in runs that travel well together."""
    full = GPU_BUCKET_BYTES if on_gpu else HOST_BUCKET_BYTES
    small = min(full, _END_BUCKET_BYTES if on_gpu else _HOST_END_BUCKET_BYTES)
    left, runs, room = sum(nbytes.values()), list[list[int]](), 0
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


def window_bytes(nbytes: int) -> int | None:
    """The size of the window that `nbytes` on a GPU pass through, or None if they are too few."""
    if nbytes <= STREAMED_FROM_BYTES:
        return None
    return min(_LARGEST_WINDOW_BYTES, -(-nbytes // _WINDOWS_IN_A_MODEL))


def shared_flat(group: Group, gpu: int | None, nbytes: int) -> Flat | None:
    """One buffer for all the buckets of `nbytes`, or None if each should have its own."""
    window = None if gpu is None else window_bytes(nbytes)
    return None if window is None else Flat(group, gpu, window)
