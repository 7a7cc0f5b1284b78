"""The writer's view of runs, publishers and names: their ids, and the totals of each run."""

import json
import time
from collections.abc import Sequence

import numpy as np

from .._core import limits
from .._core.dtypes import Array
from .._core.events import Name, Note, TensorEvent
from .blocks import EVIDENCE, Layout, groups
from .index import Connection, scalar

_MOST_CACHED = limits.NAMES // 4
_UPSERT_NAME = """
INSERT INTO names (name, run, slot, op, device, dtype, shape, kind, inputs)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (name, run, slot, op) DO UPDATE SET
    device = coalesce(nullif(excluded.device, ''), device),
    dtype = coalesce(nullif(excluded.dtype, ''), dtype),
    shape = coalesce(excluded.shape, shape),
    kind = coalesce(nullif(excluded.kind, ''), kind),
    inputs = coalesce(nullif(excluded.inputs, '[]'), inputs)
"""

NameKey = tuple[str, int, int, str]  # name, run id, slot, op


class Catalog:
    """Caches rows, so it must `forget` them after a rollback or an eviction of names."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._jobs: dict[tuple[str, int, str], tuple[int, int]] = {}
        self.seen: dict[NameKey, tuple[int, Layout]] = {}

    def forget(self) -> None:
        self._jobs.clear()
        self.seen.clear()

    def job(self, run: str, rank: int, publisher: str) -> tuple[int, int]:
        """The ids of a run's rank and of a publisher."""
        ids = self._jobs.get((run, rank, publisher))
        if ids is None:
            if len(self._jobs) >= limits.STREAMS:
                self._jobs.clear()
            db = self._db
            db.execute(
                "INSERT OR IGNORE INTO runs (run, rank, started) VALUES (?, ?, ?)",
                (run, rank, time.time()),
            )
            db.execute("INSERT OR IGNORE INTO publishers (publisher) VALUES (?)", (publisher,))
            ids = self._jobs[run, rank, publisher] = (
                scalar(db, "SELECT id FROM runs WHERE run = ? AND rank = ?", run, rank),
                scalar(db, "SELECT id FROM publishers WHERE publisher = ?", publisher),
            )
        return ids

    def declare(self, names: Sequence[Name]) -> None:
        rows = [
            (
                *(name.name, self.job(name.run, name.rank, "")[0], name.slot, name.op),
                *(name.device, name.dtype, _shape_text(name), name.kind, json.dumps(name.inputs)),
            )
            for name in names
        ]
        self._db.executemany(_UPSERT_NAME, rows)

    def see(self, key: NameKey, layout: Layout, event: TensorEvent) -> int:
        """Gives the name this event's device, dtype and shape, and returns its id."""
        shape = _shape_text(event) if event.dtype else None
        known = self.seen.get(key)
        name_id = known[0] if known else self._find(key)
        # Looked up first, because an upsert that only updates uses up an id all the same.
        if name_id:
            self._db.execute(
                "UPDATE names SET device = ?, dtype = coalesce(nullif(?, ''), dtype),"
                " shape = coalesce(?, shape) WHERE id = ?",
                (event.device, event.dtype, shape, name_id),
            )
        else:
            row = (*key, event.device, event.dtype, shape, "", "[]")
            name_id = self._db.execute(_UPSERT_NAME, row).lastrowid or 0
        if len(self.seen) >= _MOST_CACHED:
            self.seen.clear()
        self.seen[key] = name_id, layout
        return name_id

    def _find(self, key: NameKey) -> int:
        query = "SELECT id FROM names WHERE name = ? AND run = ? AND slot = ? AND op = ?"
        return scalar(self._db, query, *key)

    def mark_first_nans(self, records: Array) -> None:
        """Once a job has diverged, everything is NaN: only the first such step explains it."""
        has_nan = records["nan"] > 0
        for run, rows in groups(records["run"], has_nan):
            self._db.execute(
                "UPDATE runs SET nan_step = ? WHERE id = ? AND nan_step IS NULL",
                (int(records["step"][rows[0]]), run),
            )
            step = scalar(self._db, "SELECT nan_step FROM runs WHERE id = ?", run)
            records["priority"][rows[records["step"][rows] == step]] = EVIDENCE

    def count(self, records: Array, is_event: Array, is_evicted: Array) -> None:
        everything = np.ones(len(records), bool)
        for run, rows in groups(records["run"], everything):
            steps = records["step"][rows[is_event[rows]]]
            low, high = (int(steps.min()), int(steps.max())) if steps.size else (None, None)
            ids = records["id"][rows[[0, -1]]].tolist()
            self._db.execute(
                """UPDATE runs SET first_id = coalesce(first_id, ?1), last_id = ?2,
                    first_step = coalesce(min(first_step, ?3), first_step, ?3),
                    last_step = coalesce(max(last_step, ?4), last_step, ?4),
                    events = events + ?5, evicted_values = evicted_values + ?6 WHERE id = ?7""",
                (*ids, low, high, steps.size, int((is_event & is_evicted)[rows].sum()), run),
            )
        for publisher, rows in groups(records["publisher"], everything):
            self._db.execute(
                "UPDATE publishers SET last_seq = max(last_seq, ?) WHERE id = ?",
                (int(records["seq"][rows].max()), publisher),
            )

    def count_gap(self, run: int, note: Note) -> None:
        dropped = note.data.get("dropped")
        if isinstance(dropped, int) and 0 < dropped < 1 << 53:
            self._db.execute("UPDATE runs SET dropped = dropped + ? WHERE id = ?", (dropped, run))


def _shape_text(item: Name | TensorEvent) -> str | None:
    return None if item.shape is None else f"[{','.join(map(str, item.shape))}]"
