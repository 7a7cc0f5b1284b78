"""The mean and deviation of a whole, from those of its parts."""

from typing import Any, NamedTuple

import numpy as np

from .dtypes import Array


class Moments(NamedTuple):
    """Of `size` finite elements. The fields are numbers, or arrays of them."""

    size: Any
    mean: Any
    std: Any


def pool(a: Moments, b: Moments) -> Moments:
    """Neither squares nor subtracts anything that could overflow. Equal means stay exact."""
    size = a.size + b.size
    share = b.size / np.maximum(size, 1)
    half_gap = b.mean / 2 - a.mean / 2
    within = np.hypot((1 - share) ** 0.5 * a.std, share**0.5 * b.std)
    between = (share * (1 - share)) ** 0.5 * 2 * half_gap
    return Moments(size, 2 * (a.mean / 2 + share * half_gap), np.hypot(within, between))


def pool_groups(parts: Moments, starts: Array) -> Moments:
    """Pools each group of consecutive parts. `starts` is where each group begins.

    A part with a NaN mean counts for nothing, and a group with no elements gets NaN.
    """
    table = np.where((parts.size > 0) & ~np.isnan(parts.mean), np.array(parts, np.float64), 0.0)
    place = np.arange(len(parts.size)) - np.repeat(starts, np.diff(starts, append=len(parts.size)))
    # Each round pools every second part of a group into the one before it.
    while place.any():
        is_first = place % 2 == 0
        second = np.flatnonzero(~is_first)
        table[:, second - 1] = pool(Moments(*table[:, second - 1]), Moments(*table[:, second]))
        table, place = table[:, is_first], place[is_first] // 2
    size, *moments = table
    return Moments(size, *np.where(size > 0, moments, np.nan))
