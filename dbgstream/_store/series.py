"""Writing vitals: chunks of points, their roll-ups, and the budget that is theirs alone.

- A row of `series` is one metric of one publisher: a plain series, or a measure of all layers.
  So a sample of a thousand layers costs five rows, and one measure of them all is read at once.
- New points are a loose chunk of level 0. Once a level has enough loose points they become one
  rolled chunk, sorted by series, and their extremes a loose chunk of the next level. So a level,
  with the loose chunks below it, covers every step.
- Past the budget, the densest stretches are thinned. A series goes only if nothing can be.

Everything happens inside the caller's transaction.
"""

import json
import logging
from typing import NamedTuple

import numpy as np

from .._core import limits, points
from .._core.dtypes import Array
from .._core.events import Note
from .._core.vitals import layer_series, split_series
from .index import Connection, scalar

log = logging.getLogger("dbgstream")

_FEWEST_ROLLED = 1024
_ROLLED_PER_NAME = 64
_FANOUT = 8
_THINNED_AT_ONCE = 1 << 17
_ROW_BYTES = 96  # roughly what SQLite adds to a row and its index entry
_CHUNK_BYTES = f"points * {points.POINT.itemsize} + {_ROW_BYTES}"
_SERIES_BYTES = f"length(names) + 2 * (length(metric) + length(publisher)) + {_ROW_BYTES}"
_GROUP_IS = "series = ? AND level = ? AND rolled = ?"


class _Group(NamedTuple):
    series: int
    level: int
    rolled: bool


class _Chunk(NamedTuple):
    id: int
    first_step: int
    last_step: int
    points: int


def metric_of(name: str) -> str:
    layer, measure = split_series(name)
    return name if layer is None else layer_series("*", measure)


