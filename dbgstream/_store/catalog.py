"""The writer's view of runs, publishers and names: their ids, and the totals of each run."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core import limits
from .._core.arrays import Shape
from .._core.dtypes import Array
from .._core.events import Name, Note, TensorEvent
from .._core.notes import NoteKind
from .blocks import EVIDENCE, groups
from .index import Connection, scalar

_MOST_CACHED = limits.NAMES // 4
_NAME_IS = "name = ? AND run = ? AND slot = ? AND op = ?"
# Not an upsert, which would use up one of a block's 32-bit ids each time it only updates.
_ADD_NAME = f"""
INSERT INTO names (name, run, slot, op, device, dtype)
SELECT ?, ?, ?, ?, '', '' WHERE NOT EXISTS (SELECT 1 FROM names WHERE {_NAME_IS})
"""
_DESCRIBE_NAME = f"""
UPDATE names SET
    device = coalesce(nullif(?, ''), device), dtype = coalesce(nullif(?, ''), dtype),
    shape = coalesce(?, shape), kind = coalesce(nullif(?, ''), kind),
    inputs = coalesce(nullif(?, '[]'), inputs), unavailable = coalesce(?, unavailable)
WHERE {_NAME_IS}
"""
_COUNT = """
UPDATE runs SET
    first_id = coalesce(first_id, :first_id), last_id = :last_id,
    first_step = coalesce(min(first_step, :low), first_step, :low),
    last_step = coalesce(max(last_step, :high), last_step, :high),
    events = events + :events, evicted_values = evicted_values + :evicted
WHERE id = :run
"""

NameKey = tuple[str, int, int, str]  # name, run id, slot, op
Description = tuple[str, str, Shape]  # device, dtype, shape


class JobIds(NamedTuple):
    run: int
    publisher: int


class Account(NamedTuple):
    """What a listener knows of a publisher, beside what that has sent."""

    run: str
    launch: str
    rank: int
    publisher: str
    lost: int  # tensors known to be missing, those of its gap notes included; 0 for no news
    is_back: bool  # it has connected, so it did not end without a goodbye


class Catalog:
    """Caches rows, so it must `forget` them after a rollback or an eviction of names."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._jobs: dict[tuple[str, str, int, str], JobIds] = {}
        self.seen: dict[NameKey, tuple[int, Description]] = {}
        self._evidence_bytes: Counter[int] = Counter()  # by run id

    def forget(self) -> None:
        self._jobs.clear()
        self.seen.clear()

    def job(self, run: str, launch: str, rank: int, publisher: str) -> JobIds:
        """The rows of a launch's rank and of a publisher, which are added if need be."""
        ids = self._jobs.get((run, launch, rank, publisher))
        if ids is None:
            if len(self._jobs) >= limits.STREAMS:
                self._jobs.clear()
            db = self._db
            db.execute(
                "INSERT OR IGNORE INTO runs (run, launch, rank, started) VALUES (?, ?, ?, ?)",
                (run, launch, rank, time.time()),
            )
            db.execute("INSERT OR IGNORE INTO publishers (publisher) VALUES (?)", (publisher,))
            find_run = "SELECT id FROM runs WHERE run = ? AND launch = ? AND rank = ?"
            ids = self._jobs[run, launch, rank, publisher] = JobIds(
                scalar(db, find_run, run, launch, rank),
                scalar(db, "SELECT id FROM publishers WHERE publisher = ?", publisher),
            )
        return ids

    def declare(self, names: Sequence[Name], launch: str) -> None:
        keys = [(n.name, self.job(n.run, launch, n.rank, "").run, n.slot, n.op) for n in names]
        rows = [
            (n.device, n.dtype, _shape_text(n), n.kind, json.dumps(n.inputs), n.unavailable, *key)
            for n, key in zip(names, keys, strict=True)
        ]
        self._db.executemany(_ADD_NAME, [key * 2 for key in keys])
        self._db.executemany(_DESCRIBE_NAME, rows)

    def see(self, key: NameKey, description: Description, event: TensorEvent) -> int:
        """Gives the name this event's device, dtype and shape, and returns its id."""
        if key in self.seen:
            name_id = self.seen[key][0]
        else:
            self._db.execute(_ADD_NAME, key * 2)
            name_id = scalar(self._db, f"SELECT id FROM names WHERE {_NAME_IS}", *key)
        shape = _shape_text(event) if event.dtype else None
        self._db.execute(_DESCRIBE_NAME, (event.device, event.dtype, shape, "", "[]", None, *key))
        if len(self.seen) >= _MOST_CACHED:
            self.seen.clear()
        self.seen[key] = name_id, description
        return name_id

    def mark_first_nans(self, records: Array, most_bytes: int) -> None:
        """Once a job has diverged, everything is NaN: only the first such step explains it.

        Only its start, too, or the rest would evict the origin: a job may never leave step 0.
        """
        has_nan = records["nan"] > 0
        for run, rows in groups(records["run"], has_nan):
            self._db.execute(
                "UPDATE runs SET nan_step = ? WHERE id = ? AND nan_step IS NULL",
                (int(records["step"][rows[0]]), run),
            )
            step = scalar(self._db, "SELECT nan_step FROM runs WHERE id = ?", run)
            rows = rows[records["step"][rows] == step]
            sizes = records["size"][rows] + records.itemsize
            before = self._evidence_bytes[run] + np.cumsum(sizes) - sizes
            records["priority"][rows[before < most_bytes]] = EVIDENCE
            self._evidence_bytes[run] += int(sizes.sum())

    def count(self, records: Array, is_event: Array, is_evicted: Array) -> None:
        everything = np.ones(len(records), bool)
        for run, rows in groups(records["run"], everything):
            steps = records["step"][rows[is_event[rows]]]
            low, high = (int(steps.min()), int(steps.max())) if steps.size else (None, None)
            first_id, last_id = records["id"][rows[[0, -1]]].tolist()
            spans = {"first_id": first_id, "last_id": last_id, "low": low, "high": high}
            evicted = int((is_event & is_evicted)[rows].sum())
            self._db.execute(_COUNT, spans | {"run": run, "events": steps.size, "evicted": evicted})
        for publisher, rows in groups(records["publisher"], everything):
            self._db.execute(
                # The job has sent again what was counted as lost.
                "UPDATE publishers SET last_seq = :n, lost = 0 WHERE id = :id AND last_seq < :n",
                {"n": int(records["seq"][rows].max()), "id": publisher},
            )

    def count_gap(self, job: JobIds, note: Note) -> None:
        dropped = note.data.get("dropped")
        if isinstance(dropped, int) and 0 < dropped < 1 << 53:
            for table, row_id in (("runs", job.run), ("publishers", job.publisher)):
                update = f"UPDATE {table} SET dropped = dropped + ? WHERE id = ?"
                self._db.execute(update, (dropped, row_id))

    def settle(self, account: Account) -> None:
        if account.is_back:
            self._db.execute(
                "DELETE FROM notes WHERE kind = ?"
                " AND publisher = (SELECT id FROM publishers WHERE publisher = ?)",
                (NoteKind.LOST, account.publisher),
            )
        if account.lost:
            job = self.job(account.run, account.launch, account.rank, account.publisher)
            self._db.execute(
                "UPDATE publishers SET run = ?, lost = ? WHERE id = ?",
                (job.run, min(account.lost, 1 << 48), job.publisher),
            )


def _shape_text(item: Name | TensorEvent) -> str | None:
    return None if item.shape is None else f"[{','.join(map(str, item.shape))}]"
