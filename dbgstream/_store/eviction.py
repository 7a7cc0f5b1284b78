"""Keeps the values of a recording within what its cap leaves beside the index.

Room is handed out in this order, and whatever finds none is evicted:

1. The origin's evidence, of the launches that are writing.
2. An eighth for ordinary values, or a diverged job would leave later runs hardly any.
3. The origins of other launches, the latest first.
4. The other evidence of the launches that are writing.
5. The other evidence of other launches.
6. Values with a NaN or +inf.
7. Ordinary values that came since the writing launches began.
8. What 3 and 5 hold beyond half of the room, so that old evidence cannot starve a new run. The
   latest origin that has a finding is never put here.
9. Older ordinary values.

Within each, newer values come first. Only the index changes here, inside the caller's transaction.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._core.dtypes import Array
from .._core.errors import InvalidArgument
from .._core.limits import GIB, KIB, MIB
from .._core.runs import Launch, full_name
from . import blocks
from .blocks import EVIDENCE, NONFINITE, ORDINARY, RECORD, Row, groups
from .evidence import Evidence, Report
from .index import Connection, scalar, used_bytes
from .segments import NO_ROOM, Owner

log = logging.getLogger("dbgstream")

DEFAULT_BYTES = 10 * GIB
FEWEST_BYTES = 256 * KIB
_SHARED_MEMORY_BYTES = 33 * KIB
_NO_ROWS = np.zeros(0, np.intp)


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
        # Less than all, or a long run would have no room for its first NaN.
        self.index_bytes = self.room * 3 // 4
        self.ordinary_bytes = self.room // 8
        self.evidence_bytes = self.room // 8
        self.vitals_bytes = self.room // 8  # of the index
        self.segment_bytes = min(cap // 32, 256 * MIB)
        self.block_events = min(cap // (2 * KIB), 4096)
        self.slice_bytes = min(cap // 64, 8 * MIB)


class Ledger:
    """Counts what the cap takes from each rank, and logs it for each launch."""

    def __init__(self, db: Connection, directory: Path) -> None:
        self._db = db
        self._directory = directory
        self._losers: set[int] = set()  # run ids, since the last report
        self._logged: set[tuple[Launch, bool]] = set()

    def count(self, column: str, records: Array, among: Array, sign: int = 1) -> None:
        for run, rows in groups(records["run"], among):
            update = f"UPDATE runs SET {column} = {column} + ? WHERE id = ?"
            self._db.execute(update, (sign * rows.size, run))
            self._losers.add(run)

    def report(self) -> None:
        """Logs a launch's first loss, and the loss of its last event."""
        if not self._losers:
            return
        totals = self._db.execute(f"""
            SELECT run, launch, sum(events) FROM runs WHERE (run, launch) IN (
                SELECT run, launch FROM runs WHERE id IN ({",".join(map(str, self._losers))})
            ) GROUP BY run, launch""")
        self._losers.clear()
        for run, launch, events in totals.fetchall():
            loss = Launch(run, launch), not events
            if loss not in self._logged:
                self._logged.add(loss)
                log.warning(
                    "dbgstream: to stay within its size cap, %s has evicted %s of the run %r",
                    self._directory,
                    "some tensors" if events else "every tensor and statistic",
                    full_name(run, launch) if launch else run,
                )


class Incoming(NamedTuple):
    """Entries that are about to be stored."""

    records: Array = np.zeros(0, RECORD)
    owned: Mapping[Owner, Array] = {}
    reports: Sequence[Report] = ()
    index_bytes: int = 0  # a guess


class _Segment(NamedTuple):
    id: int
    last_id: int
    priority: int
    size: int


class _Room:
    """Hands out bytes to those who ask first. Once a segment finds none, no later one does."""

    def __init__(self, free: int, incoming: Incoming, held: Mapping[Owner, list[_Segment]]) -> None:
        self.free = free
        self.doomed: list[_Segment] = []
        self._incoming = incoming
        self._held = held

    def give(self, owners: Iterable[Owner]) -> None:
        for owner in owners:
            self.admit(owner)
            self.keep(self._held.get(owner, ()))

    def admit(self, owner: Owner) -> None:
        """Marks the incoming records that do not fit as NO_ROOM."""
        rows = self._incoming.owned.get(owner, _NO_ROWS)[::-1]
        if rows.size:
            records = self._incoming.records
            sizes = records["size"][rows]
            # One value that can never fit must not push out the others.
            could_fit = sizes <= self.free
            fits = could_fit & (np.cumsum(sizes * could_fit) <= self.free)
            records["segment"][rows[~fits]] = NO_ROOM
            self.free -= int(sizes[could_fit].sum())

    def keep(self, segments: Iterable[_Segment]) -> None:
        for segment in segments:
            self.free -= segment.size
            if self.free < 0:
                self.doomed.append(segment)


