"""Statistics of many small tensors at once: one by one, NumPy's call overhead would dominate."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from .._core.arrays import Bytes
from .._core.dtypes import Array
from .._core.events import TensorEvent
from .blocks import COUNT_FIELDS, MOMENT_FIELDS

SMALL_BYTES = 1 << 14
_CACHED_BYTES = 1 << 17
_FIELDS = (*COUNT_FIELDS, *MOMENT_FIELDS)
_as_tuple = attrgetter(*_FIELDS)


def fill_stats(records: Array, items: Sequence[object], payloads: Sequence[Bytes]) -> None:
    """Sets the statistics of each record whose item is an event that has any."""
    small: defaultdict[np.dtype[Any], list[int]] = defaultdict(list)
    rows, ready = [], []
    for row, item in enumerate(items):
        if isinstance(item, TensorEvent):
            value = item.value
            if (
                value is not None
                and 0 < value.nbytes <= SMALL_BYTES
                and value.dtype.kind not in "Oc"
            ):
                small[value.dtype].append(row)
            elif (stats := item.stats) is not None:
                rows.append(row)
                ready.append(_as_tuple(stats))
    if rows:
        _assign(records, np.array(rows), list(zip(*ready, strict=True)))
    for dtype, group in small.items():
        everything = np.array(group)
        sizes = records["size"][everything]
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _CACHED_BYTES)) + 1
        for part, part_sizes in zip(np.split(everything, cuts), np.split(sizes, cuts), strict=True):
            joined = np.frombuffer(b"".join([payloads[row] for row in part.tolist()]), dtype)
            with np.errstate(all="ignore"):
                _assign(records, part, _summarize_each(joined, part_sizes // dtype.itemsize))


def _assign(records: Array, rows: Array, columns: Sequence[Any]) -> None:
    records["has_stats"][rows] = 1
    for field, column in zip(_FIELDS, columns, strict=True):
        records[field][rows] = column


def _summarize_each(joined: Array, counts: Array) -> tuple[Any, ...]:
    """Columns of `Stats` for tensors laid end to end, none of them empty."""
    starts = np.cumsum(counts) - counts

    def total(elements: Array) -> Array:
        return np.add.reduceat(elements, starts)

    values = joined.astype(np.float64)
    zeros = total(values == 0)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    nan = neg_inf = pos_inf = np.zeros_like(counts)
    bad = None
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        nan = total(np.isnan(values))
        neg_inf, pos_inf = total(values == -np.inf), total(values == np.inf)
        bad = ~np.isfinite(values)
        values[bad] = np.nan
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        values[bad] = 0
    finite = counts - nan - neg_inf - pos_inf
    absmax = np.maximum(np.abs(low), np.abs(high))
    exponent = np.zeros(len(counts), np.intc)
    if joined.dtype == np.float64:  # only its squares can leave the range of float64
        exponent = np.frexp(absmax)[1]
        values = np.ldexp(values, np.repeat(-exponent, counts))
    mean = total(values) / finite
    values -= np.repeat(mean, counts)
    if bad is not None:
        values[bad] = 0
    values *= values
    std = np.where(low == high, 0, np.ldexp(np.sqrt(total(values) / finite), exponent))
    mean = np.clip(np.ldexp(mean, exponent), low, high)
    return counts, nan, neg_inf, pos_inf, zeros, low, high, mean, std, absmax
