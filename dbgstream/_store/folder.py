"""Reading one index without ever disturbing its writer.

SQLite's readers and its writer coordinate through shared memory, which works only on one host.
A reader elsewhere would take the log for abandoned, and rebuild that memory under the writer. So:

| The index | Is read |
|---|---|
| Has a writer on this host | In place, as SQLite intends |
| Otherwise, with an empty log | In place, with no locks or writes; again if it changed meanwhile |
| Otherwise | From a private copy of the index and its log |

No connection outlives one `read`, so hundreds of folders hold no file open, and no transaction
stays open to make the writer's log grow.
"""

import os
import shutil
import sqlite3
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from .._core.errors import RecordingError
from . import index, locks, schema
from .index import Connection

T = TypeVar("T")

_ATTEMPTS = 10
_LOG_HEADER_BYTES = 32
# Some file systems keep times in whole seconds, so a younger file can change and look the same.
_SETTLED_SECONDS = 2
# Level 0 covers every step. Each subquery is one look into an index, however long the run.
_CHUNKS = "series_chunks WHERE series = series.id AND level = 0 AND rolled = kinds.column1"
_VITALS_STEPS = f"""
    SELECT run, min((SELECT min(first_step) FROM {_CHUNKS})) AS first,
        max((SELECT last_step FROM {_CHUNKS} ORDER BY first_step DESC LIMIT 1))
    FROM series, (VALUES (0), (1)) AS kinds GROUP BY run HAVING first IS NOT NULL
"""


class Rank(NamedTuple):
    """A row of `runs`. Each launch that `run` began also has one with the `id` 0."""

    run: str
    launch: str
    started: float
    id: int = 0
    rank: int = 0
    first_id: int | None = None
    last_id: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    events: int = 0
    dropped: int = 0
    evicted_values: int = 0
    evicted_events: int = 0
    vitals_steps: tuple[int, ...] = ()  # the first and the last; not a column


class _State(NamedTuple):
    """What the index and its log look like from outside."""

    inode: int
    size: int
    modified: float
    log_header: bytes = b""  # changes whenever the log starts over
    log_size: int = 0
    log_modified: float = 0.0

    @property
    def is_settled(self) -> bool:
        return time.time() - max(self.modified, self.log_modified) > _SETTLED_SECONDS