class Evictor:
    def __init__(self, db: Connection, budget: Budget, evidence: Evidence, ledger: Ledger) -> None:
        self._db = db
        self._budget = budget
        self._evidence = evidence
        self._ledger = ledger

    def make_room(self, incoming: Incoming) -> bool:
        """Evicts segments, and marks incoming records as NO_ROOM. True if any segment went."""
        index_bytes = min(used_bytes(self._db) + incoming.index_bytes, self._budget.index_bytes)
        free = self._budget.room - index_bytes
        held_bytes = scalar(self._db, "SELECT sum(size) FROM segments")
        if held_bytes + incoming.records["size"].sum() <= free:
            return False
        doomed = self._choose(free, incoming)
        for segment in doomed:
            self._evict(segment)
        return bool(doomed)

    def shed(self, priority: int, size: int) -> None:
        """Evicts the oldest segments of a priority below evidence, until `size` bytes are free."""
        for segment in reversed(self._held()[Owner(priority)]):
            if size > 0:
                self._evict(segment)
                size -= segment.size

    def _held(self) -> defaultdict[Owner, list[_Segment]]:
        """Owners in order of arrival, each with its newest segment first."""
        held: defaultdict[Owner, list[_Segment]] = defaultdict(list)
        query = "SELECT id, last_id, priority, size, run, step FROM segments ORDER BY id"
        for segment, last_id, priority, size, run, step in self._db.execute(query):
            owner = Owner(priority, run, step)
            held[owner].insert(0, _Segment(segment, last_id, priority, size))
        return held

    def _choose(self, free: int, incoming: Incoming) -> list[_Segment]:
        """The segments to evict. The numbers are those at the top of the file."""
        held = self._held()
        writing, since_id = self._writing(incoming.records)
        owners = [owner for owner in {**held, **incoming.owned} if owner.run is not None]
        ranked = self._evidence.rank(owners, incoming.reports)
        current = [evidence for launch, evidence in ranked.items() if launch in writing]
        earlier = [evidence for launch, evidence in ranked.items() if launch not in writing]
        earlier.sort(key=lambda evidence: -held[evidence.origin[0]][0].last_id)
        allowance, surplus = free // 2, []
        room = _Room(free, incoming, held)

        def keep_earlier(owners: Iterable[Owner], is_exempt: bool = False) -> None:
            nonlocal allowance
            for owner in owners:
                for segment in held[owner]:
                    allowance -= segment.size
                    if allowance >= 0 or is_exempt:
                        room.keep([segment])
                    else:
                        surplus.append(segment)

        for evidence in current:  # 1
            room.give(evidence.origin)
        spared = min(self._ordinary_share(held, incoming), max(room.free, 0))  # 2
        room.free -= spared
        latest = next((evidence for evidence in earlier if evidence.has_finding), None)
        for evidence in earlier:  # 3
            keep_earlier(evidence.origin, is_exempt=evidence is latest)
        for evidence in current:  # 4
            room.give(evidence.rest)
        for evidence in earlier:  # 5
            keep_earlier(evidence.rest)
        keep_earlier([Owner(EVIDENCE)])  # format 1 does not say whose it is
        room.give([Owner(NONFINITE)])  # 6
        room.free = max(room.free, 0) + spared
        ordinary = held[Owner(ORDINARY)]
        room.admit(Owner(ORDINARY))  # 7
        room.keep(segment for segment in ordinary if segment.last_id >= since_id)
        room.keep(surplus)  # 8
        room.keep(segment for segment in ordinary if segment.last_id < since_id)  # 9
        return room.doomed

    def _writing(self, records: Array) -> tuple[set[Launch], int]:
        """The launches of these records, or else the last that wrote, and their first id."""
        ids = ",".join(map(str, np.unique(records["run"]).tolist()))
        ids = ids or "SELECT id FROM runs ORDER BY last_id DESC LIMIT 1"
        ranks = self._db.execute(f"""
            SELECT run, launch, first_id FROM runs
            WHERE (run, launch) IN (SELECT run, launch FROM runs WHERE id IN ({ids}))""").fetchall()
        first_ids = [first_id for _, _, first_id in ranks if first_id] + records["id"][:1].tolist()
        return {Launch(run, launch) for run, launch, _ in ranks}, min(first_ids, default=0)

    def _ordinary_share(self, held: Mapping[Owner, list[_Segment]], incoming: Incoming) -> int:
        """No more than ordinary values would use."""
        most = self._budget.ordinary_bytes
        sizes = incoming.records["size"][incoming.owned.get(Owner(ORDINARY), _NO_ROWS)]
        held_bytes = sum(segment.size for segment in held[Owner(ORDINARY)])
        return min(held_bytes + int(sizes[sizes <= most].sum()), most)

    def _evict(self, segment: _Segment) -> None:
        db = self._db
        db.execute("DELETE FROM segments WHERE id = ?", (segment.id,))
        holders = f"""{blocks.SELECT} WHERE priority >= ? AND id <= ?
            AND id >= coalesce((SELECT max(id) FROM blocks WHERE id <= ?), 0)"""
        for row in db.execute(holders, (segment.priority, segment.last_id, segment.id)):
            records = blocks.read(db, Row(*row), ("run", "segment"))
            self._ledger.count("evicted_values", records, records["segment"] == segment.id)
