"""The values of many series in one array, as they wait, travel and are stored.

Thinning only ever chooses among points, so each is true at any resolution. A point's `index`
counts the values of its series in the job. So a reader knows what is missing, whatever took it,
and knows a point that it has twice.
"""

from collections.abc import Sequence

import numpy as np

from . import limits
from .dtypes import Array
from .errors import Error
from .events import Note, check_text
from .notes import NoteKind

POINT = np.dtype(
    [("series", "<u4"), ("index", "<u4"), ("step", "<i8"), ("wall_time", "<f8"), ("value", "<f8")]
)


def of_note(note: Note) -> tuple[list[str], Array] | None:
    """The names and the points of a note of vitals. None for any other, also of that kind."""
    names = note.data.get("names") if note.kind == NoteKind.VITALS else None
    if not isinstance(names, list) or len(names) > limits.VITALS:
        return None
    if not note.blob or len(note.blob) % POINT.itemsize:
        return None
    try:
        for name in names:
            check_text("a name", name)
    except Error:
        return None
    held = np.frombuffer(note.blob, POINT)
    return (names, held) if held["series"].max() < len(names) else None


def join(parts: Sequence[Array | bytes]) -> Array:
    # Several times faster than concatenating records.
    return np.frombuffer(bytearray().join(parts), POINT)  # type: ignore[arg-type]


def in_order(points: Array) -> Array:
    """Sorted by series and index, and each only once."""
    keys = points["series"].astype(np.int64) << 32 | points["index"]
    if (keys[1:] > keys[:-1]).all():
        return points
    order = np.argsort(keys, kind="stable")
    return points.take(order[begins(keys[order])])


def begins(keys: Array) -> Array:
    """True for the first of each stretch of equal keys."""
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return is_first


def thin(points: Array, width: int | Array) -> Array:
    """Of every `width` values of a series: the extremes, and the first NaN and infinities.

    The first and last of each series stay too. The points must be `in_order`.
    """
    if not len(points):
        return points
    values, kept = np.ascontiguousarray(points["value"]), begins(points["series"])
    is_start = kept | begins(points["index"].astype(np.int64) // width)
    kept |= np.roll(kept, -1)
    starts, stretch = np.flatnonzero(is_start), np.cumsum(is_start) - 1
    finite = np.where(np.isfinite(values), values, np.nan)
    for is_candidate in (
        finite == np.fmin.reduceat(finite, starts)[stretch],
        finite == np.fmax.reduceat(finite, starts)[stretch],
        np.isnan(values),
        values == np.inf,
        values == -np.inf,
    ):
        rows = np.flatnonzero(is_candidate)
        kept[rows[begins(stretch[rows])]] = True
    return points.compress(kept)


def thin_to(points: Array, most: int | Array) -> Array:
    """Thins each series evenly, to about `most` points at most: one number, or one per series id.

    Widths are powers of two, so thinning again loses nothing that thinning once would keep.
    """
    if not len(points):
        return points
    starts = np.flatnonzero(begins(points["series"]))
    counts = np.diff(starts, append=len(points))
    index = points["index"]
    spans = index[starts + counts - 1].astype(np.int64) - index[starts] + 1
    allowed = most if isinstance(most, int) else most[points["series"][starts]]
    if (counts <= allowed).all():
        return points
    widths = 2 ** np.ceil(np.log2(spans / np.maximum(allowed // 2 - 2, 1))).clip(0)
    widths[counts <= allowed] = 1
    return thin(points, np.repeat(widths.astype(np.int64), counts))
