"""Fits a health map into a screen's rows, without losing a NaN or an infinity."""

from itertools import pairwise
from typing import Any

import numpy as np

from .._core.dtypes import Array
from .._query.health import HealthMap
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
        culprits, places = np.unique(worst, return_inverse=True)
        rows.append(
            {
                "first_name": names[top],
                "last_name": names[bottom - 1],
                "count": bottom - top,
                "values": only_where(~(cells < 0), cells),
                "names": [names[top + culprit] for culprit in culprits],
                "worst": places,
                "nan": nan,
                "inf": inf,
                "first_bad": only_where(nan + inf, whole.first_bad[band][worst, columns]),
            }
        )
    return {"first_step": whole.first_step, "width": whole.width, "rows": rows}
