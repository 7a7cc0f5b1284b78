"""Writes a recording's values, statistics or vitals in formats that other tools read."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from .._core.errors import InvalidArgument, NotFound, Unsupported
from .._core.paths import StrPath
from .._core.selection import Selection
from .._core.source import Source
from .._core.vitals import Vitals
from . import export_vitals
from .export_job import ExportJob
from .export_tables import write_csv, write_parquet
from .export_values import write_npz, write_safetensors, write_tfdbg
from .files import private, real_path
from .index import failing_as

_WRITERS: dict[str, Callable[[ExportJob, Path], None]] = {
    "npz": write_npz,
    "safetensors": write_safetensors,
    "parquet": write_parquet,
    "csv": write_csv,
    "tfdbg": write_tfdbg,
}
FORMATS = tuple(_WRITERS)
_EVERYTHING = Selection()
_VITALS_WRITERS: dict[str, Callable[[Iterable[Vitals], Path], None]] = {
    "parquet": export_vitals.write_parquet,
    "csv": export_vitals.write_csv,
    "tensorboard": export_vitals.write_tensorboard,
}
# The formats that are directories, and how the names of their own files begin.
_DIRECTORIES = {"tfdbg": "_tfdbg_", "tensorboard": export_vitals.EVENT_FILE}


@dataclass(frozen=True, slots=True)
class Exported:
    """`left_out` counts the matching events that the format could not hold, by reason."""

    path: Path
    format: str
    written: int
    left_out: dict[str, int]


def export(
    source: Source,
    path: StrPath,
    format: str | None = None,
    selection: Selection = _EVERYTHING,
    overwrite: bool = False,
    progress: Callable[[int], None] | None = None,
) -> Exported:
    """Writes the selected events.

    One value is in memory at a time. `path` appears whole or not at all. `progress` is called
    with the number of events done so far.
    """
    target = real_path(path)
    format = _format(path, format, FORMATS)
    job = ExportJob(source, selection, progress)
    with failing_as("write", target):
        _check_target(target, format, overwrite)
        if not list(source.select(replace(selection, values=False, limit=1))):
            raise NotFound("nothing to export: no recorded event matches")
        with _draft_of(target, format, overwrite) as draft:
            _WRITERS[format](job, draft)
            if not job.written:
                raise Unsupported(f"nothing to export as {format}: {listed(job.left_out)}")
    return Exported(target, format, job.written, dict(job.left_out))


def export_series(
    source: Source, path: StrPath, format: str | None, selection: Selection, overwrite: bool = False
) -> Exported:
    """Writes the matching vitals, as `export` does events. `written` counts their values."""
    target = real_path(path)
    format = _format(path, format, tuple(_VITALS_WRITERS))
    written = 0

    def counted() -> Iterator[Vitals]:
        nonlocal written
        for series in export_vitals.chosen_series(source, selection):
            written += len(series)
            yield series

    with failing_as("write", target):
        _check_target(target, format, overwrite)
        with _draft_of(target, format, overwrite) as draft:
            _VITALS_WRITERS[format](counted(), draft)
            if not written:
                raise NotFound("nothing to export: no recorded vitals match")
    return Exported(target, format, written, {})


def _format(path: StrPath, format: str | None, choices: tuple[str, ...]) -> str:
    format = format or Path(path).suffix.lower().removeprefix(".")
    if format not in choices:
        problem = f"unknown format {format!r}" if format else f"{Path(path).name} has no suffix"
        raise InvalidArgument(f"{problem}: choose a format among {', '.join(choices)}")
    return format


def listed(reasons: Counter[str]) -> str:
    return "; ".join(f"{count:,} left out: {reason}" for reason, count in reasons.most_common(5))


def _check_target(target: Path, format: str, overwrite: bool) -> None:
    is_dump = format in _DIRECTORIES
    if not target.exists() or (is_dump and target.is_dir() and not any(target.iterdir())):
        return
    if not (target.is_dir() if is_dump else target.is_file()):
        raise InvalidArgument(f"{target} is not a {'directory' if is_dump else 'regular file'}")
    if not overwrite:
        raise InvalidArgument(f"{target} exists: choose another path, or overwrite it")
    for found in target.rglob("*") if is_dump else ():
        parts = found.relative_to(target).parts
        if not found.is_dir() and not any(part.startswith(_DIRECTORIES[format]) for part in parts):
            raise InvalidArgument(
                f"{target} is not replaced: {found} is no part of a {format} dump"
            )


@contextmanager
def _draft_of(target: Path, format: str, overwrite: bool) -> Iterator[Path]:
    """An empty, private file or directory that takes the place of `target` on success."""
    is_dump = format in _DIRECTORIES
    target.parent.mkdir(0o700, parents=True, exist_ok=True)
    workshop = Path(tempfile.mkdtemp(prefix=".dbgstream-export-", dir=target.parent))
    draft = workshop / "draft"
    try:
        if is_dump:
            draft.mkdir(0o700)
        else:
            open(draft, "xb", opener=private).close()
        yield draft
        _check_target(target, format, overwrite)  # again, because an export can take hours
        if not is_dump:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        elif target.exists():
            target.rename(workshop / "replaced")
        draft.replace(target)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
