"""The tables of the index, as the steps that lead from nothing to the current format.

- A new index takes every step and an old one the rest, so the two end up the same.
- A released step never changes. A new format is a new step, and a section in docs/format.md.
- The steps run in one transaction with the version number, so a kill leaves either format whole.
- No step rewrites blocks or segments: an upgrade takes milliseconds, whatever the size.
"""

import sqlite3

APPLICATION_ID = int.from_bytes(b"dbgs")

_VERSION_1 = f"""
PRAGMA application_id = {APPLICATION_ID};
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
"""

_RUN_COLUMNS_1 = """
    id, run, rank, started, first_id, last_id, first_step, last_step, nan_step,
    events, dropped, evicted_values, evicted_events
"""

# SQLite cannot change a table's unique key, so `runs` is copied.
_VERSION_2 = f"""
ALTER TABLE runs RENAME TO runs_1;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL, rank INTEGER NOT NULL, started REAL NOT NULL,
    first_id INTEGER, last_id INTEGER, first_step INTEGER, last_step INTEGER, nan_step INTEGER,
    events INTEGER NOT NULL DEFAULT 0, dropped INTEGER NOT NULL DEFAULT 0,
    evicted_values INTEGER NOT NULL DEFAULT 0, evicted_events INTEGER NOT NULL DEFAULT 0,
    launch TEXT NOT NULL DEFAULT '',
    UNIQUE (run, launch, rank)
);
INSERT INTO runs ({_RUN_COLUMNS_1}) SELECT {_RUN_COLUMNS_1} FROM runs_1;
DROP TABLE runs_1;
CREATE TABLE launches (
    run TEXT NOT NULL, launch TEXT NOT NULL, started REAL NOT NULL, PRIMARY KEY (run, launch)
) WITHOUT ROWID;

ALTER TABLE publishers ADD COLUMN run INTEGER;
ALTER TABLE publishers ADD COLUMN dropped INTEGER NOT NULL DEFAULT 0;
ALTER TABLE publishers ADD COLUMN lost INTEGER NOT NULL DEFAULT 0;
ALTER TABLE names ADD COLUMN unavailable TEXT NOT NULL DEFAULT '';
ALTER TABLE segments ADD COLUMN run INTEGER;
ALTER TABLE segments ADD COLUMN step INTEGER;
CREATE INDEX coverage_by_publisher ON notes (publisher) WHERE kind = 'coverage';

ALTER TABLE notes ADD COLUMN request TEXT;

CREATE TABLE series (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL, publisher TEXT NOT NULL, metric TEXT NOT NULL,
    has_start INTEGER NOT NULL DEFAULT 0, names TEXT NOT NULL DEFAULT '[]',
    UNIQUE (run, publisher, metric)
);
CREATE TABLE series_chunks (
    id INTEGER PRIMARY KEY, series INTEGER NOT NULL, level INTEGER NOT NULL,
    rolled INTEGER NOT NULL, first_step INTEGER NOT NULL, last_step INTEGER NOT NULL,
    points INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX chunks_by_step ON series_chunks (series, level, rolled, first_step, last_step, points);
"""

_STEPS = (_VERSION_1, _VERSION_2)
VERSION = len(_STEPS)


def version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection) -> None:
    """Brings an index to the current format. Only its writer may."""
    steps = "".join(_STEPS[version_of(db) :])
    if steps:
        with db:
            db.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {VERSION};")