class _Copy:
    """A temporary directory that lasts as long as someone refers to this."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="dbgstream-index-"))
        self.valid_for: _State | None = None
        weakref.finalize(self, _remove_copy, self.path, os.getpid())


def _remove_copy(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # not at the exit of a forked child
        shutil.rmtree(path, ignore_errors=True)


class Folder:
    """A directory that holds an index. Any thread may read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index_path = str(path / index.FILE_NAME)
        self._log_path = str(path / index.LOG_NAME)
        self._copy: _Copy | None = None
        self._known_ranks: tuple[_State, list[Rank]] | None = None

    def ranks(self) -> list[Rank]:
        """Every query starts here. For a folder at rest, that costs two system calls."""
        with index.failing_as("read", self.path):
            state = self._state()
        known = self._known_ranks
        if known and known[0] == state:
            return known[1]
        is_at_rest = state.is_settled and not state.log_size
        ranks = self.read(_read_ranks, fresh=True)
        self._known_ranks = (state, ranks) if is_at_rest else None
        return ranks

    def read(self, query: Callable[[Connection], T], fresh: bool = False) -> T:
        """Runs `query` in a transaction, and perhaps more than once.

        Unless it must be `fresh`, it may see the index as `ranks` last did.
        """
        with index.failing_as("read", self.path):
            copy = self._copy
            if copy and not fresh:
                return self._run(query, index.connect(copy.path, "immutable=1", self.path))
            if locks.is_written_here(self.path):
                db = None
                # After a kill this makes files, which a full or read-only disk refuses.
                with suppress(sqlite3.OperationalError):
                    db = index.connect(self.path, "mode=ro")
                if db:
                    self._copy = None
                    return self._run(query, db)
            return self._read_without_locks(query)

    def _read_without_locks(self, query: Callable[[Connection], T]) -> T:
        for _ in range(_ATTEMPTS):
            state = self._state()
            if state.log_size:
                copy = self._copy
                if copy is None or copy.valid_for != state:
                    copy = self._make_copy(state)
                if copy:
                    self._copy = copy
                    return self._run(query, index.connect(copy.path, "immutable=1", self.path))
                continue
            self._copy = None
            try:
                result = self._run(query, index.connect(self.path, "immutable=1"))
            except (sqlite3.Error, RecordingError):
                if self._state() == state:
                    raise
            else:
                if self._state() == state:
                    return result
        raise RecordingError(
            f"cannot read {self.path} now: a writer on another host, or of an older dbgstream, "
            "changes its index faster than it can be copied. Read it on that host, or once the "
            "job has ended"
        )

    def _make_copy(self, state: _State) -> _Copy | None:
        """None if the log started over meanwhile.

        Until it does, the writer changes only those pages of the index that are in the log. So
        the log, copied second, repairs whatever the first copy caught half written.
        """
        copy = _Copy()
        if state.is_settled:
            copy.valid_for = state
        try:
            shutil.copyfile(self._index_path, copy.path / index.FILE_NAME)
            shutil.copyfile(self._log_path, copy.path / index.LOG_NAME)
        except FileNotFoundError:  # the writer has closed
            return None
        except OSError as error:
            raise RecordingError(
                f"cannot read {self.path}: copying its index to {copy.path.parent} (set by "
                f"TMPDIR) failed: {error.strerror}"
            ) from error
        if self._state().log_header != state.log_header:
            return None
        with closing(index.connect(copy.path, "mode=rw", self.path)) as db:
            db.executescript("PRAGMA synchronous = OFF; PRAGMA wal_checkpoint(TRUNCATE);")
        return copy

    def _state(self) -> _State:
        # Never opened here: closing it would drop the locks of a writer in this process.
        main = os.stat(self._index_path)
        state = _State(main.st_ino, main.st_size, main.st_mtime)
        with suppress(FileNotFoundError), open(self._log_path, "rb", buffering=0) as file:
            header, log = file.read(_LOG_HEADER_BYTES), os.fstat(file.fileno())
            return state._replace(
                log_header=header, log_size=log.st_size, log_modified=log.st_mtime
            )
        return state

    @staticmethod
    def _run(query: Callable[[Connection], T], db: Connection) -> T:
        with closing(db), index.decoding(), index.transaction(db):
            return query(db)


def _read_ranks(db: Connection) -> list[Rank]:
    """Format 1 has no launches."""
    launch, announced, uncounted, vitals = "''", [], {}, {}
    if schema.version_of(db) > 1:
        launch = "launch"
        announced = [Rank(*row) for row in db.execute("SELECT run, launch, started FROM launches")]
        uncounted = dict(
            db.execute(
                "SELECT run, sum(lost - dropped) FROM publishers WHERE lost > dropped GROUP BY run"
            )
        )
        vitals = {row[0]: row[1:] for row in db.execute(_VITALS_STEPS)}
    query = f"SELECT run, {launch}, {', '.join(Rank._fields[2:-1])} FROM runs ORDER BY id"
    ranks = [Rank(*row) for row in db.execute(query)]
    ranks = [rank._replace(vitals_steps=vitals.get(rank.id, ())) for rank in ranks]
    # A job may go by another name or id than it was started with. Then only that one counts.
    launches = {(rank.run, rank.launch) for rank in ranks}
    ranks += [rank for rank in announced if not launches or (rank.run, rank.launch) in launches]
    return [
        rank._replace(started=float(rank.started), dropped=rank.dropped + uncounted.get(rank.id, 0))
        for rank in ranks
    ]
