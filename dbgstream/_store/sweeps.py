"""A directory of launches, as `dbgstream run` fills it: a folder for each launch and host.

A running launch has the whole cap to itself. Those that have ended share one more, which each new
launch enforces, in the order of a single recording: first the values that are no evidence, and
then all else. No folder is deleted, so each keeps its findings and the count of what it lost.
"""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from .._core.errors import RecordingError
from .._core.limits import GIB, MIB
from .._core.paths import StrPath
from . import eviction, index, locks, schema
from .blocks import NONFINITE, ORDINARY
from .files import real_path
from .folder import Folder
from .index import Connection, scalar
from .recorder import Recorder
from .recording import Recording, folders_of
from .tree import Tree

log = logging.getLogger("dbgstream")

# A folder shrinks no further, which leaves room for the findings of many ranks.
_SMALLEST_BYTES = MIB


def begin_launch(
    root: StrPath, folder: StrPath, run: str, launch: str, max_bytes: int | None = None
) -> None:
    """Makes the recording `folder`, in which `run` means this launch from now on.

    First, the launches below `root` that have ended are brought within `max_bytes` together.
    """
    eviction.check_cap(max_bytes)
    _shrink_ended(real_path(root), launch, max_bytes or eviction.DEFAULT_BYTES)
    with Recorder(folder, max_bytes) as recorder:
        recorder.announce(run, launch)


def launch_folders(root: StrPath) -> list[Path]:
    """The directories that `Recording(root)` can read. It logs those that it cannot."""
    with Recording(root) as recording:
        return folders_of(recording)


@dataclass
class _Ended:
    folder: Folder
    size: int
    started: float = 0.0


def _shrink_ended(root: Path, launch: str, cap: int) -> None:
    ended = _over_the_cap(root, launch, cap)
    before = sum(each.size for each in ended)
    try:
        _shrink(ended, cap)
    except (RecordingError, OSError) as error:  # most likely, another launch is at it too
        log.info("dbgstream: %s", error)
    freed = before - sum(each.size for each in ended)
    if freed > 0:
        log.warning(
            "dbgstream: the earlier launches in %s had grown past %s, so %s of their oldest "
            "tensors were evicted. Move a launch's folder elsewhere to keep it whole",
            *(root, _size_text(cap), _size_text(freed)),
        )


def _over_the_cap(root: Path, launch: str, cap: int) -> list[_Ended]:
    """The folders of ended launches, oldest first. None, if they are surely within the cap."""
    try:
        folders = Tree(root).search().folders
    except RecordingError:  # this is the first
        return []
    ended, elsewhere = [], 0
    for folder in folders:
        try:
            if locks.foreign_mark(folder.path):
                elsewhere += _size(folder.path)
            elif locks.has_ended(folder.path):
                ended.append(_Ended(folder, _size(folder.path)))
        except OSError:  # another user's, or deleted just now
            continue
    if elsewhere > cap:
        log.warning(
            "dbgstream: %s holds %s of launches that are running or were killed on other hosts, "
            "which only those hosts can shrink. Delete the folders that you no longer need",
            *(root, _size_text(elsewhere)),
        )
    if sum(each.size for each in ended) <= cap:
        return []
    for each in ended:
        try:
            each.started = each.folder.read(lambda db: _started(db, launch), fresh=True)
        except RecordingError:  # whoever reads the directory is told
            continue
    return sorted((each for each in ended if each.started), key=lambda each: each.started)


def _started(db: Connection, launch: str) -> float:
    """0 for a folder to leave alone: not made by `run`, not yet written to, or of this launch."""
    if schema.version_of(db) < 2 or not index.last_id(db):
        return 0.0
    (started,) = db.execute(
        "SELECT min(started) FROM launches WHERE launch != ?", [launch]
    ).fetchone()
    return float(started or 0.0)


def _shrink(ended: list[_Ended], cap: int) -> None:
    def excess() -> int:
        return sum(each.size for each in ended) - cap

    # The newest half of the cap is spared at first, so old statistics cannot cost it its values.
    older, recent_bytes = list(ended), 0
    while older and recent_bytes + older[-1].size <= cap // 2:
        recent_bytes += older.pop().size
    for priority in (ORDINARY, NONFINITE):
        for each in older:
            if excess() > 0 and _holds(each.folder, priority):
                with Recorder(each.folder.path) as recorder:
                    recorder.shed(priority, excess())
                each.size = _size(each.folder.path)
    for each in ended:
        if excess() > 0 and each.size > _SMALLEST_BYTES:
            with Recorder(each.folder.path, max(each.size - excess(), _SMALLEST_BYTES)) as recorder:
                recorder.write([])
            each.size = _size(each.folder.path)


def _holds(folder: Folder, priority: int) -> int:
    query = "SELECT 1 FROM segments WHERE priority = ?"
    return folder.read(lambda db: scalar(db, query, priority), fresh=True)


def _size(directory: Path) -> int:
    with os.scandir(directory) as entries:
        return sum(entry.stat().st_size for entry in entries if entry.is_file())


def _size_text(size: int) -> str:
    return f"{size / GIB:.3g} GiB" if size >= GIB else f"{size / MIB:,.1f} MiB"
