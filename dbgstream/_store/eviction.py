"""Keeps a recording within its cap, and counts what that costs.

Values get whatever the index leaves, newest and highest priority first. The index stops growing
at three quarters of the cap: otherwise a long run would have no room for its first NaN. And a
diverged job leaves an eighth to ordinary values: otherwise later runs would keep hardly any.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._core.dtypes import Array
from .._core.errors import InvalidArgument
from .._core.limits import GIB, KIB, MIB
from .._core.notes import NoteKind
from . import blocks
from .blocks import EVIDENCE, NONFINITE, ORDINARY, Block, Row, groups
from .index import PAGE_BYTES, Connection, scalar
from .segments import NO_ROOM, NO_SEGMENT

DEFAULT_BYTES = 10 * GIB
FEWEST_BYTES = 256 * KIB
# The notes that say how a run went. They outlive its tensors and statistics.
VERDICT_KINDS = (NoteKind.TRAP, NoteKind.CONTAINED, NoteKind.COVERAGE, NoteKind.LOST)
_SHARED_MEMORY_BYTES = 33 * KIB
_ROW_BYTES = 48  # roughly what SQLite adds to a row and its index entry

_BLOCK_BYTES = f"length(records) + length(names) + length(template) + {_ROW_BYTES}"
_NOTE_BYTES = f"length(data) + 2 * length(kind) + {_ROW_BYTES}"
_ENTRY_BYTES = {
    "name": f"2 * (length(name) + length(op)) + length(device) + length(inputs) + {_ROW_BYTES}",
    "publisher": f"2 * length(publisher) + {_ROW_BYTES}",
}


def check_cap(max_bytes: object) -> None:
    if max_bytes is None:
        return
    if not isinstance(max_bytes, int | float | np.integer) or not max_bytes >= FEWEST_BYTES:
        raise InvalidArgument(
            f"a recording's cap must be a number of bytes, at least {FEWEST_BYTES} (256 KiB), "
            f"not {max_bytes!r}"
        )


def settle_cap(db: Connection, max_bytes: int | None) -> int:
    """Without a cap, a larger earlier one stays: forgetting a flag must not evict anything."""
    earlier = scalar(db, "SELECT value FROM settings WHERE key = 'max_bytes'")
    cap = max(DEFAULT_BYTES, earlier) if max_bytes is None else int(min(max_bytes, 1 << 62))
    if cap != earlier:
        db.execute("INSERT OR REPLACE INTO settings VALUES ('max_bytes', ?)", (cap,))
    return cap


class Budget:
    """How a cap is divided. Small caps get small units, so that one eviction loses little."""

    def __init__(self, cap: int) -> None:
        self.log_bytes = min(cap // 8, 8 * MIB)
        # Held in a file of its own, and given up to count the losses when the disk is full.
        self.reserve_bytes = min(cap // 256, 256 * KIB)
        self.room = cap - self.log_bytes - self.reserve_bytes - _SHARED_MEMORY_BYTES
        self.index_bytes = self.room * 3 // 4
        self.ordinary_bytes = self.room // 8
        self.evidence_bytes = self.room // 8
        self.segment_bytes = min(cap // 32, 256 * MIB)
        self.block_events = min(cap // (2 * KIB), 4096)
        self.slice_bytes = min(cap // 64, 8 * MIB)


class Evictor:
    """Changes only the index, inside the caller's transaction."""

    def __init__(self, db: Connection, budget: Budget) -> None:
        self._db = db
        self._budget = budget

    def index_bytes(self) -> int:
        pages = scalar(self._db, "PRAGMA page_count") - scalar(self._db, "PRAGMA freelist_count")
        return pages * PAGE_BYTES

    def make_room(self, incoming: Array, index_growth: int) -> bool:
        """Evicts segments, and marks incoming records as NO_ROOM. True if any segment went."""
        index_bytes = min(self.index_bytes() + index_growth, self._budget.index_bytes)
        free = self._budget.room - index_bytes
        sizes = incoming["size"]
        if scalar(self._db, "SELECT sum(size) FROM segments") + sizes.sum() <= free:
            return False
        doomed, spared = [], 0
        for priority in (EVIDENCE, NONFINITE, ORDINARY):
            if priority == NONFINITE and free > 0:
                spared = min(self._ordinary_share(incoming), free)
                free -= spared
            elif priority == ORDINARY:
                free = max(free, 0) + spared
            rows = np.flatnonzero((incoming["priority"] == priority) & (sizes > 0))[::-1]
            # One value that can never fit must not push out the others.
            fits = sizes[rows] <= free
            fits &= np.cumsum(sizes[rows] * fits) <= free
            incoming["segment"][rows[~fits]] = NO_ROOM
            free -= int(sizes[rows][sizes[rows] <= free].sum())
            held = "SELECT id, last_id, size FROM segments WHERE priority = ? ORDER BY id DESC"
            for segment, last_id, size in self._db.execute(held, (priority,)).fetchall():
                free -= size
                if free < 0:
                    doomed.append((segment, last_id, priority))
        for arguments in doomed:
            self._evict_segment(*arguments)
        return bool(doomed)

    def _ordinary_share(self, incoming: Array) -> int:
        """The room that later NaNs cannot take: no more than ordinary values would use."""
        most, sizes = self._budget.ordinary_bytes, incoming["size"]
        held = scalar(self._db, "SELECT sum(size) FROM segments WHERE priority = ?", ORDINARY)
        coming = sizes[(incoming["priority"] == ORDINARY) & (sizes <= most)].sum()
        return min(held + int(coming), most)

    def _evict_segment(self, segment: int, last_id: int, priority: int) -> None:
        db = self._db
        db.execute("DELETE FROM segments WHERE id = ?", (segment,))
        holders = f"""{blocks.SELECT} WHERE priority >= ? AND id <= ?
            AND id >= coalesce((SELECT max(id) FROM blocks WHERE id <= ?), 0)"""
        for row in db.execute(holders, (priority, last_id, segment)):
            records = blocks.read(db, Row(*row), ("run", "segment"))
            self._tally("evicted_values", records, records["segment"] == segment)

    def _tally(self, column: str, records: Array, among: Array, sign: int = 1) -> None:
        for run, rows in groups(records["run"], among):
            update = f"UPDATE runs SET {column} = {column} + ? WHERE id = ?"
            self._db.execute(update, (sign * rows.size, run))

    def trim_index(self) -> bool:
        """Shrinks the largest part of the index until the whole fits. True if anything went."""
        trimmed = False
        while self.index_bytes() > self._budget.index_bytes:
            parts = sorted(self._parts(), key=lambda part: -part[0])
            if not any(shrink() for _, shrink in parts):
                break
            trimmed = True
        return trimmed

    def _parts(self) -> list[tuple[int, Callable[[], bool]]]:
        parts: list[tuple[int, Callable[[], bool]]] = []
        for evidence in (False, True):
            size = scalar(self._db, f"SELECT sum(bytes) FROM ({_history(evidence)})")
            parts.append((size, partial(self._evict_oldest, evidence)))
        for field, entry_bytes in _ENTRY_BYTES.items():
            size = scalar(self._db, f"SELECT sum({entry_bytes}) FROM {field}s")
            parts.append((size, partial(self._evict_unused, field)))
        return parts

    def _evict_oldest(self, evidence: bool) -> bool:
        db = self._db
        oldest = self._one_slice(
            f"SELECT id, bytes FROM ({_history(evidence)}) ORDER BY thinned, id"
        )
        for item_id in oldest:
            row = db.execute(f"{blocks.SELECT} WHERE id = ?", (item_id,)).fetchone()
            if row:
                self._thin(Row(*row))
            else:
                db.execute("DELETE FROM notes WHERE id = ?", (item_id,))
        return bool(oldest)

    def _thin(self, row: Row) -> None:
        """Each time, a block loses the events of one more priority."""
        records, layouts = blocks.load(self._db, row)
        lowest = scalar(self._db, "SELECT thinned FROM blocks WHERE id = ?", row.id) + 1
        self._db.execute("DELETE FROM blocks WHERE id = ?", (row.id,))
        held = np.isin(
            records["segment"], [s for (s,) in self._db.execute("SELECT id FROM segments")]
        )
        kept = records["priority"] >= lowest
        if kept.any():
            blocks.insert(self._db, Block(blocks.take(records, kept), layouts), thinned=lowest)
        self._tally("evicted_events", records, ~kept)
        self._tally("events", records, ~kept, -1)
        self._tally(
            "evicted_values", records, ~kept & ~held & (records["segment"] != NO_SEGMENT), -1
        )

    def _evict_unused(self, field: str) -> bool:
        """Forgets the oldest names or publishers that no event or note refers to."""
        db = self._db
        used: set[int] = set()
        for row in db.execute(blocks.SELECT):
            used.update(np.unique(blocks.read(db, Row(*row), (field,))[field]).tolist())
        if field == "publisher":
            used.update(publisher for (publisher,) in db.execute("SELECT publisher FROM notes"))
        unused = self._one_slice(
            f"SELECT id, {_ENTRY_BYTES[field]} FROM {field}s ORDER BY id", used
        )
        db.executemany(f"DELETE FROM {field}s WHERE id = ?", [(entry,) for entry in unused])
        return bool(unused)

    def _one_slice(self, query: str, spared: frozenset[int] | set[int] = frozenset()) -> list[int]:
        """The first ids of a query for ids and sizes: enough that trimming stays rare."""
        ids = []
        left = max(self._budget.slice_bytes, (self.index_bytes() - self._budget.index_bytes) // 4)
        for row_id, size in self._db.execute(query):
            if row_id not in spared:
                ids.append(row_id)
                left -= size
                if left <= 0:
                    break
        return ids


def _history(evidence: bool) -> str:
    """A query for blocks and notes: their ids, sizes, and the lowest priority they may hold."""
    return f"""
        SELECT id, {_BLOCK_BYTES} AS bytes, thinned FROM blocks WHERE (thinned > 0) = {evidence:d}
        UNION ALL
        SELECT id, {_NOTE_BYTES}, priority FROM notes WHERE (priority > 0) = {evidence:d}"""
