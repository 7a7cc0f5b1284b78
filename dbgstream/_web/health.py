"""Fits a health map into a screen's rows, without losing a NaN or an infinity."""

from itertools import pairwise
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
    for top, bottom in pairwise((start + edges(stop - start, most)).tolist()):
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
        rows.append(
            {
                "name": names[top + _most_telling(level, first_bad)],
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


def _most_telling(level: Array, first_bad: Array) -> int:
    """Which of a row's names stands for it: the first to have a NaN, else an infinity, else the
    largest."""
    for is_bad in (np.isnan(level), level == np.inf):
        if is_bad.any():
            return int(np.where(is_bad, first_bad, NEVER).min(axis=1).argmin())
    return int(level.max(axis=1).argmax())
