"""The index file: its schema, its version, and connections to it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from .._core.errors import ProtocolError, RecordingError
from .files import private, sync_directory

Connection = sqlite3.Connection

FILE_NAME = "index.sqlite"
LOG_NAME = FILE_NAME + "-wal"
VERSION = 1
APPLICATION_ID = int.from_bytes(b"dbgs")
PAGE_BYTES = 4096

_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE settings (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL, rank INTEGER NOT NULL, started REAL NOT NULL,
    first_id INTEGER, last_id INTEGER, first_step INTEGER, last_step INTEGER, nan_step INTEGER,
    events INTEGER NOT NULL DEFAULT 0, dropped INTEGER NOT NULL DEFAULT 0,
    evicted_values INTEGER NOT NULL DEFAULT 0, evicted_events INTEGER NOT NULL DEFAULT 0,
    UNIQUE (run, rank)
);
CREATE TABLE publishers (
    id INTEGER PRIMARY KEY AUTOINCREMENT, publisher TEXT NOT NULL UNIQUE,
    last_seq INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE names (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, run INTEGER NOT NULL,
    slot INTEGER NOT NULL, op TEXT NOT NULL, device TEXT NOT NULL, dtype TEXT NOT NULL,
    shape TEXT, kind TEXT NOT NULL DEFAULT '', inputs TEXT NOT NULL DEFAULT '[]',
    UNIQUE (name, run, slot, op)
);
CREATE TABLE segments (
    id INTEGER PRIMARY KEY, last_id INTEGER NOT NULL, priority INTEGER NOT NULL,
    size INTEGER NOT NULL
);
CREATE TABLE blocks (
    id INTEGER PRIMARY KEY, last_id INTEGER NOT NULL, events INTEGER NOT NULL,
    first_step INTEGER NOT NULL, last_step INTEGER NOT NULL, nonfinite INTEGER NOT NULL,
    priority INTEGER NOT NULL, thinned INTEGER NOT NULL,
    varying BLOB NOT NULL, template BLOB NOT NULL, names BLOB NOT NULL, layouts TEXT NOT NULL,
    records BLOB NOT NULL
);
CREATE TABLE notes (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL, publisher INTEGER NOT NULL, kind TEXT NOT NULL,
    step INTEGER NOT NULL, seq INTEGER NOT NULL, wall_time REAL, priority INTEGER NOT NULL,
    segment INTEGER NOT NULL, offset INTEGER NOT NULL, size INTEGER NOT NULL, crc INTEGER NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX notes_by_kind ON notes (kind, step);
COMMIT;
PRAGMA journal_mode = WAL;
"""


def create(directory: Path) -> None:
    """Made under another name, so that a reader or a crash never meets half a schema."""
    draft = directory / (FILE_NAME + ".new")
    # SQLite gives its log and shared memory files the mode of this one.
    open(draft, "wb", opener=private).close()
    with closing(sqlite3.connect(draft, isolation_level=None)) as db:
        db.executescript(_SCHEMA)
    draft.rename(directory / FILE_NAME)
    sync_directory(directory)


def connect(directory: Path, options: str) -> Connection:
    uri = f"{(directory / FILE_NAME).as_uri()}?{options}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    try:
        _check_version(db, directory)
    except BaseException:
        db.close()
        raise
    return db


def tune_writer(db: Connection, log_bytes: int) -> None:
    # The short timeout is all that a reader, even a frozen one, can delay a checkpoint.
    db.executescript(f"""
        PRAGMA busy_timeout = 100;
        PRAGMA secure_delete = OFF;
        PRAGMA wal_autocheckpoint = {log_bytes // 2 // PAGE_BYTES};
        PRAGMA journal_size_limit = {log_bytes};
    """)


def connect_to_read(directory: Path) -> Connection:
    try:
        return connect(directory, "mode=ro")
    except sqlite3.OperationalError:
        # Reading in WAL mode makes files, which a full or read-only disk refuses. With nothing
        # in the log, the main file is the whole index.
        log = directory / LOG_NAME
        if os.path.exists(log) and log.stat().st_size:
            raise
        return connect(directory, "immutable=1")


def _check_version(db: Connection, directory: Path) -> None:
    if scalar(db, "PRAGMA application_id") != APPLICATION_ID:
        raise RecordingError(f"{directory / FILE_NAME} is not the index of a dbgstream recording")
    version = scalar(db, "PRAGMA user_version")
    if version != VERSION:
        raise RecordingError(
            f"{directory} is a recording of format version {version}, and this dbgstream knows "
            f"only version {VERSION}: upgrade dbgstream"
        )


def scalar(db: Connection, query: str, *arguments: object) -> int:
    """The one number that a query gives; 0 for no row and for NULL."""
    row = db.execute(query, arguments).fetchone()
    return int(row[0] or 0) if row else 0


def last_id(db: Connection) -> int:
    """Of the newest event or note ever written."""
    return scalar(db, "SELECT max(last_id) FROM runs")


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN")
        yield


@contextmanager
def decoding() -> Iterator[None]:
    """SQLite checks its own structure, but not what the rows hold."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, ProtocolError) as error:
        raise sqlite3.DatabaseError(f"{FILE_NAME} is damaged ({error!r})") from error


@contextmanager
def failing_as(action: str, directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise RecordingError(f"cannot {action} {directory}: {cause}") from error
