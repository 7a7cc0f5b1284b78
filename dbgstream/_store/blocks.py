"""Events in the index: fixed-width records, thousands to a row of the `blocks` table.

A row per event would cost a call into SQLite each, and every call hands the interpreter lock to
the busy event loop. A block is written and scanned by NumPy instead. Its records are sorted by
name, so that one name is one stretch of bytes, and bytes that all records share are stored once.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._core.arrays import Shape
from .._core.dtypes import Array
from .index import Connection, decoding

IDENTITY_FIELDS = ("id", "run", "publisher", "name", "layout", "step", "iteration", "seq")
PAYLOAD_FIELDS = ("priority", "segment", "offset", "size", "crc")
NONFINITE_FIELDS = ("nan", "neg_inf", "pos_inf")
COUNT_FIELDS = ("count", *NONFINITE_FIELDS, "zeros")
MOMENT_FIELDS = ("min", "max", "mean", "std", "absmax")
RECORD = np.dtype(
    [(field, "<i8") for field in IDENTITY_FIELDS]
    + [("wall_time", "<f8")]
    + [(field, "<i8") for field in (*PAYLOAD_FIELDS, "has_stats")]
    + [(field, "<u8") for field in COUNT_FIELDS]
    + [(field, "<f8") for field in MOMENT_FIELDS]
)
FIELDS = tuple(RECORD.names or ())
_NAME_RUN = np.dtype([("name", "<u4"), ("end", "<u2")])

# What is evicted last has the highest priority.
ORDINARY, NONFINITE, EVIDENCE = range(3)

# Device, dtype, shape, why there is no value, and the request. An id is kept nowhere else, so it
# is evicted with its events.
Layout = tuple[str, str, Shape, str | None, str | None]


class Block(NamedTuple):
    records: Array  # in order of arrival
    layouts: Sequence[Layout]


class Row(NamedTuple):
    """A row of `blocks`, without the records that `read` fetches."""

    id: int
    last_id: int
    events: int
    first_step: int
    last_step: int
    varying: bytes
    template: bytes
    names: bytes
    layouts: str


SELECT = f"SELECT {', '.join(Row._fields)} FROM blocks"


def is_nonfinite(records: Array) -> Array:
    return np.asarray((records["nan"] | records["neg_inf"] | records["pos_inf"]) > 0)


def groups(keys: Array, among: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key with its positions, within a mask."""
    for key in np.unique(keys[among]).tolist():
        yield key, np.flatnonzero(among & (keys == key))


def insert(db: Connection, block: Block, thinned: int = 0) -> None:
    records = take(block.records, np.argsort(block.records["name"], kind="stable"))
    used, records["layout"] = np.unique(records["layout"], return_inverse=True)
    names, counts = np.unique(records["name"], return_counts=True)
    runs = np.empty(len(names), _NAME_RUN)
    runs["name"], runs["end"] = names, np.cumsum(counts)
    words = records.view("<u8").reshape(len(records), -1)
    varying = np.bitwise_or.reduce(words ^ words[0]).view(np.uint8) != 0
    ids, steps = records["id"], records["step"]
    summary = (ids.min(), ids.max(), len(ids), steps.min(), steps.max())
    db.execute(
        "INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *map(int, (*summary, is_nonfinite(records).sum(), records["priority"].max(), thinned)),
            np.packbits(varying).tobytes(),
            words[0].tobytes(),
            runs.tobytes(),
            _layouts_text([block.layouts[number] for number in used]),
            words.view(np.uint8).compress(varying, axis=1).tobytes(),
        ),
    )


def take(records: Array, which: Array) -> Array:
    """`records[which]`, which NumPy would copy field by field."""
    return records.view(f"V{records.itemsize}")[which].view(records.dtype)


