"""Keeps the index within its share of the cap, by evicting whole events, notes and names.

The largest part of the index shrinks, so that no flood of one kind pushes out all of another.
Within a part the oldest go first, and a block loses one priority at a time: the origin's evidence
is the last. The notes that say how a run went count for less than their size, so they outlive
tensors and statistics unless they fill three quarters of the index.

Only the index changes here, inside the caller's transaction.
"""

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.dtypes import Array
from .._core.notes import NoteKind
from . import blocks
from .blocks import EVIDENCE, Block, Row
from .eviction import Budget, Ledger
from .evidence import Evidence
from .index import Connection, scalar, used_bytes
from .segments import NO_SEGMENT, Owner

VERDICT_KINDS = (
    NoteKind.TRAP,
    NoteKind.CONTAINED,
    NoteKind.COVERAGE,
    NoteKind.LOST,
    NoteKind.SYMPTOM,
    NoteKind.CHECKUP,
)

_ROW_BYTES = 48  # roughly what SQLite adds to a row and its index entry
_BLOCK_BYTES = (
    f"length(records) + length(names) + length(template) + length(layouts) + {_ROW_BYTES}"
)
_NOTE_BYTES = f"length(data) + 2 * length(kind) + {_ROW_BYTES}"
_ENTRY_BYTES = {
    "name": f"2 * (length(name) + length(op)) + length(device) + length(inputs) + {_ROW_BYTES}",
    "publisher": f"2 * length(publisher) + {_ROW_BYTES}",
}
_IS_VERDICT = f"kind IN ({', '.join(repr(kind.value) for kind in VERDICT_KINDS)})"
_VERDICTS = f"SELECT id, {_NOTE_BYTES} AS bytes FROM notes WHERE {_IS_VERDICT} ORDER BY id"


class _Part(NamedTuple):
    size: int
    shrink: Callable[[], bool]  # False if nothing more can go


class Trimmer:
    def __init__(self, db: Connection, budget: Budget, evidence: Evidence, ledger: Ledger) -> None:
        self._db = db
        self._budget = budget
        self._evidence = evidence
        self._ledger = ledger

    def trim(self) -> bool:
        """Shrinks the index until it fits. True if anything went."""
        trimmed = False
        while used_bytes(self._db) > self._budget.index_bytes:
            if not any(part.shrink() for part in self._parts()):
                break
            trimmed = True
        return trimmed

    def _parts(self) -> list[_Part]:
        """In the order in which they should shrink."""
        parts = []
        for lasting in (False, True):
            size = scalar(self._db, f"SELECT sum(bytes) FROM ({_history(lasting)})")
            parts.append(_Part(size, partial(self._evict_oldest, lasting)))
        for field, entry_bytes in _ENTRY_BYTES.items():
            size = scalar(self._db, f"SELECT sum({entry_bytes}) FROM {field}s")
            parts.append(_Part(size, partial(self._evict_unused, field)))
        parts.sort(key=lambda part: -part.size)
        size = scalar(self._db, f"SELECT sum(bytes) FROM ({_VERDICTS})")
        verdicts = _Part(size, self._evict_verdicts)
        if verdicts.size > 3 * sum(part.size for part in parts):
            return [verdicts, *parts]
        return [*parts, verdicts]

    def _evict_verdicts(self) -> bool:
        """Findings that are not their launch's origin go first."""
        notes, repeats = self._db.execute(_VERDICTS).fetchall(), self._evidence.repeats()
        oldest = self._one_slice([(i, size) for i, size in notes if i in repeats] or notes)
        self._db.executemany("DELETE FROM notes WHERE id = ?", [(note,) for note in oldest])
        self._evidence.forget()
        return bool(oldest)

    def _evict_oldest(self, lasting: bool) -> bool:
        db = self._db
        oldest = self._one_slice(
            db.execute(f"SELECT id, bytes FROM ({_history(lasting)}) ORDER BY thinned, id")
        )
        # The newest block goes only on its own: the names that the others free may be enough.
        newest = scalar(db, "SELECT max(id) FROM blocks")
        for item_id in [each for each in oldest if each != newest] or oldest:
            row = db.execute(f"{blocks.SELECT} WHERE id = ?", (item_id,)).fetchone()
            if row:
                self._thin(Row(*row))
            else:
                db.execute("DELETE FROM notes WHERE id = ?", (item_id,))
        return bool(oldest)

    def _thin(self, row: Row) -> None:
        """Each time, a block loses the events of one more priority."""
        db, ledger = self._db, self._ledger
        records, layouts = blocks.load(db, row)
        lowest = scalar(db, "SELECT thinned FROM blocks WHERE id = ?", row.id) + 1
        db.execute("DELETE FROM blocks WHERE id = ?", (row.id,))
        kept = records["priority"] >= lowest
        if lowest == EVIDENCE + 1:
            kept = self._is_origin(records)
        if kept.any():
            blocks.insert(db, Block(blocks.take(records, kept), layouts), thinned=lowest)
        segments = [segment for (segment,) in db.execute("SELECT id FROM segments")]
        had_lost_value = ~np.isin(records["segment"], [NO_SEGMENT, *segments])
        ledger.count("evicted_events", records, ~kept)
        ledger.count("events", records, ~kept, -1)
        ledger.count("evicted_values", records, ~kept & had_lost_value, -1)

    def _is_origin(self, records: Array) -> Array:
        """Which of these still have their value among some origin's evidence."""
        query = "SELECT id, run, step FROM segments WHERE run NOT NULL ORDER BY id"
        held = {
            segment: Owner(EVIDENCE, run, step) for segment, run, step in self._db.execute(query)
        }
        ranked = self._evidence.rank(dict.fromkeys(held.values())).values()
        origins = {owner for evidence in ranked for owner in evidence.origin}
        return np.isin(records["segment"], [s for s, owner in held.items() if owner in origins])

    def _evict_unused(self, field: str) -> bool:
        """Forgets the oldest names or publishers that no event, note or count refers to."""
        db = self._db
        used: set[int] = set()
        for row in db.execute(blocks.SELECT):
            used.update(np.unique(blocks.read(db, Row(*row), (field,))[field]).tolist())
        if field == "publisher":
            query = "SELECT publisher FROM notes UNION SELECT id FROM publishers WHERE lost"
            used.update(publisher for (publisher,) in db.execute(query))
        entries = db.execute(f"SELECT id, {_ENTRY_BYTES[field]} FROM {field}s ORDER BY id")
        unused = self._one_slice(entries, spared=used)
        entries.close()
        db.executemany(f"DELETE FROM {field}s WHERE id = ?", [(entry,) for entry in unused])
        return bool(unused)

    def _one_slice(
        self, sizes: Iterable[tuple[int, int]], spared: Container[int] = ()
    ) -> list[int]:
        """The first of some ids with their sizes: enough that trimming stays rare."""
        ids = []
        left = max(self._budget.slice_bytes, (used_bytes(self._db) - self._budget.index_bytes) // 4)
        for row_id, size in sizes:
            if row_id not in spared:
                ids.append(row_id)
                left -= size
                if left <= 0:
                    break
        return ids


def _history(lasting: bool) -> str:
    """A query for blocks and notes: their ids, sizes, and the lowest priority they may hold."""
    return f"""
        SELECT id, {_BLOCK_BYTES} AS bytes, thinned FROM blocks WHERE (thinned > 0) = {lasting:d}
        UNION ALL
        SELECT id, {_NOTE_BYTES}, priority FROM notes
        WHERE (priority > 0) = {lasting:d} AND NOT {_IS_VERDICT}"""
