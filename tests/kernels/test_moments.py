"""The sum that batch norm's ranks exchange, against exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from dpar.kernels import moments

REALS = [np.dtype(np.float32), np.dtype(np.float64)]

every_real = pytest.mark.parametrize("real", REALS, ids=str)


def hard_ranks(real, counts):
    """Each rank's count, means and variances. The channels' means are up to 1e30 deviations."""
    random, eps = np.random.default_rng(len(counts)), np.finfo(real).eps
    centres = np.array([0, 1, -1e3, 1e6 / 3, 1 / (7 * eps), 2**20, -1e15 / 7, 1e30 / 3])
    deviations = np.array([1, 1e-3, 1, 1, 1, 2**20 * eps, 0, 0])
    shape = len(counts), len(centres)
    means = (centres + deviations * random.normal(size=shape)).astype(real)
    variances = (deviations**2 * random.uniform(0, 0.1, shape)).astype(real)
    return list(zip(counts, means, variances, strict=True))


def assert_merged_exactly(ranks, mean, variance):
    """The mean is right to its dtype's rounding, and the variance to float64's.

    At a huge mean, what is left of the variance's error is the mean's last bit times float64's.
    """
    total = sum(count for count, _, _ in ranks)
    for channel in range(len(mean)):
        terms = [
            (Fraction(count, total), Fraction(float(m[channel])), Fraction(float(v[channel])))
            for count, m, v in ranks
        ]
        centre = sum(share * m for share, m, _ in terms)
        spread = float(sum(share * (v + (m - centre) ** 2) for share, m, v in terms))
        limit = 2 * np.finfo(mean.dtype).eps * (abs(float(centre)) + spread**0.5)
        assert abs(float(mean[channel]) - float(centre)) <= limit, channel
        last_bits = float(np.finfo(mean.dtype).eps) * 2.0**-52 * float(centre) ** 2
        limit = 1e-13 * spread + len(ranks) ** 0.5 * last_bits
        assert abs(variance[channel] - spread) <= limit, channel


@every_real
@pytest.mark.parametrize(
    "counts",
    [[5], [1, 1], [7, 0, 1], [2**27 - 1, 2**27 - 3], [200_003, 1, 0, 131_071] * 256],
    ids=lambda counts: f"{sum(counts)} values on {len(counts)} ranks",
)
def test_ranks_add_up_in_any_order_at_any_mean(real, counts):
    ranks = hard_ranks(real, counts)
    terms = [moments.pack(*rank) for rank in ranks]
    assert {len(term) for term in terms} == {moments.packed_size(8, real)}

    for order in (terms, sorted(terms, key=lambda term: term[-1])):
        count, mean, variance = moments.unpack(sum(order), real)
        assert (count, mean.dtype) == (sum(counts), real)
        assert_merged_exactly(ranks, mean, variance)


@every_real
def test_no_values_give_zeros(real):
    count, mean, variance = moments.unpack(np.zeros(moments.packed_size(2, real)), real)

    assert (count, mean.tolist(), variance.tolist()) == (0, [0, 0], [0, 0])


@every_real
@np.errstate(all="ignore")
def test_a_value_that_is_not_finite_spoils_only_its_channel(real):
    spoiled = moments.pack(2, np.array([np.inf, np.nan, 1], real), np.array([np.nan, np.nan, 1]))
    sums = spoiled + moments.pack(2, np.full(3, 3, real), np.ones(3))

    _, mean, variance = moments.unpack(sums, real)

    np.testing.assert_array_equal([mean, variance], [[np.inf, np.nan, 2], [np.nan, np.nan, 2]])
