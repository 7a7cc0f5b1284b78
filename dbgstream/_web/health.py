"""Fits a health map into a screen's rows, without losing a NaN or an infinity."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise, takewhile
from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._query.buckets import NEVER
from .._query.health import HealthMap
from .._query.layers import LayerMap
from .grid import edges


def only_where(known: Array, column: Array) -> list[Any]:
    return [value if keep else None for keep, value in zip(known, column.tolist(), strict=True)]


def fit(whole: HealthMap, most: int, first: str | None, last: str | None) -> dict[str, Any]:
    """The names from `first` to `last`, neighbours sharing a row if there are over `most`.

    A cell is the worst of its names: NaN, else infinity, else the largest magnitude.
    """
    names = whole.names
    start = names.index(first) if first in names else 0
    stop = max(names.index(last), start) + 1 if last in names else len(names)
    columns = np.arange(whole.events.shape[1])
    rows = []
    is_layers = isinstance(whole, LayerMap)
    cuts = _between_modules(names[start:stop], most) if is_layers else edges(stop - start, most)
    for top, bottom in pairwise((start + cuts).tolist()):
        band = slice(top, bottom)
        # Below zero: -1 for events without numbers, such as strings, and -2 for none at all.
        level = np.where(whole.events[band] > 0, np.nan_to_num(whole.absmax[band], nan=-1), -2)
        level[whole.inf[band] > 0] = np.inf
        level[whole.nan[band] > 0] = np.nan
        worst = level.argmax(axis=0)  # NumPy takes the first NaN for the maximum
        cells = level[worst, columns]
        nan, inf = whole.nan[band][worst, columns], whole.inf[band][worst, columns]
        first_bad = whole.first_bad[band]
        culprits, places = np.unique(worst, return_inverse=True)
        label = names[top + _most_telling(level, first_bad)]
        if isinstance(whole, LayerMap) and (nan + inf).any():
            # In the step of a fault its neighbours are often NaN too.
            label = next((name for name in whole.blamed if name in names[band]), label)
        elif is_layers:
            label = _module_of(names, top, bottom) or label
        rows.append(
            {
                "name": label,
                "first_name": names[top],
                "last_name": names[bottom - 1],
                "count": bottom - top,
                "values": only_where(~(cells < 0), cells),
                "names": [names[top + culprit] for culprit in culprits],
                "worst": places,
                "nan": nan,
                "inf": inf,
                "first_bad": only_where(nan + inf, first_bad[worst, columns]),
            }
        )
    first_steps = whole.first_step + whole.width * columns
    last_steps = first_steps + (whole.width - 1)
    if isinstance(whole, LayerMap):
        first_steps, last_steps = whole.first_steps, whole.last_steps
    spans = {"first_steps": first_steps, "last_steps": last_steps}
    return {"first_step": whole.first_step, "width": whole.width, **spans, "rows": rows}


def _parts(name: str) -> list[str]:
    return re.split(r"(?=[./])", name)


def _between_modules(names: Sequence[str], most: int) -> Array:
    """The edges of at most `most` rows, as deep in the model as they fit. A block is one row."""
    if len(names) <= most:
        return edges(len(names), most)
    parts = [_parts(name) for name in names]
    cuts = np.array([0, len(names)])
    for depth in range(1, max(map(len, parts)) + 1):
        sizes = [len(list(run)) for _, run in groupby(each[:depth] for each in parts)]
        finer = np.cumsum([0, *sizes])
        if len(sizes) > most:
            # Where one row would hold most of the model, several blocks share a row instead.
            is_even = np.diff(cuts).max() <= len(names) / 3
            return cuts if is_even else _thinned(finer, most)
        cuts = finer
    return cuts


def _thinned(cuts: Array, most: int) -> Array:
    """Joins neighbours until there are `most`. Where a few joins will do, the smallest."""
    if len(cuts) - 1 > 2 * most:
        return cuts[edges(len(cuts) - 1, most)]
    while len(cuts) - 1 > most:
        cuts = np.delete(cuts, (cuts[2:] - cuts[:-2]).argmin() + 1)
    return cuts


def _module_of(names: Sequence[str], top: int, bottom: int) -> str:
    """The module that holds these names and neither of their neighbours, if there is one."""
    levels = zip(*map(_parts, names[top:bottom]), strict=False)
    shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    beside = [*names[max(top - 1, 0) : top], *names[bottom : bottom + 1]]
    return "" if any(_parts(name)[: len(shared)] == shared for name in beside) else "".join(shared)


def _most_telling(level: Array, first_bad: Array) -> int:
    """Which of a row's names stands for it: the first to have a NaN, else an infinity, else the
    largest."""
    for is_bad in (np.isnan(level), level == np.inf):
        if is_bad.any():
            return int(np.where(is_bad, first_bad, NEVER).min(axis=1).argmin())
    return int(level.max(axis=1).argmax())
