"""Exports of statistics: a row for each event."""

import csv
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from .._core.errors import Unsupported
from .._core.events import NOT_LOADED
from .blocks import COUNT_FIELDS, MOMENT_FIELDS
from .export_job import ExportJob

_LABELS = {
    "wall_time": "float64",
    "run": "string",
    "rank": "int32",
    "step": "int64",
    "iteration": "int64",
    "name": "string",
    "slot": "int32",
    "op": "string",
    "device": "string",
    "dtype": "string",
    "shape": "shape",
}
_STATS = dict.fromkeys(COUNT_FIELDS, "int64") | dict.fromkeys(MOMENT_FIELDS, "float64")
_COLUMNS = _LABELS | _STATS | {"missing": "string", "request": "string"}
_ROW_GROUP = 1 << 15

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
# `0.1` and `dec1` are ordinary names of modules.
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|(nov|dec)(ember)?"
)
_MISREAD = re.compile(rf"[^\w/]|\d|(true|false)\s*$|({_MONTHS})[ ./-]?\d[\d ,./-]*$", re.I)


def _rows(job: ExportJob) -> Iterator[tuple[Any, ...]]:
    labels, numbers = attrgetter(*_LABELS), attrgetter(*_STATS)
    for event in job.events(values=False):
        stats = numbers(event.stats) if event.stats else (None,) * len(_STATS)
        missing = None if event.missing == NOT_LOADED else event.missing
        yield (*labels(event), *stats, missing, event.request)


def write_csv(job: ExportJob, path: Path) -> None:
    # Excel takes a file for UTF-8 only if it starts with the byte order mark.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerow(_COLUMNS)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_cell, row) for row in _rows(job))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, tuple):
        return str(list(value))
    return None if value != value else value


@lru_cache(1 << 14)
def as_text(text: str) -> str:
    return f"'{text}" if _MISREAD.match(text) else text


def import_parquet() -> tuple[ModuleType, ModuleType]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise Unsupported("parquet needs pyarrow: pip install 'dbgstream[export]'") from None
    return pyarrow, parquet


def write_parquet(job: ExportJob, path: Path) -> None:
    pyarrow, parquet = import_parquet()
    shape = pyarrow.list_(pyarrow.int64())
    schema = pyarrow.schema(
        [(key, shape if kind == "shape" else kind) for key, kind in _COLUMNS.items()]
    )
    rows = _rows(job)
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(rows, _ROW_GROUP)):
            writer.write_batch(pyarrow.record_batch(list(zip(*group, strict=True)), schema=schema))
