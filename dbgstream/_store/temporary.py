"""Recordings that last only as long as their listener."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import private
from .locks import LOCK_NAME, foreign_mark
from .recorder import Recorder

_PREFIX = "dbgstream-history-"
# Holds the directory's name, so that a copy that someone has rescued is not taken for it.
_MARK = "temporary"


@contextmanager
def temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as directory:
        yield Path(directory)


def mark_lifetime(recorder: Recorder, durable: bool) -> None:
    """Done under the recorder's lock, so a listener that is just starting is left alone."""
    mark = recorder.directory / _MARK
    if not durable:
        with suppress(OSError), open(mark, "w", opener=private) as file:
            file.write(recorder.directory.name)
    elif _is_marked(recorder.directory):
        mark.unlink()


def _is_marked(directory: Path) -> bool:
    with suppress(OSError):
        name = os.fsencode(directory.name)
        return name.startswith(_PREFIX.encode()) and (directory / _MARK).read_bytes() == name
    return False


def remove_abandoned() -> None:
    """A listener that was killed leaves its history behind, with nobody holding the lock."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_ours = directory.lstat().st_uid == os.getuid() and _is_marked(directory)
            if is_ours and not foreign_mark(directory):
                with open(directory / LOCK_NAME, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(directory)
