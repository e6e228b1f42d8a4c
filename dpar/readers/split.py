"""The validation split."""

import numpy as np

from dpar import InputError


def split_rows(
    count: int, fraction: float, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The training and the held-out rows, in file order. Each class gives its share."""
    if not 0 < fraction < 1:
        raise InputError(f"`validation_fraction` is {fraction}. Give 0 or a share below 1, as 0.1.")
    wanted = round(count * fraction)
    if not 0 < wanted < count:
        raise InputError(
            f"`validation_fraction` {fraction} of {count} samples leaves one part empty. "
            "Change it, or add samples."
        )
    keys = _scrambled(count)
    order = np.argsort(keys) if classes is None else np.lexsort((keys, classes))
    held_out = np.zeros(count, dtype=bool)
    held_out[order[(2 * np.arange(wanted) + 1) * count // (2 * wanted)]] = True
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


def _scrambled(count: int) -> np.ndarray:
    """SplitMix64's outputs, all distinct. NumPy's generators may change between releases."""
    z = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
