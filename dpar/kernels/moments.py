"""Each channel's count, mean and variance, in a form that the ranks can simply add up.

The variance of all the values is the mean of the ranks' variances, plus the variance of the ranks'
means. That last part is a mean of squares less a squared mean, which at a huge mean cancels nearly
every bit. So a rank cuts its mean, and the square of it, into limbs of a few bits each. A limb
times a count still fits a float64, and so does the sum over ranks whose means are close, in any
order. Means that are far apart do round, but then there is little to cancel.

That holds for up to 2^28 values in float32 and 2^34 in float64. The variance is then off by about
the mean's last bit in its own dtype times its last bit in float64. Beyond those counts the sums
have float64's own rounding. batch_norm.cu does the same arithmetic on a GPU.
"""

import numpy as np

# For each channel: the limbs of the mean, those of its square, and the variance.
_MEAN_LIMBS = {np.dtype(np.float32): 1, np.dtype(np.float64): 3}
_ROWS = {np.dtype(np.float32): 4, np.dtype(np.float64): 8}
# Means are scaled, exactly, so that a square does not overflow where the variance would not.
_SCALE = 2.0**-100
_ONE = np.ones(1)


def packed_size(channels: int, dtype: np.dtype) -> int:
    """The length of the float64 array for statistics of `dtype`. Its last number is the count."""
    return _ROWS[dtype] * channels + 1


def pack(count: int, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """One rank's term of the sum. `mean` is float32 or float64, and `variance` is biased."""
    sums = np.concatenate((*_limbs(mean), variance, _ONE))
    sums *= count
    return sums


def unpack(sums: np.ndarray, dtype: np.dtype) -> tuple[float, np.ndarray, np.ndarray]:
    """The count, the mean in `dtype` and the variance in float64. No values at all give zeros."""
    count, first_square = float(sums[-1]), _MEAN_LIMBS[dtype]
    divisor = count or 1.0
    rows = sums[:-1].reshape(_ROWS[dtype], -1)
    mean = (_added(rows, 0, first_square) / (divisor * _SCALE)).astype(dtype)

    # What the sums hold beyond those of values that all equal `mean`. This subtraction is exact.
    limbs = np.array(_limbs(mean))
    excess = rows[:-1] - limbs * count
    offset = _added(excess, 0, first_square) / divisor
    between = _added(excess, first_square, len(excess)) / divisor
    between -= offset * (2 * _added(limbs, 0, first_square) + offset)
    return count, mean, rows[-1] / divisor + np.maximum(between, 0.0) * _SCALE**-2


def _added(rows: np.ndarray, start: int, stop: int) -> np.ndarray:
    """From the largest limb down, so that what cancels is gone before anything rounds."""
    total = rows[start]
    for index in range(start + 1, stop):
        total = total + rows[index]
    return total


def _limbs(mean: np.ndarray) -> tuple[np.ndarray, ...]:
    value = np.multiply(mean, _SCALE, dtype=np.float64)
    square = value * value
    if mean.dtype == np.float32:  # The value has 24 bits, so its square is exact.
        high = _leading(square, 24)
        return value, high, square - high
    high, *lower = _thirds(value)
    # An infinite mean must stay infinite, and its first limb says all that there is to say.
    finite = np.where(np.isfinite(value), lower, 0.0)
    return high, *finite, *_thirds(square), _rounding_of_square(value, square)


def _thirds(value: np.ndarray) -> tuple[np.ndarray, ...]:
    high, both = _leading(value, 18), _leading(value, 36)
    return high, both - high, value - both


def _leading(value: np.ndarray, bits: int) -> np.ndarray:
    return (value.view(np.int64) & (-1 << (53 - bits))).view(np.float64)


def _rounding_of_square(value: np.ndarray, square: np.ndarray) -> np.ndarray:
    """`value² - square`, exactly, by Dekker's product. NumPy has no fused multiply-add."""
    spread = value * (2.0**27 + 1)
    high = spread - (spread - value)
    low = value - high
    return high * high - square + 2 * high * low + low * low
