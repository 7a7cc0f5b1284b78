"""The one writer of a recording.

- A write is stored whole or not at all, and can be repeated after it has failed.
- Payloads are on disk before the index points at them, and files go only after it has stopped.
- Caches of the index are dropped after every rollback and every eviction of rows.
"""

import json
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np

from .._core import events, points
from .._core.arrays import Bytes, byte_view, to_bytes
from .._core.dtypes import Array
from .._core.errors import RecordingError
from .._core.events import STATS_ONLY, Item, Name, Note, TensorEvent
from .._core.notes import NoteKind
from .._core.paths import StrPath
from . import blocks, index, locks, schema, segments
from .batch_stats import SMALL_BYTES, fill_pending, fill_stats
from .blocks import EVIDENCE, NONFINITE, ORDINARY, RECORD, Block, Layout, Row
from .catalog import Account, Catalog, JobIds
from .eviction import Budget, Evictor, Incoming, Ledger, check_cap, settle_cap
from .evidence import REPORT_KINDS, Evidence, Report
from .files import private, real_path
from .index import failing_as, scalar, transaction
from .series import SeriesWriter
from .trimming import VERDICT_KINDS, Trimmer

_LASTING_NOTES = (*VERDICT_KINDS, NoteKind.GRAPH)
_RESERVE_NAME = "writer.reserve"
_MOST_LOOSE_BLOCKS = 16
_GUESSED_ITEM_BYTES = 96


class Batch(NamedTuple):
    launch: str  # "" if the job named none
    items: Sequence[Item]


