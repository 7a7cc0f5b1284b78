"""Reading vitals. `series.py` says how they are stored."""

import json
import sqlite3
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._core import points
from .._core.dtypes import Array
from .._core.patterns import matcher
from .._core.selection import ALL_STEPS, Selection
from .._core.vitals import Vitals
from . import schema
from .index import Connection
from .selection import Part, equalities
from .series import metric_of

_NO_POINTS = np.zeros(0, points.POINT)


class Piece(NamedTuple):
    """What one folder holds of one publisher's series."""

    name: str
    run: str
    rank: int
    publisher: str
    points: Array


def pieces(part: Part, selection: Selection) -> list[Piece]:
    matches = matcher(selection.pattern)
    name = selection.name
    where, arguments = equalities(metric=None if name is None else metric_of(name))
    rows = f"""SELECT id, run, publisher, names FROM series
        WHERE {where} AND run IN ({part.ids}) ORDER BY id"""

    def query(db: Connection) -> list[Piece]:
        if schema.version_of(db) < 2:
            return []
        found = []
        for series, run_id, publisher, text in db.execute(rows, arguments).fetchall():
            names, job = json.loads(text), part.ranks[run_id]
            wanted = np.array([name in (None, each) and matches(each) for each in names], bool)
            if wanted.any():
                held = _points(db, series, wanted, selection)
                ends = np.searchsorted(held["series"], np.arange(len(names) + 1)).tolist()
                found += [
                    Piece(names[at], job.run, job.rank, publisher, held[ends[at] : ends[at + 1]])
                    for at in np.flatnonzero(wanted).tolist()
                ]
        return found

    return part.folder.read(query)


def names(part: Part, selection: Selection) -> list[str]:
    """Of every series, whatever the pattern. Far quicker than `pieces` without points."""
    rows = f"SELECT names FROM series WHERE run IN ({part.ids}) ORDER BY id"

    def query(db: Connection) -> list[str]:
        texts = db.execute(rows).fetchall() if schema.version_of(db) >= 2 else []
        return [name for (text,) in texts for name in json.loads(text)]

    return part.folder.read(query)


def _points(db: Connection, series: int, wanted: Array, selection: Selection) -> Array:
    steps, limit = selection.steps, selection.limit
    if limit == 0 or not steps:
        return _NO_POINTS
    level = 0
    # At the edge of a range, a roll-up may have kept an extreme outside it for one inside.
    if limit is not None and steps == ALL_STEPS:
        level = _finest_level(db, series, 2 * limit * len(wanted))
    chunks = db.execute(
        """SELECT id, rolled, points FROM series_chunks
        WHERE series = :series AND (level = :level OR level < :level AND NOT rolled)
            AND last_step >= :first AND first_step <= :last""",
        {"series": series, "level": level, "first": steps[0], "last": steps[-1]},
    )
    positions = np.flatnonzero(wanted)
    span = range(positions[0], positions[-1] + 1)
    parts: list[Array | bytes] = []
    for chunk_id, is_rolled, count in chunks.fetchall():
        with db.blobopen("series_chunks", "data", chunk_id, readonly=True) as blob:
            is_searched = is_rolled and len(span) < len(wanted)
            data = _read_span(blob, count, span) if is_searched else blob.read()
        chunk = np.frombuffer(data, points.POINT)
        parts.append(data if wanted.all() else chunk.compress(wanted[chunk["series"]]))
    held = points.join(parts)
    if steps != ALL_STEPS:
        is_chosen = (held["step"] >= steps[0]) & (held["step"] <= steps[-1])
        if steps[0] < steps[-1] and steps.step > 1:
            is_chosen &= held["step"] % steps.step == steps[0] % steps.step
        held = held.compress(is_chosen)
    held = points.in_order(held)
    return held if limit is None else points.thin_to(held, limit)


def _read_span(blob: sqlite3.Blob, count: int, span: range) -> bytes:
    """Of a chunk that is sorted by series, only those at these positions."""
    size = points.POINT.itemsize

    def series_at(row: int) -> int:
        blob.seek(row * size)
        return int.from_bytes(blob.read(4), "little")

    first, end = (bisect_left(range(count), at, key=series_at) for at in (span.start, span.stop))
    blob.seek(first * size)
    return blob.read((end - first) * size)


def _finest_level(db: Connection, series: int, most_points: int) -> int:
    query = """SELECT level, sum(points), sum(points * NOT rolled) FROM series_chunks
        WHERE series = ? GROUP BY level ORDER BY level"""
    finest = loose_below = 0
    for level, total, loose in db.execute(query, (series,)).fetchall():
        finest = level
        if total + loose_below <= most_points:
            break
        loose_below += loose
    return finest


def assemble(found: Iterable[Piece], selection: Selection) -> list[Vitals]:
    """One result for each name, run and rank, whichever folders and publishers it came from."""
    series: dict[tuple[str, str, int], dict[str, list[Array]]] = {}
    for name, run, rank, publisher, held in found:
        series.setdefault((name, run, rank), {}).setdefault(publisher, []).append(held)
    results = []
    for key, by_publisher in series.items():
        parts = [part for part in map(_merged, by_publisher.values()) if len(part)]
        parts.sort(key=lambda part: part["wall_time"][0])
        whole = parts[0] if len(parts) == 1 else points.join(parts)
        skipped = whole["index"].astype(np.int64)
        start = 0
        for part in parts:
            skipped[start + 1 : start + len(part)] -= part["index"][:-1] + 1
            if selection.steps.start > 0:  # what came before the range is not left out of it
                skipped[start] = 0
            start += len(part)
        steps, values, times = (whole[field].copy() for field in ("step", "value", "wall_time"))
        results.append(Vitals(*key, steps, values, times, skipped))
    return results


def _merged(copies: list[Array]) -> Array:
    """Two listeners may hold the same points of a job, under different positions."""
    if len(copies) == 1:
        return copies[0]
    whole = points.join(copies)
    whole["series"] = 0
    return points.in_order(whole)
