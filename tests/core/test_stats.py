import math
from fractions import Fraction

import numpy as np
import pytest

from dbgstream._core.stats import summarize
from tests.core.reference import AWKWARD, check_stats
from tests.support import ML_DTYPES, NUMPY_DTYPES, random_bits


def check(array):
    check_stats(summarize(array), array)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values_agree_with_numpy_in_float64(name):
    check(AWKWARD[name])


@pytest.mark.parametrize("dtype", [d for d in NUMPY_DTYPES + ML_DTYPES if "complex" not in d])
@pytest.mark.parametrize("size", [100, 200_000])
def test_any_bits_agree_with_numpy_in_float64(dtype, size):
    check(random_bits(dtype, (size,)))


def test_complex_numbers_count_by_magnitude():
    check(np.array([3 + 4j, 0, complex(np.nan, 1), complex(-np.inf, 0)], "F"))


@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1), (-3e4, 0.01), (0, 1e-30), (1e30, 1e25)])
def test_the_spread_stays_accurate_at_any_mean_and_scale(mean, spread):
    check(np.random.default_rng(0).normal(mean, spread, 500_000).astype("f"))


def test_an_outlier_does_not_pull_the_centre_away():
    values = np.random.default_rng(0).normal(1e4, 0.1, 60_000).astype("f")
    values[7] = 1.5e4
    check(values)


def test_the_spread_of_float64_agrees_with_exact_arithmetic():
    values = 1e12 + np.random.default_rng(0).random(1000)
    exact = list(map(Fraction, values))
    mean = sum(exact) / len(exact)
    variance = sum((value - mean) ** 2 for value in exact) / len(exact)
    assert summarize(values).std == pytest.approx(math.sqrt(variance), rel=1e-9)


def test_any_layout():
    grid = np.random.default_rng(0).normal(size=(700, 500)).astype("f")
    grid[3, 4], grid[698, 2] = np.nan, -np.inf
    for view in (grid.T, grid[::2, ::2], np.broadcast_to(grid[3], (300, 500))):
        check(view)


@pytest.mark.parametrize("array", [np.zeros((0, 3)), np.full(3, np.nan), np.array([b"a"], object)])
def test_with_nothing_finite_the_moments_are_nan(array):
    stats = summarize(array)
    assert stats.count == array.size
    assert all(map(math.isnan, (stats.min, stats.max, stats.mean, stats.std, stats.absmax)))