class Recorder:
    """Appends to the recording in `directory`, making or upgrading it if need be.

    One thread at a time. Without `durable`, a write survives the death of the process but
    not of the machine.
    """

    def __init__(
        self, directory: StrPath, max_bytes: int | None = None, durable: bool = True
    ) -> None:
        self.directory = real_path(directory)
        check_cap(max_bytes)
        self._closed = False
        self._untidy = False
        self._has_reserve = False
        with failing_as("record in", self.directory), ExitStack() as stack:
            if self.directory.is_file():
                raise RecordingError(f"cannot record in {self.directory}: it is a file")
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = stack.enter_context(locks.writing(self.directory))
            self._db = stack.enter_context(closing(self._open_index()))
            schema.upgrade(self._db)
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
            self._budget = Budget(settle_cap(self._db, max_bytes))
            index.tune_writer(self._db, self._budget.log_bytes)
            self._catalog = Catalog(self._db)
            self._evidence = Evidence(self._db)
            self._ledger = Ledger(self._db, self.directory)
            self._evictor = Evictor(self._db, self._budget, self._evidence, self._ledger)
            self._trimmer = Trimmer(self._db, self._budget, self._evidence, self._ledger)
            self._series = SeriesWriter(self._db, self._budget.vitals_bytes)
            self._segments = segments.SegmentWriter(
                self._db, self.directory, self._budget.segment_bytes, durable
            )
            self._tidy()
            stack.callback(self._free_reserve)
            self._hold_reserve()
            self._resources = stack.pop_all()

    def _open_index(self) -> index.Connection:
        if not (self.directory / index.FILE_NAME).exists():
            if any(self.directory.glob(segments.FILE_PATTERN)):
                raise RecordingError(
                    f"{self.directory} holds segments but no {index.FILE_NAME}: restore that "
                    "file, or choose another directory"
                )
            index.create(self.directory)
        return index.connect(self.directory, "mode=rw")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            # SQLite does this too, but not if a reader is there just now.
            with suppress(sqlite3.Error):
                self._db.executescript("PRAGMA wal_checkpoint(TRUNCATE)")
        self._resources.close()

    def announce(self, run: str, launch: str) -> None:
        """Lists a launch that has sent nothing yet, so that its name means no older one."""
        with failing_as("write to", self.directory):
            row = (run, launch, time.time())
            self._db.execute("INSERT OR IGNORE INTO launches VALUES (?, ?, ?)", row)

    def last_seq(self, publisher: str) -> int:
        with failing_as("read", self.directory):
            query = "SELECT last_seq FROM publishers WHERE publisher = ?"
            return scalar(self._db, query, publisher)

    def write(self, items: Sequence[Item], launch: str = "") -> None:
        self.write_batches([Batch(launch, items)])

    def write_batches(self, batches: Sequence[Batch]) -> None:
        """Stores everything or nothing. After a RecordingError it can be called again."""
        self._commit(batches, ())
        if not self._has_reserve:
            self._hold_reserve()

    def write_accounts(self, accounts: Sequence[Account], notes: Sequence[Batch]) -> None:
        """Stores what was lost, which must be possible on a full disk too."""
        try:
            self._commit(notes, accounts)
        except RecordingError:
            self._free_reserve()
            self._commit(notes, accounts)

    def shed(self, priority: int, size: int) -> None:
        """Frees `size` bytes if it can, by evicting the oldest values of one priority."""
        with failing_as("write to", self.directory):
            with transaction(self._db):
                self._evictor.shed(priority, size)
            self._tidy()

    def _hold_reserve(self) -> None:
        with suppress(OSError), open(self.directory / _RESERVE_NAME, "wb", opener=private) as file:
            # Zeros would take no room on a file system that compresses.
            file.write(os.urandom(self._budget.reserve_bytes))
            file.flush()
            self._has_reserve = True

    def _free_reserve(self) -> None:
        self._has_reserve = False
        with suppress(OSError):
            (self.directory / _RESERVE_NAME).unlink()

    def _commit(self, batches: Sequence[Batch], accounts: Sequence[Account]) -> None:
        if self._closed:
            raise RecordingError(f"the writer of {self.directory} is closed")
        with failing_as("write to", self.directory):
            if not os.fstat(self._lock).st_nlink:
                raise RecordingError(f"cannot write to {self.directory}: it has been deleted")
            try:
                if self._untidy:
                    self._tidy()
                self._write(batches, accounts)
            except BaseException:
                self._untidy = True
                self._series.forget()
                self._catalog.forget()
                self._evidence.forget()
                raise
            finally:
                # Nothing here can undo a commit, so nothing here may report one as failed.
                with suppress(OSError, sqlite3.Error):
                    self._give_space_back()

    def _write(self, batches: Sequence[Batch], accounts: Sequence[Account]) -> None:
        entries: list[TensorEvent | Note] = []
        launches: list[str] = []
        with transaction(self._db):
            for account in accounts:
                self._catalog.settle(account)
            for launch, items in batches:
                names = [item for item in items if isinstance(item, Name)]
                if names:
                    self._catalog.declare(names, launch)
                entries += [item for item in items if not isinstance(item, Name)]
                launches += [launch] * (len(items) - len(names))
            if entries:
                self._store(entries, launches)
            self._series.trim()
            if self._trimmer.trim():
                self._catalog.forget()
            self._untidy = self._evictor.make_room(Incoming())
            self._ledger.report()

    def _store(self, entries: Sequence[TensorEvent | Note], launches: Sequence[str]) -> None:
        (records, layouts), payloads = self._describe(entries, launches)
        pending = fill_stats(records, entries, payloads)
        # Not -inf: that is how healthy masks are written.
        suspect = ((records["nan"] | records["pos_inf"]) > 0) & (records["priority"] == ORDINARY)
        records["priority"][suspect] = NONFINITE
        is_from_trap = records["priority"] == EVIDENCE
        reports = []
        for row in np.flatnonzero(records["name"] == 0).tolist():
            note = entries[row]
            assert isinstance(note, Note)
            is_from_trap[row] = note.kind in REPORT_KINDS
            if is_from_trap[row]:
                reports.append(Report.of(note.kind, int(records["run"][row]), note.step, note.data))
        self._catalog.mark_first_nans(records, self._budget.evidence_bytes)
        owned = segments.owners(self._db, records, is_from_trap)
        incoming = Incoming(records, owned, reports, _GUESSED_ITEM_BYTES * len(entries))
        if self._evictor.make_room(incoming):
            # The files must be gone before new bytes come, and forgotten before they go. This
            # commits the entries' names early, which is harmless: a resend declares the same.
            self._db.execute("COMMIT")
            self._tidy()
            self._db.execute("BEGIN")
        with self._segments.appending(records, owned, payloads):
            fill_pending(records, pending)
            self._index(entries, Block(records, layouts))

    def _index(self, entries: Sequence[TensorEvent | Note], described: Block) -> None:
        records, layouts = described
        is_event = records["name"] > 0
        for row in np.flatnonzero(~is_event).tolist():
            note = entries[row]
            assert isinstance(note, Note)
            self._add_note(note, records[row])
        if is_event.any():
            self._add_events(Block(blocks.take(records, is_event), layouts))
        self._catalog.count(records, is_event, records["segment"] == segments.NO_ROOM)

    def _describe(
        self, entries: Sequence[TensorEvent | Note], launches: Sequence[str]
    ) -> tuple[Block, list[Bytes]]:
        """A record for each entry, as yet without statistics or a place, and its bytes."""
        catalog, seen = self._catalog, self._catalog.seen
        layouts: dict[Layout, int] = {}
        payloads: list[Bytes] = []
        numbers: list[int] = []
        for entry, launch in zip(entries, launches, strict=True):
            run, publisher = catalog.job(entry.run, launch, entry.rank, entry.publisher)
            if isinstance(entry, Note):
                payloads.append(b"" if points.of_note(entry) else entry.blob)
                lasting = entry.kind in _LASTING_NOTES
                numbers += (run, publisher, 0, 0, entry.step, -1, entry.seq, lasting)
                continue
            value, missing = entry.value, None
            if value is None:
                payloads.append(b"")
                missing = entry.missing or STATS_ONLY
            else:
                payloads.append(
                    to_bytes(value) if value.nbytes <= SMALL_BYTES else byte_view(value)
                )
            key = (entry.name, run, entry.slot, entry.op)
            layout = (entry.device, entry.dtype, entry.shape, missing, entry.request)
            known, described = seen.get(key), layout[:3]
            name = (
                known[0] if known and known[1] == described else catalog.see(key, described, entry)
            )
            numbers += (
                *(run, publisher, name, layouts.setdefault(layout, len(layouts)), entry.step),
                -1 if entry.iteration is None else entry.iteration,
                *(entry.seq, entry.op == events.EVIDENCE),
            )
        records = np.zeros(len(entries), RECORD)
        *columns, is_evidence = np.array(numbers, np.int64).reshape(len(entries), -1).T
        ids = np.arange(len(entries)) + index.last_id(self._db) + 1
        for field, column in zip(blocks.IDENTITY_FIELDS, (ids, *columns), strict=True):
            records[field] = column
        records["priority"] = is_evidence * EVIDENCE
        records["wall_time"] = [entry.wall_time for entry in entries]
        records["size"] = list(map(len, payloads))
        return Block(records, list(layouts)), payloads

    def _add_note(self, note: Note, record: Array) -> None:
        job = JobIds(int(record["run"]), int(record["publisher"]))
        vitals = points.of_note(note)
        if vitals:
            self._series.add(job.run, note, *vitals)
            return
        if note.kind in (NoteKind.COVERAGE, NoteKind.LOST):  # only a publisher's latest matters
            # The kind is spelled out, or SQLite could not use the index that is partial to it.
            earlier = f"DELETE FROM notes WHERE kind = '{NoteKind(note.kind)}' AND publisher = ?"
            self._db.execute(earlier, (job.publisher,))
        fields = ("id", "run", "publisher", "step", "seq", "wall_time", *blocks.PAYLOAD_FIELDS)
        texts = note.kind, json.dumps(dict(note.data)), note.request
        self._db.execute(
            f"INSERT INTO notes (kind, data, request, {', '.join(fields)})"
            f" VALUES (?, ?, ?{', ?' * len(fields)})",
            (*texts, *[record[field].item() for field in fields]),
        )
        if note.kind == NoteKind.GAP:
            self._catalog.count_gap(job, note)

    def _add_events(self, block: Block) -> None:
        """Small writes make small blocks, which are merged now and then to keep queries fast."""
        db, most = self._db, self._budget.block_events
        query = "SELECT id, events, thinned FROM blocks ORDER BY id DESC LIMIT ?"
        newest = db.execute(query, (_MOST_LOOSE_BLOCKS,))
        loose = list(takewhile(lambda row: row[1] < most // 2 and not row[2], newest.fetchall()))
        total = len(block.records) + sum(count for _, count, _ in loose)
        if loose and (len(loose) >= _MOST_LOOSE_BLOCKS or total >= most // 2):
            first = (loose[-1][0],)
            rows = db.execute(f"{blocks.SELECT} WHERE id >= ? ORDER BY id", first).fetchall()
            block = blocks.merged([*(blocks.load(db, Row(*row)) for row in rows), block])
            db.execute("DELETE FROM blocks WHERE id >= ?", first)
        for part in np.array_split(block.records, -(-len(block.records) // most)):
            blocks.insert(db, Block(part, block.layouts))

    def _tidy(self) -> None:
        segments.tidy(self._db, self.directory)
        self._untidy = False

    def _give_space_back(self) -> None:
        if self._untidy:
            self._tidy()
        if (self.directory / index.LOG_NAME).stat().st_size > self._budget.log_bytes:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