class SeriesWriter:
    """Keeps a running total, so it must `forget` that after a rollback."""

    def __init__(self, db: Connection, most_bytes: int) -> None:
        self._db, self._most_bytes = db, most_bytes
        self._is_counted = self._has_warned = False
        self._bytes = 0

    def forget(self) -> None:
        self._is_counted = False

    def add(self, run: int, note: Note, names: list[str], new: Array) -> None:
        job, of_job = (run, note.publisher), "run = ? AND publisher = ?"
        has_start = f"SELECT max(has_start) FROM series WHERE {of_job}"
        if note.data.get("again") and scalar(self._db, has_start, *job):
            return
        metrics: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            metrics.setdefault(metric_of(name), []).append(position)
        metric_numbers, columns = np.zeros((2, len(names)), np.uint32)
        rows = []
        for number, (metric, members) in enumerate(metrics.items()):
            series, known = self._row(*job, metric, [names[at] for at in members])
            metric_numbers[members] = number
            columns[members] = [known.get(names[at], limits.VITALS) for at in members]
            rows.append((series, len(known)))
        owners = metric_numbers[new["series"]]
        new = new.take(np.argsort(owners, kind="stable"))
        new["series"] = columns[new["series"]]
        ends = np.cumsum(np.bincount(owners, minlength=len(rows)))
        for (series, width), part in zip(rows, np.split(new, ends)[:-1], strict=True):
            self._append(series, width, part.compress(part["series"] < width))
        if note.data.get("start"):
            self._db.execute(f"UPDATE series SET has_start = 1 WHERE {of_job}", job)

    def _row(
        self, run: int, publisher: str, metric: str, names: list[str]
    ) -> tuple[int, dict[str, int]]:
        """The metric's id, and the position of each of its names. Adds what is new."""
        key, where = (run, publisher, metric), "run = ? AND publisher = ? AND metric = ?"
        add = "INSERT OR IGNORE INTO series (run, publisher, metric) VALUES (?, ?, ?)"
        if self._db.execute(add, key).rowcount:
            self._bytes += 2 * (len(metric) + len(publisher) + 1) + _ROW_BYTES
        series, text = self._db.execute(
            f"SELECT id, names FROM series WHERE {where}", key
        ).fetchone()
        old = json.loads(text)
        known = list(dict.fromkeys(old + names))[: limits.VITALS]
        if len(known) > len(old):
            longer = json.dumps(known)
            self._db.execute("UPDATE series SET names = ? WHERE id = ?", (longer, series))
            self._bytes += len(longer) - len(text)
        return series, {name: position for position, name in enumerate(known)}

    def _append(self, series: int, name_count: int, new: Array) -> None:
        enough = max(_FEWEST_ROLLED, _ROLLED_PER_NAME * name_count)
        count = f"SELECT sum(points) FROM series_chunks WHERE {_GROUP_IS}"
        loose = _Group(series, 0, rolled=False)
        while len(new) + scalar(self._db, count, *loose) >= enough:
            chunks = self._chunks(loose)
            whole = points.in_order(points.join([self._read(chunks), new]))
            self._delete(chunks)
            self._insert(loose._replace(rolled=True), whole)
            loose = loose._replace(level=loose.level + 1)
            new = points.thin(whole, 2 * _FANOUT**loose.level)
        if len(new):
            self._insert(loose, new)

    def _chunks(self, group: _Group) -> list[_Chunk]:
        query = f"SELECT {', '.join(_Chunk._fields)} FROM series_chunks WHERE {_GROUP_IS}"
        return sorted(map(_Chunk._make, self._db.execute(query, group)))

    def _read(self, chunks: list[_Chunk]) -> Array:
        query = "SELECT data FROM series_chunks WHERE id = ?"
        return points.join([self._db.execute(query, (c.id,)).fetchone()[0] for c in chunks])

    def _insert(self, group: _Group, held: Array, chunk_id: int | None = None) -> None:
        steps = int(held["step"].min()), int(held["step"].max())
        self._db.execute(
            "INSERT INTO series_chunks VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (chunk_id, *group, *steps, len(held), held.tobytes()),
        )
        self._bytes += held.nbytes + _ROW_BYTES

    def _delete(self, chunks: list[_Chunk]) -> None:
        self._db.executemany("DELETE FROM series_chunks WHERE id = ?", [(c.id,) for c in chunks])
        self._bytes -= sum(chunk.points * points.POINT.itemsize + _ROW_BYTES for chunk in chunks)

    def trim(self) -> None:
        """Brings the vitals within their budget, and then some, so that this stays rare."""
        if not self._is_counted:
            self._count()
        if self._bytes <= self._most_bytes:
            return
        groups = f"""SELECT series, level, rolled FROM series_chunks GROUP BY series, level, rolled
            ORDER BY sum({_CHUNK_BYTES}) DESC"""
        thinnest: set[_Group] = set()
        while self._bytes > self._most_bytes - min(self._most_bytes // 8, limits.MIB):
            for group in map(_Group._make, self._db.execute(groups).fetchall()):
                if group not in thinnest and self._thin(group):
                    break
                thinnest.add(group)
            else:
                if self._bytes <= self._most_bytes:
                    return
                self._evict_series()

    def _count(self) -> None:
        self._bytes = scalar(self._db, f"SELECT sum({_CHUNK_BYTES}) FROM series_chunks")
        self._bytes += scalar(self._db, f"SELECT sum({_SERIES_BYTES}) FROM series")
        self._is_counted = True

    def _thin(self, group: _Group) -> bool:
        """Halves the densest stretch of the group's chunks. False if none can shrink."""
        stretches: list[list[_Chunk]] = []
        size = _THINNED_AT_ONCE
        for chunk in self._chunks(group):
            if size >= _THINNED_AT_ONCE:
                stretches.append([])
                size = 0
            stretches[-1].append(chunk)
            size += chunk.points
        for chunks in sorted(stretches, key=_density, reverse=True):
            whole = self._read(chunks)
            ordered = points.in_order(whole)
            thinner = points.thin_to(ordered, np.bincount(ordered["series"]) * 3 // 4)
            if len(thinner) < len(whole) or len(chunks) > 1:
                self._delete(chunks)
                self._insert(group, thinner, chunks[0].id)
                return True
        return False

    def _evict_series(self) -> None:
        """The oldest run loses its widest metric."""
        query = "SELECT id, metric FROM series ORDER BY run, length(names) DESC, id DESC"
        series, metric = self._db.execute(query).fetchone()
        self._db.execute("DELETE FROM series_chunks WHERE series = ?", (series,))
        self._db.execute("DELETE FROM series WHERE id = ?", (series,))
        self._count()
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "dbgstream: the recording's size cap is too small for its vitals, even thinned: "
                "those of the oldest run are evicted, beginning with %r",
                metric,
            )


def _density(chunks: list[_Chunk]) -> float:
    steps = max(c.last_step for c in chunks) - min(c.first_step for c in chunks) + 1
    return sum(chunk.points for chunk in chunks) / steps
