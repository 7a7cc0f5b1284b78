"""Private, durable files."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]

# macOS has no fdatasync.
sync_data = getattr(os, "fdatasync", os.fsync)


def user_path(path: StrPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def private(path: str, flags: int) -> int:
    """An `opener` for files that only their owner can read."""
    return os.open(path, flags, 0o600)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
