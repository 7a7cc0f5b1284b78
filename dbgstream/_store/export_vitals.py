"""Exports of vitals: tables with a row for each value, and TensorBoard's event files."""

import csv
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, repeat
from pathlib import Path
from urllib.parse import quote

import numpy as np

from .._core.errors import Unsupported
from .._core.patterns import matcher
from .._core.selection import Selection
from .._core.source import Source
from .._core.vitals import Vitals
from .._wire import proto
from .export_tables import as_text, import_parquet
from .files import private
from .series import metric_of

EVENT_FILE = "events.out.tfevents.0.dbgstream"
_COLUMNS = {
    "wall_time": "float64",
    "run": "string",
    "rank": "int32",
    "step": "int64",
    "name": "string",
    "value": "float64",
    "skipped": "int64",
}
_ROW_GROUP = 1 << 17


def chosen_series(source: Source, selection: Selection) -> Iterator[Vitals]:
    """Those that have values, job by job. One metric of one job is in memory at a time."""
    matches = matcher(selection.pattern)
    listed = source.select_vitals(replace(selection, limit=0))
    metrics: dict[tuple[str, int, str], list[str]] = {}
    for series in listed:
        key = series.run, series.rank, metric_of(series.name)
        metrics.setdefault(key, []).append(series.name)
    for (run, rank, metric), names in metrics.items():
        wanted = replace(selection, run=run, rank=rank, name=names[0])
        if len(names) > 1:
            wanted = replace(wanted, name=None, pattern=metric)
        yield from (s for s in source.select_vitals(wanted) if len(s) and matches(s.name))


def write_csv(found: Iterable[Vitals], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerow(_COLUMNS)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for series in found:
            job = repeat(as_text(series.run)), repeat(series.rank)
            numbers = series.wall_times, series.steps, series.values, series.skipped
            times, steps, values, skipped = (column.tolist() for column in numbers)
            name = repeat(as_text(series.name))
            writer.writerows(zip(times, *job, steps, name, values, skipped, strict=False))


def write_parquet(found: Iterable[Vitals], path: Path) -> None:
    pyarrow, parquet = import_parquet()
    schema = pyarrow.schema(_COLUMNS.items())
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        batches, rows = [], 0
        for series in found:
            run, rank, name = ([x] * len(series) for x in (series.run, series.rank, series.name))
            columns = series.wall_times, run, rank, series.steps, name, series.values
            batches.append(pyarrow.record_batch([*columns, series.skipped], schema=schema))
            rows += len(series)
            if rows >= _ROW_GROUP:
                writer.write_table(pyarrow.Table.from_batches(batches))
                batches, rows = [], 0
        if batches:
            writer.write_table(pyarrow.Table.from_batches(batches))


def write_tensorboard(found: Iterable[Vitals], directory: Path) -> None:
    """TensorBoard takes each directory for a run, so every rank gets its own."""
    try:
        from google_crc32c import value as crc32c
    except ImportError:
        raise Unsupported(
            "tensorboard needs google-crc32c: pip install 'dbgstream[export]'"
        ) from None

    def checked(data: bytes) -> bytes:
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def record(event: bytes) -> bytes:
        return checked(struct.pack("<Q", len(event))) + checked(event)

    for (run, rank), of_job in groupby(found, lambda series: (series.run, series.rank)):
        folder = directory / f"{quote(run, safe='@ ')}-rank{rank}"
        folder.mkdir(0o700)
        with open(folder / EVENT_FILE, "xb", opener=private) as file:
            # From version 2 on, a step that goes back does not make TensorBoard drop data.
            file.write(record(proto.string(3, "brain.Event:2")))
            for series in of_job:
                file.writelines(map(record, _events(series)))


def _events(series: Vitals) -> Iterator[bytes]:
    """Each is an `Event` with a wall time, a step, and a `Summary` of one `simple_value`."""
    tag = proto.string(1, series.name)
    with np.errstate(over="ignore"):
        values = series.values.astype(np.float32).tolist()
    times, steps = series.wall_times.tolist(), series.steps.tolist()
    for wall_time, step, value in zip(times, steps, values, strict=True):
        summary = proto.blob(1, tag + struct.pack("<Bf", 0x15, value))
        yield struct.pack("<Bd", 0x09, wall_time) + proto.integer(2, step) + proto.blob(5, summary)
