"""The index file, and connections to it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from .._core.errors import ProtocolError, RecordingError
from . import schema
from .files import private, sync_directory

Connection = sqlite3.Connection

FILE_NAME = "index.sqlite"
LOG_NAME = FILE_NAME + "-wal"
PAGE_BYTES = 4096


def create(directory: Path) -> None:
    """Made under another name, so that a reader or a crash never meets half a schema."""
    draft = directory / (FILE_NAME + ".new")
    # SQLite gives its log and shared memory files the mode of this one.
    open(draft, "wb", opener=private).close()
    with closing(sqlite3.connect(draft, isolation_level=None)) as db:
        db.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL;")
        schema.upgrade(db)
        db.executescript("PRAGMA journal_mode = WAL")
    draft.rename(directory / FILE_NAME)
    sync_directory(directory)


def connect(directory: Path, options: str, copy_of: Path | None = None) -> Connection:
    """Refuses what is not an index of a known format."""
    uri = f"{(directory / FILE_NAME).as_uri()}?{options}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    try:
        _check_version(db, copy_of or directory)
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


def _check_version(db: Connection, directory: Path) -> None:
    if scalar(db, "PRAGMA application_id") != schema.APPLICATION_ID:
        raise RecordingError(f"{directory / FILE_NAME} is not the index of a dbgstream recording")
    version = schema.version_of(db)
    if not 1 <= version <= schema.VERSION:
        raise RecordingError(
            f"{directory} is a recording of format version {version}, and this dbgstream knows "
            f"only versions 1 to {schema.VERSION}: upgrade dbgstream"
        )


def scalar(db: Connection, query: str, *arguments: object) -> int:
    """The one number that a query gives; 0 for no row and for NULL."""
    row = db.execute(query, arguments).fetchone()
    return int(row[0] or 0) if row else 0


def used_bytes(db: Connection) -> int:
    return (scalar(db, "PRAGMA page_count") - scalar(db, "PRAGMA freelist_count")) * PAGE_BYTES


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


@contextmanager
def reading(directory: Path) -> Iterator[None]:
    with failing_as("read", directory), decoding():
        yield
