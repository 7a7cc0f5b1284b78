"""One writer to a directory, also on a file system that several hosts share.

`flock` tells the writers of one host apart, but may be local to that host. So a writer also
leaves an empty file named after its host, and only then looks for those of other hosts: of two
that start at once, at least one sees the other. A writer that is killed leaves its mark behind.
Its own host knows from the free lock that it is dead. No other host can know.
"""

import fcntl
import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from .._core.errors import RecordingError
from .files import private

LOCK_NAME = "writer.lock"
_MARK_PREFIX = "writer@"


def _own_mark() -> str:
    """The machine's id tells apart hosts of one name. It is confidential, hence the hash."""
    machine = b""
    with suppress(OSError):
        machine = Path("/etc/machine-id").read_bytes()
    host = quote(os.fsencode(socket.gethostname()), safe="")[:200]
    return f"{_MARK_PREFIX}{host}@{hashlib.sha256(b'dbgstream' + machine).hexdigest()[:8]}.lock"


def _marks(directory: Path) -> list[str]:
    return [name for name in os.listdir(directory) if name.startswith(_MARK_PREFIX)]


def is_written_here(directory: Path) -> bool:
    """Whether a writer on this host has the directory open, or had when it was killed."""
    return (directory / _own_mark()).exists()


def foreign_mark(directory: Path) -> Path | None:
    """The mark of a writer on another host, which may be alive."""
    own = _own_mark()
    return next((directory / mark for mark in _marks(directory) if mark != own), None)


def has_ended(directory: Path) -> bool:
    """Whether it is certain that no writer has the directory open."""
    if foreign_mark(directory):
        return False
    if not is_written_here(directory):
        return True
    try:
        with _flocked(directory):
            return True
    except RecordingError:
        return False


@contextmanager
def writing(directory: Path) -> Iterator[int]:
    """Keeps every other writer out, or raises. Gives the descriptor of the lock file."""
    # Looking first names the host even where `flock` does reach across hosts.
    _refuse_other_hosts(directory)
    with ExitStack() as stack:
        lock = stack.enter_context(_flocked(directory))
        mark = directory / _own_mark()
        open(mark, "wb", opener=private).close()
        stack.callback(_remove, mark)
        _refuse_other_hosts(directory)
        yield lock


def _remove(mark: Path) -> None:
    with suppress(OSError):  # it is then as after a kill
        mark.unlink()


def _refuse_other_hosts(directory: Path) -> None:
    mark = foreign_mark(directory)
    if mark:
        host = mark.name.split("@")[1]
        raise RecordingError(
            f"another writer, on the host {host}, is recording in {directory}, and hosts cannot "
            "share one: give each host a subdirectory of its own, as `dbgstream run` does, and "
            f"read them as one. If that writer is dead, delete {mark}"
        )


@contextmanager
def _flocked(directory: Path) -> Iterator[int]:
    with ExitStack() as stack:
        lock = private(str(directory / LOCK_NAME), os.O_RDWR | os.O_CREAT)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RecordingError(
                f"another writer is recording in {directory}: stop it, or choose another directory"
            ) from None
        # Closing alone would leave the lock with any child forked meanwhile.
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield lock
