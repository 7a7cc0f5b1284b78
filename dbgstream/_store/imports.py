"""Adds tfdbg dump directories, .npy and .npz files to a recording."""

import json
import math
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from .._core import arrays, dtypes
from .._core.dtypes import Array
from .._core.errors import Error, InvalidArgument, NotFound, Unsupported
from .._core.events import IDENTITY, Item, Name, Note, TensorEvent, check_index, check_text
from .._core.limits import MIB
from .._core.paths import StrPath
from .._core.request_ids import request_id
from .._wire.tfdbg.dump import read_dump
from .._wire.tfdbg.metadata import text_field, whole_number
from .export import listed
from .files import real_path
from .index import failing_as
from .npy import arrays_in_file, arrays_in_stream, storable
from .recorder import Recorder
from .recording import Recording

_BATCH_BYTES = 16 * MIB
_ITEM_BYTES = 4096  # so that a batch of tiny tensors is bounded too
_DEVICE = "_tfdbg_device_"


@dataclass(frozen=True, slots=True)
class Imported:
    """`evicted` counts the values, old or new, that the recording's cap took meanwhile."""

    run: str
    events: int
    evicted: int
    left_out: dict[str, int]


def import_files(
    paths: Sequence[StrPath],
    directory: StrPath,
    *,
    run: str | None = None,
    rank: int = 0,
    step: int | None = None,
    max_bytes: int | None = None,
    progress: Callable[[int], None] | None = None,
) -> Imported:
    """Appends to the recording in `directory`. A directory among `paths` is searched.

    A path that cannot be read stops the import before it has written anything. A bad part of
    a directory or an archive is left out and counted. `progress` gets the events done so far.
    """
    if not paths:
        raise InvalidArgument("there is nothing to import: name at least one path")
    sources = [real_path(path) for path in paths]
    run = _stem(sources[0], paths[0]) if run is None else run
    check_text("run", run)
    filing = _Filing(run, check_index("rank", rank), step)
    left_out: Counter[str] = Counter()
    with failing_as("import into", real_path(directory)):
        streams = [_open(*pair, left_out) for pair in zip(sources, paths, strict=True)]
        batches = _batched(map(filing.relabelled, chain.from_iterable(streams)))
        first = next(batches, None)
        if first is None:
            raise Unsupported(f"nothing to import: {listed(left_out) or 'there are no tensors'}")
        count = 0
        with Recorder(directory, max_bytes) as recorder, Recording(directory) as recording:
            before = _evictions(recording)
            for batch in chain([first], batches):
                recorder.write(batch)
                count += sum(isinstance(item, TensorEvent) for item in batch)
                if progress:
                    progress(count)
            return Imported(run, count, _evictions(recording) - before, dict(left_out))


def _evictions(recording: Recording) -> int:
    return sum(run.evicted_values + run.evicted_events for run in recording.runs())


def _stem(path: Path, typed: StrPath) -> str:
    # As typed, since a link's target may be called anything.
    return _text(path.name if path.is_dir() else Path(typed).stem)


def _text(file_name: str) -> str:
    return file_name.encode(errors="replace").decode()


class _Filing:
    """Files items under the run that was asked for. Our own exports say where theirs came from."""

    def __init__(self, run: str, rank: int, step: int | None) -> None:
        self._run = run
        self._rank = rank
        self._step = None if step is None else check_index("step", step, bits=63)
        self._first_origin = ""

    def relabelled(self, item: Item) -> Item:
        self._first_origin = self._first_origin or item.run
        run = self._run if item.run in ("", self._first_origin) else f"{self._run}/{item.run}"
        rank = self._rank or item.rank
        if isinstance(item, Name):
            return replace(item, run=run, rank=rank)
        step = item.step if self._step is None else self._step
        if isinstance(item, Note):
            return replace(item, run=run, rank=rank, step=step)
        item.run, item.rank, item.step = run, rank, step
        return item


