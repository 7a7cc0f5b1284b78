"""Queries of one directory. Each has a connection of its own, so any thread may ask."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .._core.arrays import from_bytes
from .._core.dtypes import Array
from .._core.errors import RecordingError
from .._core.events import EVICTED, NOT_LOADED, Name, Note, RunInfo, TensorEvent
from .._core.selection import Selection
from .._core.stats import Stats
from . import blocks, index
from .index import Connection, transaction
from .scan import Page, Scan
from .segments import SegmentReader
from .selection import chosen_names, equalities

_PAGE_EVENTS = 2048
_ROWS_AT_ONCE = 256
_MOST_CACHED = 1 << 17


@contextmanager
def connected(directory: Path) -> Iterator[Connection]:
    with index.failing_as("read", directory):
        if not (directory / index.FILE_NAME).is_file():
            raise RecordingError(
                f"there is no recording in {directory}: {_what_is_there(directory)}"
            )
        with closing(index.connect_to_read(directory)) as db, index.decoding():
            yield db


def _what_is_there(path: Path) -> str:
    if not path.exists():
        return "no such directory"
    if not path.is_dir():
        return "it is a file, and a recording is a directory"
    inner = sorted(found.parent.name for found in path.glob(f"*/{index.FILE_NAME}"))
    if inner:
        return f"but there are recordings in its subdirectories {', '.join(inner[:8])}"
    if any(path.glob("_tfdbg_*")):
        return "it is a tfdbg dump, which `dbgstream import` turns into one"
    return f"it has no {index.FILE_NAME}"


def ranks(directory: Path) -> list[RunInfo]:
    """One entry for each rank of each run."""
    with connected(directory) as db:
        rows = db.execute(
            "SELECT started, run, rank, first_step, last_step, events, dropped, evicted_values,"
            " evicted_events FROM runs ORDER BY id"
        )
        return [
            RunInfo(run, (rank,), first, last, held, dropped, values, whole, float(started))
            for started, run, rank, first, last, held, dropped, values, whole in rows
        ]


def names(directory: Path, selection: Selection) -> Iterator[Name]:
    columns = ("slot", "op", "device", "dtype", "shape", "kind", "inputs", "runs.run", "rank")
    with connected(directory) as db:
        for row in chosen_names(selection, db, *columns):
            _, name, slot, op, device, dtype, shape, kind, inputs, run, rank = row
            known = None if shape is None else _array(shape)
            yield Name(name, slot, op, device, dtype, known, kind, _array(inputs), run, rank)


@lru_cache(256)
def _array(text: str) -> tuple[Any, ...]:
    return tuple(json.loads(text))


def notes(
    directory: Path, kind: str | None, selection: Selection, reverse: bool = False
) -> Generator[Note, None, None]:
    if not selection.steps:
        return
    where, arguments = equalities(kind=kind, **{"runs.run": selection.run}, rank=selection.rank)
    with connected(directory) as db, closing(SegmentReader(db, directory)) as payloads:
        rows = db.execute(
            f"""SELECT kind, data, runs.run, rank, publishers.publisher, step, seq, wall_time,
                segment, offset, size, crc
            FROM notes CROSS JOIN runs ON runs.id = notes.run
                CROSS JOIN publishers ON publishers.id = notes.publisher
            WHERE {where} AND step BETWEEN ? AND ? ORDER BY notes.id {"DESC" if reverse else ""}""",
            (*arguments, selection.steps[0], selection.steps[-1]),
        ).fetchall()
        for found, text, run, rank, publisher, step, seq, wall_time, *place in rows:
            if step in selection.steps:
                data, blob = json.loads(text), payloads.read(*place)
                if isinstance(blob, str):
                    data["missing"], blob = blob, b""
                yield Note(found, data, blob, run, rank, publisher, step, seq, wall_time or 0.0)


def name_ids(directory: Path, selection: Selection) -> list[tuple[Any, ...]]:
    with connected(directory) as db:
        return chosen_names(selection, db)


def records(
    directory: Path, selection: Selection, fields: tuple[str, ...], names: Array | None = None
) -> Iterator[Array]:
    """Some fields of the chosen records, many at a time and in no particular order."""
    with connected(directory) as db:
        with transaction(db):
            scan = Scan(db, selection, fields, names=names)
        while not scan.finished:
            with transaction(db):
                page = scan.next_page(1 << 15)
            if page:
                yield blocks.join([part for part, _ in page])


def events(directory: Path, selection: Selection) -> Generator[TensorEvent, None, None]:
    """The selection's `limit` only keeps pages short; the caller stops."""
    with connected(directory) as db, closing(SegmentReader(db, directory)) as payloads:
        with transaction(db):
            scan = Scan(db, selection)
        decoder = _Decoder(db, payloads if selection.values else None)
        while not scan.finished:
            with transaction(db):
                page = scan.next_page(min(selection.limit or _PAGE_EVENTS, _PAGE_EVENTS))
                decoder.look_up(page)
            for part, layouts in page:
                ordered = blocks.in_order(part)[:: -1 if selection.reverse else 1]
                for start in range(0, len(ordered), _ROWS_AT_ONCE):
                    rows = ordered[start : start + _ROWS_AT_ONCE].tolist()
                    yield from decoder.events(rows, blocks.parse_layouts(layouts))


class _Decoder:
    """Turns records into events."""

    def __init__(self, db: Connection, payloads: SegmentReader | None) -> None:
        self._db = db
        self._payloads = payloads
        self._runs: dict[int, tuple[Any, ...]] = {}
        self._publishers: dict[int, tuple[Any, ...]] = {}
        self._names: dict[int, tuple[Any, ...]] = {}
        self._segments: set[int] = set()

    def look_up(self, page: Page) -> None:
        """Fetches the rows that a page refers to, before the writer can evict them."""
        if not page:
            return
        for field, columns, known in (
            ("run", "run, rank", self._runs),
            ("publisher", "publisher", self._publishers),
            ("name", "name, slot, op", self._names),
        ):
            if len(known) > _MOST_CACHED:
                known.clear()
            ids = np.unique(np.concatenate([part[field] for part, _ in page])).tolist()
            new = [str(number) for number in ids if number not in known]
            if new:
                query = f"SELECT id, {columns} FROM {field}s WHERE id IN ({','.join(new)})"
                known.update((row[0], row[1:]) for row in self._db.execute(query))
        self._segments = {segment for (segment,) in self._db.execute("SELECT id FROM segments")}

    def events(
        self, rows: list[tuple[Any, ...]], layouts: tuple[blocks.Layout, ...]
    ) -> Iterator[TensorEvent]:
        for row in rows:
            _, run_id, publisher, name_id, layout, step, iteration, seq, wall_time = row[:9]
            _, segment, offset, size, crc, has_stats = row[9:15]
            device, dtype, shape, missing = layouts[layout]
            value = None
            if missing is not None:
                pass
            elif size and segment not in self._segments:
                missing = EVICTED
            elif self._payloads is None:
                missing = NOT_LOADED
            elif isinstance(data := self._payloads.read(segment, offset, size, crc), str):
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
            )
