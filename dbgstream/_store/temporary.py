"""Recordings that last only as long as their listener."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import index
from .recorder import LOCK_NAME

_PREFIX = "dbgstream-history-"


@contextmanager
def temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as directory:
        yield Path(directory)


def remove_abandoned() -> None:
    """A listener that was killed leaves its history behind, with nobody holding the lock."""
    # The index is made under the lock, so a listener that is just starting is not mistaken.
    for found in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{index.FILE_NAME}"):
        with suppress(OSError):
            if found.parent.lstat().st_uid == os.getuid():
                with open(found.parent / LOCK_NAME, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(found.parent)
