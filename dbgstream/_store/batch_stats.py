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

Pending = dict[int, TensorEvent]  # by position in the batch


def fill_stats(records: Array, items: Sequence[object], payloads: Sequence[Bytes]) -> Pending:
    """Sets the statistics of events, but for large ones without NaN or +inf, which it returns.

    Where a value is stored depends on those two alone, so it can be on its way to the disk
    while `fill_pending` works out the rest.
    """
    small: defaultdict[np.dtype[Any], list[int]] = defaultdict(list)
    now: Pending = {}
    later: Pending = {}
    with np.errstate(all="ignore"):
        for row, item in enumerate(items):
            if not isinstance(item, TensorEvent):
                continue
            value = item.value
            if value is None or not value.size or value.dtype.kind in "Oc":
                now[row] = item
            elif value.nbytes <= SMALL_BYTES:
                small[value.dtype].append(row)
            else:
                (later if _surely_ordinary(value) else now)[row] = item
    fill_pending(records, now)
    for dtype, group in small.items():
        everything = np.array(group)
        sizes = records["size"][everything]
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _CACHED_BYTES)) + 1
        for part, part_sizes in zip(np.split(everything, cuts), np.split(sizes, cuts), strict=True):
            joined = np.frombuffer(b"".join([payloads[row] for row in part.tolist()]), dtype)
            with np.errstate(all="ignore"):
                _assign(records, part, _summarize_each(joined, part_sizes // dtype.itemsize))
    return later


def fill_pending(records: Array, events: Pending) -> None:
    found = {row: _as_tuple(stats) for row, event in events.items() if (stats := event.stats)}
    if found:
        _assign(records, np.array(list(found)), list(zip(*found.values(), strict=True)))


def _surely_ordinary(value: Array) -> bool:
    if value.dtype.name in ("float16", "bfloat16"):
        # NumPy compares these slowly, but their bits are ordered as their magnitudes are.
        infinity = int(np.array(np.inf, value.dtype).view(np.int16))
        positive, negative = int(value.view(np.int16).max()), int(value.view(np.uint16).max())
        return positive < infinity and negative <= infinity + 0x8000
    return value.dtype.kind in "biu" or (value.itemsize >= 4 and bool(value.max() < np.inf))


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
