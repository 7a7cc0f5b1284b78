"""Segments: append-only files of values, each of one owner, and evicted whole.

Bytes are durable before the index points at them, and a file is removed only after the index
has forgotten it. So a crash can leave too much on disk, but never too little.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from .._core.arrays import Bytes
from .._core.dtypes import Array
from .._core.events import DAMAGED, EVICTED
from .blocks import EVIDENCE, groups
from .files import private, sync_directory, write_durably
from .folder import Folder
from .index import Connection, scalar

# In place of a segment's id: there are no bytes, or there was no room for them.
NO_SEGMENT, NO_ROOM = 0, -1
FILE_PATTERN = "[0-9]" * 16 + ".seg"
_BACKGROUND_BYTES = 1 << 20
_MOST_OPEN_FILES = 16
# Of one rank. A job that fails at every step must not make a file for each.
_MOST_STEPS_APART = 64


class Owner(NamedTuple):
    """What shares a segment. Only evidence has a `run`, and only a trap's has a `step`."""

    priority: int
    run: int | None = None
    step: int | None = None


def owners(db: Connection, records: Array, is_from_trap: Array) -> dict[Owner, Array]:
    """The positions of the records that have a payload, by the owner of their segment."""
    has_bytes = records["size"] > 0
    is_evidence = has_bytes & (records["priority"] == EVIDENCE)
    found = {
        Owner(priority): rows
        for priority, rows in groups(records["priority"], has_bytes & ~is_evidence)
    }
    for run, rows in groups(records["run"], is_evidence):
        query = "SELECT step FROM segments WHERE run = ? AND step NOT NULL"
        steps = {step for (step,) in db.execute(query, (run,))}
        others = [rows[~is_from_trap[rows]]]
        for step, among in groups(records["step"][rows], is_from_trap[rows]):
            if step in steps or len(steps) < _MOST_STEPS_APART:
                steps.add(step)
                found[Owner(EVIDENCE, run, step)] = rows[among]
            else:
                others.append(rows[among])
        if any(map(len, others)):
            found[Owner(EVIDENCE, run)] = np.sort(np.concatenate(others))
    return dict(sorted(found.items(), key=lambda item: item[1][0]))


def path_of(directory: Path, segment: int) -> Path:
    return directory / f"{segment:016d}.seg"


def tidy(db: Connection, directory: Path) -> None:
    """Removes whatever bytes the index does not point at."""
    sizes = dict(db.execute("SELECT id, size FROM segments"))
    for path in directory.glob(FILE_PATTERN):
        size = sizes.get(int(path.stem))
        if size is None:
            path.unlink()
        elif path.stat().st_size > size:
            os.truncate(path, size)


