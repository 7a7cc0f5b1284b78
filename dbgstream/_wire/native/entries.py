"""An entry is a tensor or a note in the form in which it waits and travels."""

import json
import math
import struct
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from ..._core import arrays, limits
from ..._core.arrays import Bytes, Shape
from ..._core.errors import InvalidArgument, LimitExceeded, ProtocolError
from ..._core.events import Note, TensorEvent
from ..._core.stats import Stats
from .ring import RingSpan

VALUE, STATS, NOTHING, NOTE = range(4)
_STATS = struct.Struct("<5Q5d")
STATS_BYTES = _STATS.size
_LENGTH = struct.Struct("<I")


class Header(NamedTuple):
    name: str
    slot: int = 0
    op: str = ""
    device: str = ""
    dtype: str = ""
    shape: Shape = ()
    form: int = VALUE
    missing: str = ""
    run: str = ""
    rank: int = 0
    publisher: str = ""


class Entry(NamedTuple):
    header: Header
    seq: int
    step: int
    iteration: int  # -1 for none
    wall_time: float
    data: Bytes | RingSpan
    request: str | None = None


# An `Entry` as a plain tuple, for queues and batches: the class costs 0.4 us more for each.
RawEntry = tuple[Header, int, int, int, float, Bytes | RingSpan, str | None]


def pack_stats(s: Stats) -> bytes:
    counts = s.count, s.nan, s.neg_inf, s.pos_inf, s.zeros
    return _STATS.pack(*counts, s.min, s.max, s.mean, s.std, s.absmax)


def pack_note(data: Mapping[str, Any], blob: bytes = b"") -> bytes:
    try:
        fields = dict(data)
        text = json.dumps(fields).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"a note's data must be a mapping that fits JSON: {error}") from None
    _check_note_size(len(text))
    _check_nesting(fields, "a note")
    return _LENGTH.pack(len(text)) + text + blob


def _check_note_size(size: int) -> None:
    if size > limits.NOTE_BYTES:
        raise LimitExceeded(f"a note of {size} bytes is past the note limit {limits.NOTE_BYTES}")


def _check_nesting(fields: dict[str, Any], what: str) -> None:
    """Otherwise the depth of each reader's stack would decide what it can read."""
    level: list[Any] = [fields]
    for _ in range(limits.NESTING):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [m for m in chain.from_iterable(members) if isinstance(m, (dict, list, tuple))]
        if not level:
            return
    raise _too_deep(what)


def _too_deep(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is past the nesting limit {limits.NESTING}")


def json_object(data: Bytes, what: str) -> dict[str, Any]:
    _check_note_size(len(data))
    try:
        parsed = json.loads(bytes(data))
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        raise ProtocolError(f"{what} is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ProtocolError(f"{what} is not a JSON object")
    _check_nesting(parsed, what)
    return parsed


def to_entry(item: TensorEvent | Note) -> RawEntry:
    """May be a view of the event's value."""
    origin = item.run, item.rank, item.publisher
    if isinstance(item, Note):
        header = Header(item.kind, 0, "", "", "", (), NOTE, "", *origin)
        packed = pack_note(item.data, item.blob)
        return header, item.seq, item.step, -1, item.wall_time, packed, item.request
    data: Bytes
    if item.value is not None:
        form, data = VALUE, arrays.byte_view(item.value)
    elif item.stats:
        form, data = STATS, pack_stats(item.stats)
    else:
        form, data = NOTHING, b""
    tensor = item.name, item.slot, item.op, item.device, item.dtype, item.shape
    header = Header(*tensor, form, item.missing or "", *origin)
    iteration = -1 if item.iteration is None else item.iteration
    return header, item.seq, item.step, iteration, item.wall_time, data, item.request


def from_entry(entry: RawEntry) -> TensorEvent | Note:
    """A view of the entry's bytes."""
    header, seq, step, iteration, wall_time, data, request = entry
    if isinstance(data, RingSpan):
        data = data.view()
    if not math.isfinite(wall_time):
        raise ProtocolError(f"{header.name!r} has the wall time {wall_time}")
    origin = header.run, header.rank, header.publisher
    if header.form == NOTE:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
        if end > len(data):
            raise ProtocolError(f"truncated note {header.name!r}")
        fields = json_object(data[_LENGTH.size : end], f"the note {header.name!r}")
        return Note(header.name, fields, bytes(data[end:]), *origin, step, seq, wall_time, request)
    value = stats = None
    if header.form == VALUE:
        value = arrays.from_bytes(header.dtype, header.shape, data)
    elif len(data) != (_STATS.size if header.form == STATS else 0):
        raise ProtocolError(f"length {len(data)} disagrees with the form of {header.name!r}")
    elif header.form == STATS:
        stats = Stats(*_STATS.unpack(data))
        if not stats.nonfinite + stats.zeros <= stats.count < 1 << 63:
            raise ProtocolError(f"the counts in the statistics of {header.name!r} are impossible")
    return TensorEvent(
        *(header.name, header.slot, header.op, header.device, header.dtype, header.shape),
        header.missing or None,
        *origin,
        step=step,
        iteration=None if iteration < 0 else iteration,
        seq=seq,
        wall_time=wall_time,
        value=value,
        stats=stats,
        request=request,
    )
