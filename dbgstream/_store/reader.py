"""Queries of one folder. An iterator that is waiting holds no file open."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import from_bytes
from .._core.dtypes import Array
from .._core.events import EVICTED, NOT_LOADED, Name, Note, TensorEvent
from .._core.patterns import selects_request
from .._core.selection import Selection
from .._core.stats import Stats
from . import blocks, index, schema
from .index import Connection
from .scan import Chosen, Scan
from .segments import SegmentReader
from .selection import Part, chosen_names, equalities

_PAGE_EVENTS = 2048
_PAGE_RECORDS = 1 << 15
_ROWS_AT_ONCE = 256
_MOST_CACHED = 1 << 17


def names(part: Part, selection: Selection) -> list[Name]:
    columns = ("slot", "op", "device", "dtype", "shape", "kind", "inputs", "run")

    def query(db: Connection) -> list[Name]:
        found = []
        reason = "unavailable" if schema.version_of(db) > 1 else "''"
        for row in chosen_names(db, part, selection, *columns, reason):
            _, name, slot, op, device, dtype, shape, kind, inputs, run_id, unavailable = row
            known = None if shape is None else _array(shape)
            origin = part.ranks[run_id]
            described = (name, slot, op, device, dtype, known, kind, _array(inputs))
            found.append(Name(*described, origin.run, origin.rank, unavailable))
        return found

    return part.folder.read(query)


@lru_cache(256)
def _array(text: str) -> tuple[Any, ...]:
    return tuple(json.loads(text))


class NameId(NamedTuple):
    id: int
    name: str
    op: str


def name_ids(part: Part, selection: Selection) -> list[NameId]:
    rows = part.folder.read(lambda db: chosen_names(db, part, selection, "op"))
    return list(map(NameId._make, rows))


def notes(part: Part, selection: Selection, kind: str | None) -> Generator[Note, None, None]:
    """Each blob is read only when its note is asked for."""
    steps = selection.steps
    if not steps:
        return
    where, arguments = equalities(kind=kind)

    def fetch(db: Connection) -> list[tuple[Any, ...]]:
        query = f"""
            SELECT kind, data, notes.run, publishers.publisher, step, seq, wall_time,
                {"request" if schema.version_of(db) > 1 else "NULL"}, segment, offset, size, crc
            FROM notes CROSS JOIN publishers ON publishers.id = notes.publisher
            WHERE {where} AND notes.run IN ({part.ids}) AND step BETWEEN ? AND ?
            ORDER BY notes.id {"DESC" if selection.reverse else ""}"""
        return db.execute(query, (*arguments, steps[0], steps[-1])).fetchall()

    rows = part.folder.read(fetch)
    with index.reading(part.folder.path), closing(SegmentReader()) as payloads:
        for found, text, run_id, publisher, step, seq, wall_time, request, *place in rows:
            if step in steps and selects_request(selection.request, request):
                data, blob = json.loads(text), payloads.read(part.folder, *place)
                if isinstance(blob, str):
                    data["missing"], blob = blob, b""
                run, rank = part.ranks[run_id].run, part.ranks[run_id].rank
                when = step, seq, wall_time or 0.0
                yield Note(found, data, blob, run, rank, publisher, *when, request)


def records(
    part: Part, selection: Selection, fields: tuple[str, ...], names: Array | None = None
) -> Iterator[Array]:
    """Some fields of the chosen records, many at a time and in no particular order."""
    scan = Scan.begin(part, selection, fields, names)
    while not scan.finished:
        page, scan = part.folder.read(partial(scan.next_page, enough=_PAGE_RECORDS))
        if page:
            yield blocks.join([chosen.records for chosen in page])


def events(
    part: Part, selection: Selection, payloads: SegmentReader
) -> Generator[TensorEvent, None, None]:
    """The selection's `limit` only keeps pages short; the caller stops."""
    scan = Scan.begin(part, selection, blocks.FIELDS)
    decoder = _Decoder(part, payloads, selection.values)

    def next_page(db: Connection) -> tuple[list[Chosen], Scan]:
        page, rest = scan.next_page(db, min(selection.limit or _PAGE_EVENTS, _PAGE_EVENTS))
        decoder.look_up(db, page)
        return page, rest

    with index.reading(part.folder.path):
        while not scan.finished:
            page, scan = part.folder.read(next_page)
            for chosen in page:
                ordered = blocks.in_order(chosen.records)[:: -1 if selection.reverse else 1]
                layouts = blocks.parse_layouts(chosen.layouts)
                for start in range(0, len(ordered), _ROWS_AT_ONCE):
                    rows = ordered[start : start + _ROWS_AT_ONCE].tolist()
                    yield from decoder.events(rows, layouts)


class _Decoder:
    """Turns records into events."""

    def __init__(self, part: Part, payloads: SegmentReader, with_values: bool) -> None:
        self._folder = part.folder
        self._payloads = payloads
        self._with_values = with_values
        self._runs = {run_id: (rank.run, rank.rank) for run_id, rank in part.ranks.items()}
        self._publishers: dict[int, tuple[Any, ...]] = {}
        self._names: dict[int, tuple[Any, ...]] = {}
        self._segments: set[int] = set()

    def look_up(self, db: Connection, page: list[Chosen]) -> None:
        """Fetches the rows that a page refers to, before the writer can evict them."""
        if not page:
            return
        for field, columns, known in (
            ("publisher", "publisher", self._publishers),
            ("name", "name, slot, op", self._names),
        ):
            if len(known) > _MOST_CACHED:
                known.clear()
            ids = np.unique(np.concatenate([chosen.records[field] for chosen in page])).tolist()
            new = [str(number) for number in ids if number not in known]
            if new:
                query = f"SELECT id, {columns} FROM {field}s WHERE id IN ({','.join(new)})"
                known.update((row[0], row[1:]) for row in db.execute(query))
        self._segments = {segment for (segment,) in db.execute("SELECT id FROM segments")}

    def events(
        self, rows: list[tuple[Any, ...]], layouts: tuple[blocks.Layout, ...]
    ) -> Iterator[TensorEvent]:
        """Rows are plain tuples, in the order of `blocks.FIELDS`, for speed."""
        folder, payloads = self._folder, self._payloads
        for row in rows:
            _, run_id, publisher, name_id, layout, step, iteration, seq, wall_time = row[:9]
            _, segment, offset, size, crc, has_stats = row[9:15]
            device, dtype, shape, missing, request = layouts[layout]
            value = None
            if missing is not None:
                pass
            elif size and segment not in self._segments:
                missing = EVICTED
            elif not self._with_values:
                missing = payloads.problem(folder, segment, offset, size) or NOT_LOADED
            else:
                data = payloads.read(folder, segment, offset, size, crc)
                if isinstance(data, str):
                    missing = data
                else:
                    value = from_bytes(dtype, shape, data)
            name, slot, op = self._names[name_id]
            run, rank = self._runs[run_id]
            yield TensorEvent(
                name,
                slot,
                op,
                device,
                dtype,
                shape,
                missing,
                run,
                rank,
                self._publishers[publisher][0],
                step,
                None if iteration < 0 else iteration,
                seq,
                wall_time,
                value,
                Stats(*row[15:]) if has_stats else None,
                request,
            )
