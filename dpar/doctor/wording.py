"""How the doctor writes numbers."""

from collections.abc import Collection
from itertools import groupby


def numbered(noun: str, numbers: Collection[int]) -> str:
    """As in "rank 3" and "ranks 0-2, 5"."""
    runs = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(runs)}"


def size(nbytes: int) -> str:
    """As in "64 MiB" and "1.5 GiB"."""
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def cuda(version: tuple[int, int] | None) -> str:
    """As in "CUDA 13.0"."""
    return "no CUDA" if version is None else f"CUDA {version[0]}.{version[1]}"
