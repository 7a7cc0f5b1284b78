"""The mean and deviation of a whole, from those of its parts."""

import numpy as np

from .dtypes import Array


def pool_moments(counts: Array, means: Array, stds: Array, starts: Array) -> tuple[Array, Array]:
    """The mean and standard deviation of each group of consecutive parts.

    `starts` is where each group begins. A part with no elements or a NaN mean counts for
    nothing, and a group of only such parts gets NaN.
    """
    is_counted = (counts > 0) & ~np.isnan(means)
    counts, means, stds = (np.where(is_counted, column, 0.0) for column in (counts, means, stds))
    group = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(counts)))
    with np.errstate(all="ignore"):
        share = counts / np.add.reduceat(counts, starts)[group]
        # Scaled by a power of two, which is exact, so that no square overflows.
        exponent = np.frexp(np.maximum.reduceat(np.maximum(np.abs(means), stds), starts))[1]
        means, stds = np.ldexp(means, -exponent[group]), np.ldexp(stds, -exponent[group])
        mean = np.add.reduceat(share * means, starts)
        # Without the rounding of that sum, equal means have no deviation.
        mean += np.add.reduceat(share * (means - mean[group]), starts)
        variance = np.add.reduceat(share * (stds**2 + (means - mean[group]) ** 2), starts)
        return np.ldexp(mean, exponent), np.ldexp(np.sqrt(variance), exponent)