class SegmentWriter:
    def __init__(self, db: Connection, directory: Path, full_bytes: int, durable: bool) -> None:
        self._db = db
        self._directory = directory
        self._full_bytes = full_bytes
        self._durable = durable

    @contextmanager
    def appending(
        self, records: Array, owned: Mapping[Owner, Array], payloads: Sequence[Bytes]
    ) -> Iterator[None]:
        """Tells each record where its payload goes. The bytes are durable when the block ends.

        Many bytes are written by another thread meanwhile: checksums and statistics take about
        as long as a fast disk does.
        """
        pieces = [
            (segment, start, [payloads[row] for row in rows])
            for segment, start, rows in self._place(records, owned)
        ]

        def write() -> None:
            for piece in pieces:
                self._write(*piece)

        with _meanwhile(write, records["size"].sum() >= _BACKGROUND_BYTES):
            records["crc"] = list(map(crc32, payloads))
            yield

    def _place(
        self, records: Array, owned: Mapping[Owner, Array]
    ) -> Iterator[tuple[int, int, list[int]]]:
        """Each segment to append to, with its size so far and the rows that go there."""
        for owner, wanted in owned.items():
            rows = wanted[records["segment"][wanted] != NO_ROOM]
            while rows.size:
                segment, start = self._unfinished(owner) or (int(records["id"][rows[0]]), 0)
                ends = start + np.cumsum(records["size"][rows])
                count = int(ends.searchsorted(self._full_bytes)) + 1
                now, rows, ends = rows[:count], rows[count:], ends[:count]
                records["segment"][now] = segment
                records["offset"][now] = ends - records["size"][now]
                self._db.execute(
                    "INSERT OR REPLACE INTO segments (id, last_id, size, priority, run, step)"
                    " VALUES (?, ?, ?, ?, ?, ?)",
                    (segment, int(records["id"][now[-1]]), int(ends[-1]), *owner),
                )
                yield segment, start, now.tolist()

    def _unfinished(self, owner: Owner) -> tuple[int, int] | None:
        newest = """SELECT id, size FROM segments WHERE priority = ? AND run IS ? AND step IS ?
            ORDER BY id DESC LIMIT 1"""
        for segment, size in self._db.execute(newest, owner).fetchall():
            path = path_of(self._directory, segment)
            # Appending to a file that someone has cut short would misplace the new values too.
            if size < self._full_bytes and path.exists() and path.stat().st_size == size:
                return segment, size
        return None

    def _write(self, segment: int, start: int, payloads: Sequence[Bytes]) -> None:
        path = path_of(self._directory, segment)
        with open(path, "r+b" if start else "wb", buffering=1 << 18, opener=private) as file:
            file.seek(start)
            if self._durable:
                write_durably(file, payloads)
            else:
                file.writelines(payloads)
        if self._durable and not start:
            sync_directory(self._directory)


@contextmanager
def _meanwhile(work: Callable[[], None], threaded: bool) -> Iterator[None]:
    with ThreadPoolExecutor(1, "dbgstream-segments") as pool:
        finish = work
        if threaded:
            with suppress(RuntimeError):  # no thread starts once the interpreter is exiting
                finish = pool.submit(work).result
        yield
        finish()


class _Opened(NamedTuple):
    file: BinaryIO | None
    size: int = 0
    problem: str = ""  # why there is no file


class SegmentReader:
    """Keeps the last few files open: consecutive values nearly always share one.

    It serves one query, whose payloads were all written before it began.
    """

    def __init__(self) -> None:
        self._opened: dict[tuple[Folder, int], _Opened] = {}

    def problem(self, folder: Folder, segment: int, offset: int, size: int) -> str:
        """Why a payload is missing, as far as can be told without reading it. Else empty."""
        if not size:
            return ""
        opened = self._opened.get((folder, segment)) or self._open(folder, segment)
        if opened.file and offset + size > opened.size:
            return _damaged(folder, segment, "the file is cut short")
        return opened.problem

    def read(self, folder: Folder, segment: int, offset: int, size: int, crc: int) -> bytes | str:
        """The payload, or why it is missing."""
        problem = self.problem(folder, segment, offset, size)
        if problem or not size:
            return problem or b""
        file = self._opened[folder, segment].file
        assert file
        try:
            file.seek(offset)
            data = file.read(size)
        except OSError as error:
            return _damaged(folder, segment, error.strerror)
        return data if crc32(data) == crc else _damaged(folder, segment, "wrong checksum")

    def _open(self, folder: Folder, segment: int) -> _Opened:
        if len(self._opened) >= _MOST_OPEN_FILES:
            self.close()
        try:
            file = path_of(folder.path, segment).open("rb")
            opened = _Opened(file, os.fstat(file.fileno()).st_size)
        except OSError as error:
            query = "SELECT 1 FROM segments WHERE id = ?"
            is_listed = folder.read(lambda db: scalar(db, query, segment), fresh=True)
            problem = _damaged(folder, segment, error.strerror) if is_listed else EVICTED
            opened = _Opened(None, problem=problem)
        self._opened[folder, segment] = opened
        return opened

    def close(self) -> None:
        for opened in self._opened.values():
            if opened.file:
                opened.file.close()
        self._opened.clear()


def _damaged(folder: Folder, segment: int, cause: str | None) -> str:
    return f"{DAMAGED}: {path_of(folder.path, segment).name}: {cause}"