def _batched(items: Iterator[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += _ITEM_BYTES
        if isinstance(item, TensorEvent) and item.value is not None:
            size += arrays.stored_size(item.value)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _open(path: Path, typed: StrPath, left_out: Counter[str]) -> Iterator[Item]:
    """Checks the path now, and reads it later."""
    if not path.exists():
        raise NotFound(f"cannot import {path}: no such file or directory")
    if path.is_dir():
        dumps, files = _search(path, left_out)
        if not dumps and not files:
            raise NotFound(f"cannot import {path}: it holds no tfdbg dump, .npy or .npz file")
        return _read_directory(path, dumps, files, left_out)
    if not path.is_file():
        raise InvalidArgument(f"cannot import {path}: it is not a regular file")
    if Path(typed).suffix.lower() == ".npz":
        _archive(path).close()
        return _read_npz(path, "", left_out)
    if Path(typed).suffix.lower() != ".npy":
        raise Unsupported(f"cannot import {path}: only tfdbg dumps, .npy and .npz files are read")
    with closing(arrays_in_file(path)) as found:
        next(found)
    return _read_npy(path, _stem(path, typed), left_out)


def _search(root: Path, left_out: Counter[str]) -> tuple[list[Path], list[Path]]:
    """The dumps and the NumPy files below a directory. Whatever else is there is counted."""
    dumps, files = [], []

    def on_error(error: OSError) -> None:
        left_out[f"{_text(error.filename)}: {error.strerror}"] += 1

    for directory, inner, names in os.walk(root, onerror=on_error):
        if any(name.startswith(_DEVICE) for name in inner):
            dumps.append(Path(directory))
        inner[:] = [name for name in inner if not name.startswith(_DEVICE)]
        for path in (Path(directory, name) for name in inner + names):
            if path.is_dir():
                if path.is_symlink():
                    left_out[f"{_text(str(path))} is a link to a directory: name it itself"] += 1
            elif path.suffix.lower() in (".npy", ".npz") and path.is_file():
                files.append(path)
            elif not path.name.startswith((".", "_tfdbg_")):
                kind = _text(path.suffix or path.name)
                left_out[f"{kind}: only tfdbg dumps, .npy and .npz files are read"] += 1
    return sorted(dumps), sorted(files)


def _read_directory(
    root: Path, dumps: list[Path], files: list[Path], left_out: Counter[str]
) -> Iterator[Item]:
    for dump in dumps:
        yield from _read_dump(dump, _text(dump.relative_to(root).as_posix()), left_out)
    for path in files:
        name = _text(path.relative_to(root).with_suffix("").as_posix())
        try:
            if path.suffix.lower() == ".npy":
                yield from _read_npy(path, name, left_out)
            else:
                yield from _read_npz(path, f"{name}/", left_out)
        except Error as error:
            left_out[str(error)] += 1


def _read_dump(dump: Path, place: str, left_out: Counter[str]) -> Iterator[Item]:
    """Only tensors say which run and rank they are of, so the rest waits for the first."""
    waiting: list[Note | Name] = []
    run, rank = "" if place == "." else place, None
    for item in read_dump(dump, on_error=lambda error: left_out.update([str(error)])):
        if isinstance(item, TensorEvent):
            run, rank = item.run or run, item.rank
            item.run = run
            yield from (replace(early, run=run, rank=rank) for early in waiting)
            waiting.clear()
            yield item
        else:
            waiting.append(item)
    yield from (replace(late, run=run, rank=rank or 0) for late in waiting)


def _read_npy(path: Path, name: str, left_out: Counter[str]) -> Iterator[TensorEvent]:
    try:
        yield from _events(name, arrays_in_file(path), {}, path.stat().st_mtime)
    except Error as error:
        left_out[str(error)] += 1


def _events(
    name: str, found: Iterator[Array], labels: dict[str, Any], modified: float
) -> Iterator[TensorEvent]:
    """Several arrays in one file are the iterations of one name."""
    first = _event(name, next(found), labels, modified)
    try:
        second = list(islice(found, 1))
    except Error:
        yield first
        raise
    if second:
        first.iteration = 0
    yield first
    for iteration, array in enumerate(chain(second, found), 1):
        yield _event(name, array, labels | {"iteration": iteration}, modified)


def _archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InvalidArgument(f"{path} cannot be read as a .npz file: {error}") from None


def _read_npz(path: Path, prefix: str, left_out: Counter[str]) -> Iterator[TensorEvent]:
    modified = path.stat().st_mtime
    with _archive(path) as archive:
        # A zip is read from its end, so saving again to an open file hides what came before.
        hidden = min((member.header_offset for member in archive.infolist()), default=0)
        if hidden:
            left_out[f"the first {hidden:,} bytes of {path.name}: it may be several archives"] += 1
        for member in archive.infolist():
            if member.is_dir():
                continue
            try:
                name = prefix + member.filename.removesuffix(".npy")
                with archive.open(member) as stream:
                    found = arrays_in_stream(stream, member.file_size)
                    yield from _events(name, found, _labels(member.comment), modified)
            except (Error, zipfile.BadZipFile, zlib.error, RuntimeError, OSError) as error:
                left_out[f"{member.filename} in {path.name}: {error}"] += 1


def _labels(comment: bytes) -> dict[str, Any]:
    """What our export puts in a member's comment. Other programs may put anything there."""
    try:
        labels = json.loads(comment)
    except (ValueError, RecursionError):
        return {}
    return labels if isinstance(labels, dict) else {}


def _event(name: str, array: Array, labels: dict[str, Any], modified: float) -> TensorEvent:
    dtype, array = _narrowed(array, text_field(labels, "dtype"))
    iteration, wall_time = whole_number(labels, "iteration", -1), labels.get("wall_time")
    request = text_field(labels, "request")
    event = TensorEvent(
        name=text_field(labels, "name") if "name" in labels else name,
        slot=whole_number(labels, "slot", 0, 31),
        op=text_field(labels, "op") or IDENTITY,
        device=text_field(labels, "device"),
        dtype=dtype,
        shape=array.shape,
        run=text_field(labels, "run"),
        rank=whole_number(labels, "rank", 0, 31),
        step=whole_number(labels, "step", 0),
        iteration=None if iteration < 0 else iteration,
        wall_time=wall_time if type(wall_time) is float and math.isfinite(wall_time) else modified,
        value=array,
        request=request_id(request) if request else None,
    )
    check_text("a name", event.name)
    return event


def _narrowed(array: Array, labelled: str) -> tuple[str, Array]:
    """Undoes the widening of an export, where that changes no value."""
    found = dtypes.name_of(array.dtype)
    storage = dtypes.BY_NAME[labelled].numpy if labelled in dtypes.BY_NAME else None
    if storage is None or labelled == found or storable(np.empty(0, storage)).dtype != array.dtype:
        return found, array
    with np.errstate(all="ignore"):
        narrow = array.astype(storage)
    return (labelled, narrow) if np.array_equal(storable(narrow), array, True) else (found, array)
