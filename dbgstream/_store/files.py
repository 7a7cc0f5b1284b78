"""Private, durable files."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from .._core.arrays import Bytes
from .._core.limits import MIB
from .._core.paths import StrPath, user_path

# macOS has no fdatasync.
sync_data = getattr(os, "fdatasync", os.fsync)
_STRIDE_BYTES = 2 * MIB


def real_path(path: StrPath) -> Path:
    return Path(os.path.realpath(user_path(path)))


def private(path: str, flags: int) -> int:
    """An `opener` for files that only their owner can read."""
    return os.open(path, flags, 0o600)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(file: BinaryIO, pieces: Sequence[Bytes]) -> None:
    """Linux would leave the disk idle until the sync, so it is set to work after each stride."""
    size = sum(map(len, pieces))
    if sys.platform == "linux" and size > _STRIDE_BYTES:
        with suppress(OSError):  # it only saves time: if room is short, the write says so
            os.posix_fallocate(file.fileno(), file.tell(), size)
        waiting = 0
        for piece in pieces:
            for start in range(0, len(piece), _STRIDE_BYTES):
                waiting += file.write(memoryview(piece)[start : start + _STRIDE_BYTES])
                if waiting >= _STRIDE_BYTES:
                    # This starts writing dirty pages, and frees written ones for the job's use.
                    os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)
                    waiting = 0
    else:
        file.writelines(pieces)
    file.flush()
    sync_data(file.fileno())
