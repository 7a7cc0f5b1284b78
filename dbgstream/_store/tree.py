"""Finds the folders of a recording: its directory, and those up to two levels below."""

import os
from pathlib import Path
from typing import NamedTuple

from .._core.errors import RecordingError
from . import index, locks
from .folder import Folder

_LEVELS = 2


class Found(NamedTuple):
    folders: list[Folder]
    problems: list[str]  # why some directories that should hold an index cannot be read


class Tree:
    """Remembers its folders from one search to the next, for what they cache."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._known: dict[str, Folder] = {}

    def search(self) -> Found:
        """Raises if there is no folder at all."""
        found = Found([], [])
        with index.failing_as("read", self.root):
            if self.root.is_dir():
                self._visit(str(self.root), _LEVELS, found)
            if not found.folders:
                raise RecordingError(f"there is no recording in {self.root}: {self._why(found)}")
        self._known = {str(folder.path): folder for folder in found.folders}
        return found

    def _visit(self, path: str, levels: int, found: Found) -> None:
        is_root = levels == _LEVELS
        if not is_root and path in self._known:
            found.folders.append(self._known[path])
            return
        with os.scandir(path) as listing:
            entries = {entry.name: entry for entry in listing}
        if index.FILE_NAME in entries:
            found.folders.append(self._known.get(path) or Folder(Path(path)))
            if not is_root:
                return
        elif any(map(_is_ours, entries)):
            found.problems.append(
                f"{path} has no {index.FILE_NAME}: it was deleted, or its launch is just starting "
                "or died as it began"
            )
        elif not entries and levels == _LEVELS - 1:
            found.problems.append(f"{path} is empty: its launch is just starting, or never began")
        for name, entry in sorted(entries.items()):
            try:
                if levels and not name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    self._visit(entry.path, levels - 1, found)
            except FileNotFoundError:  # deleted just now
                continue
            except OSError as error:
                found.problems.append(f"cannot read {entry.path}: {error.strerror}")

    def _why(self, found: Found) -> str:
        if not self.root.exists():
            return "no such directory"
        if not self.root.is_dir():
            return "it is a file, and a recording is a directory"
        if any(self.root.glob("_tfdbg_*")):
            return "it is a tfdbg dump, which `dbgstream import` turns into one"
        return "; ".join([f"it has no {index.FILE_NAME}", *found.problems[:3]])


def _is_ours(name: str) -> bool:
    return name == locks.LOCK_NAME or name.startswith(index.FILE_NAME) or name.endswith(".seg")