def join(parts: Sequence[Array]) -> Array:
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def merged(blocks: Sequence[Block]) -> Block:
    numbers: dict[Layout, int] = {}
    renumbered = []
    for records, layouts in blocks:
        table = np.array([numbers.setdefault(layout, len(numbers)) for layout in layouts])
        renumbered.append(table[records["layout"]])
    records = join([block.records for block in blocks])
    records["layout"] = np.concatenate(renumbered)
    return Block(records, list(numbers))


@decoding()
def load(db: Connection, row: Row) -> Block:
    return Block(in_order(read(db, row)), parse_layouts(row.layouts))


def in_order(records: Array) -> Array:
    return take(records, np.argsort(records["id"]))


@decoding()
def read(db: Connection, row: Row, fields: tuple[str, ...] = FIELDS) -> Array:
    """Some fields of a block's records, in name order."""
    return decode(row, fetch(db, row), fields)


def fetch(db: Connection, row: Row, wanted: Array | None = None) -> Array:
    """The stored bytes of each record, or of those with a name among the sorted ids `wanted`."""
    width = int.from_bytes(row.varying).bit_count()
    start, end, chosen = 0, row.events, None
    if wanted is not None:
        runs = np.frombuffer(row.names, _NAME_RUN)
        hits = _positions(wanted, runs["name"])
        if not hits.size:
            return np.empty((0, width), np.uint8)
        first, last = int(hits[0]), int(hits[-1])
        start, end = int(runs["end"][first - 1]) if first else 0, int(runs["end"][last])
        if last - first >= hits.size:
            is_hit = np.zeros(len(runs), bool)
            is_hit[hits] = True
            chosen = np.repeat(is_hit, np.diff(runs["end"], prepend=0))[start:end]
    with db.blobopen("blocks", "records", row.id, readonly=True) as blob:
        blob.seek(start * width)
        data = blob.read((end - start) * width)
    stored = np.frombuffer(data, np.uint8).reshape(end - start, width)
    return stored if chosen is None else stored[chosen]


def decode(row: Row, stored: Array, fields: tuple[str, ...]) -> Array:
    plan = _plan(row.varying, fields)
    full = np.empty((len(stored), plan.dtype.itemsize), np.uint8)
    full[:] = np.frombuffer(row.template, np.uint8)[plan.positions]
    full[:, plan.targets] = stored[:, plan.sources]
    return full.reshape(-1).view(plan.dtype)


def _positions(wanted: Array, names: Array) -> Array:
    """Where in `names` the wanted ones are. Both are sorted; the shorter is looked up."""
    if len(wanted) <= len(names):
        found = names.searchsorted(wanted)
        return np.asarray(found[names.take(found, mode="clip") == wanted])
    return np.flatnonzero(wanted.take(wanted.searchsorted(names), mode="clip") == names)


class _Plan(NamedTuple):
    dtype: np.dtype[np.void]
    positions: Array  # of the fields' bytes in a whole record
    targets: Array  # those among them that vary
    sources: Array  # and where a stored record has these


@lru_cache(256)
def _plan(packed: bytes, fields: tuple[str, ...]) -> _Plan:
    varying = np.unpackbits(np.frombuffer(packed, np.uint8)).astype(bool)
    starts = np.array([8 * FIELDS.index(field) for field in fields])
    positions = (starts[:, None] + np.arange(8)).ravel()
    targets = np.flatnonzero(varying[positions])
    sources = np.cumsum(varying)[positions[targets]] - 1
    dtype = np.dtype([(field, RECORD[field]) for field in fields])
    return _Plan(dtype, positions, targets, sources)


def _layouts_text(layouts: Sequence[Layout]) -> str:
    entries = [layout[:4] if layout[4] is None else layout for layout in layouts]
    return json.dumps(entries, separators=(",", ":"))


@lru_cache(8)
def parse_layouts(text: str) -> tuple[Layout, ...]:
    return tuple(
        (device, dtype, tuple(shape), why, request[0] if request else None)
        for device, dtype, shape, why, *request in json.loads(text)
    )
