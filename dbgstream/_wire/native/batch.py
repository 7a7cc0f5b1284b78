"""`dbgstream.v1.Batch`, encoded and decoded by hand: betterproto needs 140 us a tensor."""

import asyncio
import math
import mmap
import operator
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._core import arrays, dtypes, limits
from ..._core.arrays import Bytes, Shape
from ..._core.dtypes import Array
from ..._core.errors import LimitExceeded, ProtocolError
from ..._core.events import Name, Note, TensorEvent
from .. import proto
from ..proto import BYTES, MANY, VARINT
from .entries import NOTE, VALUE, Entry, Header, RawEntry, from_entry, to_entry
from .ring import RingSpan

# Below grpcio's 4 MiB limit, and small enough that rules and acks get a turn.
PAYLOAD_BYTES = limits.MIB + 64 * limits.KIB
ENTRIES = 4096
# Larger values are copied a slice at a time, between the turns of other tasks.
_COPY_BYTES = 4 * limits.MIB
Message = list[Bytes]  # to be joined
Origin = tuple[str, int, str]  # run, rank, publisher

_COLUMNS = {4: "I", 5: "q", 6: "q", 7: "q", 8: "d", 9: "Q", 10: "q"}
_BATCH = {1: VARINT, 2: MANY, 3: MANY, **dict.fromkeys(_COLUMNS, MANY), 11: BYTES, 12: VARINT}
_BATCH |= {14: MANY, 15: MANY}
_COMMON = {1: BYTES, 2: VARINT, 3: BYTES, 4: BYTES, 5: BYTES, 6: MANY, 7: VARINT, 8: BYTES}
_HEADER = {**_COMMON, 9: BYTES, 10: VARINT, 11: BYTES}
_NAME = {**_HEADER, 11: MANY, 12: BYTES}


def _column(field: int, values: Sequence[Any]) -> bytes:
    return proto.blob(field, struct.pack(f"<{len(values)}{_COLUMNS[field]}", *values))


def _encode_requests(requests: Sequence[str | None]) -> Message:
    ids = [request for request in dict.fromkeys(requests) if request]
    places = {request: place for place, request in enumerate([None, *ids])}
    column = struct.pack(f"<{len(requests)}I", *map(places.__getitem__, requests))
    return [*(proto.string(14, request) for request in ids), proto.blob(15, column)]


def _read_requests(found: dict[int, Any], count: int) -> Sequence[str | None]:
    data = b"".join(found.get(15, ()))
    if not data:
        return (None,) * count
    if len(data) != 4 * count:
        raise ProtocolError("malformed batch: its columns differ in length")
    if any(len(request) > limits.REQUEST_BYTES for request in found.get(14, ())):
        raise LimitExceeded(f"an id is past the request id limit {limits.REQUEST_BYTES}")
    ids = [None, *(proto.text(request, "a request id") or None for request in found.get(14, ()))]
    places = struct.unpack(f"<{count}I", data)
    if max(places) >= len(ids):
        raise ProtocolError(f"malformed batch: request {max(places)} was never sent")
    return [ids[place] for place in places]


def _describe(item: Header | Name, kind: int, detail: str) -> bytes:
    """Fields 1 to 10, which Header and Name number alike."""
    shape = item.shape or ()
    return b"".join(
        (
            proto.string(1, item.name),
            proto.integer(2, item.slot) if item.slot else b"",
            proto.string(3, item.op),
            proto.string(4, item.device),
            proto.string(5, item.dtype),
            proto.blob(6, struct.pack(f"<{len(shape)}q", *shape)) if shape else b"",
            proto.integer(7, kind) if kind else b"",
            proto.string(8, detail),
            proto.string(9, item.run),
            proto.integer(10, item.rank) if item.rank else b"",
        )
    )


def encode_names(names: Iterable[Name]) -> Iterator[Message]:
    message = bytearray()
    for name in names:
        inputs = b"".join(proto.blob(11, text.encode()) for text in name.inputs)
        described = _describe(name, name.shape is not None, name.kind)
        message += proto.blob(3, described + inputs + proto.string(12, name.unavailable))
        if len(message) > 32 * limits.KIB:  # a few milliseconds of work at either end
            yield [message]
            message = bytearray()
    if message:
        yield [message]


def encode_dropped(count: int) -> Message:
    return [proto.integer(12, count)]


class Encoder:
    """For one stream. With `ring`, the peer reads large values from shared memory."""

    def __init__(self, ring: bool = False) -> None:
        self._ring = ring
        self._table: dict[Header, int] = {}

    def encode_items(self, items: Iterable[TensorEvent | Note]) -> Iterator[Message]:
        entries: list[RawEntry] = []
        size = 0
        for entry in map(to_entry, items):
            header, *_, data, _ = entry
            cost = len(data) + len(header.name)
            if entries and (size + cost > PAYLOAD_BYTES or len(entries) == ENTRIES):
                yield from self.encode(entries)
                entries, size = [], 0
            entries.append(entry)
            size += cost
        if entries:
            yield from self.encode(entries)

    def encode(self, entries: Sequence[RawEntry]) -> Iterator[Message]:
        """One message, or several for a lone entry that is past `PAYLOAD_BYTES`."""
        headers, seqs, steps, iterations, times, contents, requests = zip(*entries, strict=True)
        message: Message = []
        if len(self._table) + len(headers) > limits.HEADERS:
            self._table.clear()
            message.append(proto.integer(1, 1))
        table = self._table
        indexes = list(map(table.get, headers))
        if None in indexes:
            for header in headers:
                if header not in table:
                    table[header] = len(table)
                    fields = _describe(header, header.form, header.missing)
                    message.append(proto.blob(2, fields + proto.string(11, header.publisher)))
            indexes = list(map(table.get, headers))
        columns = indexes, seqs, steps, iterations, times, list(map(len, contents))
        message += map(_column, _COLUMNS, columns)
        if any(requests):
            message += _encode_requests(requests)
        parts: Sequence[Any] = contents
        if RingSpan in map(type, contents):
            if self._ring:
                message.append(_column(10, [getattr(part, "offset", -1) for part in parts]))
                parts = [part for part in parts if type(part) is not RingSpan]
            else:
                parts = [part.view() if type(part) is RingSpan else part for part in parts]
        size = sum(map(len, parts))
        if size <= PAYLOAD_BYTES or len(parts) > 1:
            yield [*message, proto.head(11, size), *parts]
            return
        for start in range(0, size, PAYLOAD_BYTES):
            piece = memoryview(parts[0])[start : start + PAYLOAD_BYTES]
            yield [*message, proto.head(11, len(piece)), piece]
            message = []


def _read_description(found: dict[int, Any]) -> tuple[str, int, str, str, str, Shape]:
    sizes = b"".join(found.get(6, ()))
    if len(sizes) % 8 or max(found.get(2, 0), found.get(10, 0)) >> 31:
        raise ProtocolError("malformed batch: a shape, slot or rank is out of range")
    shape = struct.unpack(f"<{len(sizes) // 8}q", sizes)
    name, op, device, dtype = (proto.text(found.get(field, b"")) for field in (1, 3, 4, 5))
    return name, found.get(2, 0), op, device, dtype, shape


class Decoder:
    """For one stream. `origin` is the job's, where a job sends; its seqs must then rise."""

    def __init__(self, origin: Origin | None = None, ring: mmap.mmap | None = None) -> None:
        self.dropped = 0
        self._origin, self._ring = origin, ring
        # Per header: itself; and for a plain array its size, dtype and its events' first fields.
        self._table: list[tuple[Header, int, Any, tuple[Any, ...]]] = []
        self._unfinished: Entry | None = None
        self._pieces: list[tuple[int, Bytes]] = []  # each with its offset
        self._lacking = self._received = 0
        self._whole: Array | None = None
        # During `decode_in_turns`: what is left to fill, each with its offset in the ring.
        self._copies: list[tuple[Array, int]] | None = None

    @property
    def is_between_entries(self) -> bool:
        return self._unfinished is None

    def decode(self, message: Bytes) -> tuple[list[Name], list[TensorEvent | Note]]:
        """Values own their memory: none is a view of the message or of the ring."""
        found = proto.read(memoryview(message), _BATCH, "batch", limits.FIELDS)
        self.dropped = found.get(12, self.dropped)
        payload = found.get(11, b"")
        if self._unfinished:
            if found.keys() - {11}:
                raise ProtocolError("truncated tensor: a new batch began inside it")
            return [], self._continue(self._unfinished, payload)
        if found.get(1):
            self._table.clear()
        if len(self._table) + len(found.get(2, ())) > limits.HEADERS:
            raise LimitExceeded(f"the stream is past the header limit {limits.HEADERS}")
        self._table += map(self._read_header, found.get(2, ()))
        names = list(map(self._read_name, found.get(3, ())))
        return names, self._read_entries(found, payload)

    async def decode_in_turns(self, message: Bytes) -> tuple[list[Name], list[TensorEvent | Note]]:
        """`decode`, which lets other tasks run while it copies a large array from the ring."""
        copies = self._copies = list[tuple[Array, int]]()
        try:
            decoded = self.decode(message)
        finally:
            self._copies = None
        for target, offset in copies:
            target[:] = self._in_ring(offset, target.size)
            await asyncio.sleep(0)
        return decoded

    def _read_header(self, data: Bytes) -> tuple[Header, int, Any, tuple[Any, ...]]:
        found = proto.read(bytes(data), _HEADER, "header", limits.TENSOR_RANK)
        origin = self._origin or (
            proto.text(found.get(9, b"")),
            found.get(10, 0),
            proto.text(found.get(11, b"")),
        )
        form, missing = found.get(7, VALUE), proto.text(found.get(8, b""))
        if form > NOTE or bool(missing) == (form in (VALUE, NOTE)):
            raise ProtocolError(f"malformed header: form {form} with missing {missing!r}")
        header = Header(*_read_description(found), form, missing, *origin)
        count = arrays.check_shape(header.shape)
        storage = dtypes.named(header.dtype).numpy if form == VALUE else None
        if storage is None or storage.kind == "O":
            return header, -1, None, ()
        return header, count * storage.itemsize, storage, (*header[:6], None, *origin)

    def _read_name(self, data: Bytes) -> Name:
        found = proto.read(bytes(data), _NAME, "name", limits.FIELDS)
        name, slot, op, device, dtype, shape = _read_description(found)
        if len(shape) > limits.TENSOR_RANK:
            arrays.check_shape(shape)
        run, rank, _ = self._origin or (proto.text(found.get(9, b"")), found.get(10, 0), "")
        kind, inputs = proto.text(found.get(8, b"")), tuple(map(proto.text, found.get(11, ())))
        known = shape if found.get(7) else None
        unavailable = proto.text(found.get(12, b""))
        return Name(name, slot, op, device, dtype, known, kind, inputs, run, rank, unavailable)

    def _read_columns(self, found: dict[int, Any]) -> list[Sequence[Any]]:
        count = sum(map(len, found.get(4, ()))) // 4
        if count > limits.FIELDS:
            raise proto.too_many_fields("batch", limits.FIELDS)
        columns: list[Sequence[Any]] = []
        for field, code in _COLUMNS.items():
            data = b"".join(found.get(field, ()))
            if field == 10 and not data:
                columns.append((-1,) * count)
            elif len(data) == count * struct.calcsize(code):
                columns.append(struct.unpack(f"<{count}{code}", data))
            else:
                raise ProtocolError("malformed batch: its columns differ in length")
        indexes, seqs, _, _, times, _, _ = columns
        if count and max(indexes) >= len(self._table):
            raise ProtocolError(f"malformed batch: header {max(indexes)} was never sent")
        if not all(map(math.isfinite, times)):
            raise ProtocolError("malformed batch: a wall time is not finite")
        if self._origin and not all(map(operator.lt, seqs, seqs[1:])):
            raise ProtocolError("malformed batch: its sequence numbers do not rise")
        return columns

    def _read_entries(self, found: dict[int, Any], payload: Bytes) -> list[TensorEvent | Note]:
        columns = self._read_columns(found)
        sizes, offsets = columns[5:]
        requests = _read_requests(found, len(sizes))
        total = sum(sizes)
        arrays.check_size(total)
        if 10 in found:
            total = sum(size for size, offset in zip(sizes, offsets, strict=True) if offset < 0)
        if len(sizes) == 1 and total > len(payload):
            header, needs, _, _ = self._table[columns[0][0]]
            _check_length(header, needs, total)
            seq, step, iteration, wall_time = (column[0] for column in columns[1:5])
            self._unfinished, self._lacking = (
                Entry(header, seq, step, iteration, wall_time, b"", requests[0]),
                total,
            )
            return self._continue(self._unfinished, payload)
        if total != len(payload):
            raise ProtocolError(f"length {len(payload)} of a payload disagrees with sizes {total}")
        # Slices of bytes are copies, which is wanted; slices of a view cost a second object.
        source = bytes(payload)
        items: list[TensorEvent | Note] = []
        table, ndarray, start = self._table, np.ndarray, 0
        rows = zip(*columns, requests, strict=True)
        for index, seq, step, iteration, wall_time, size, offset, request in rows:
            header, needs, storage, first = table[index]
            if offset < 0:
                data: Bytes = source[start : start + size]
                start += size
            else:
                data = self._copy_from_ring(offset, size, is_array=size == needs)
            if size == needs:
                number = None if iteration < 0 else iteration
                value = ndarray(header.shape, storage, data)
                rest = step, number, seq, wall_time, value, None, request
                items.append(TensorEvent(*first + rest))
            else:
                items.append(from_entry((header, seq, step, iteration, wall_time, data, request)))
        return items

    def _in_ring(self, offset: int, size: int) -> Array:
        if self._ring is None or offset + size > len(self._ring):
            raise ProtocolError("malformed batch: an entry lies outside the shared ring")
        return np.frombuffer(self._ring, np.uint8, size, offset)

    def _copy_from_ring(self, offset: int, size: int, is_array: bool) -> Bytes:
        if is_array and size > _COPY_BYTES and self._copies is not None:
            copy = np.empty_like(self._in_ring(offset, size))
            starts = range(0, size, _COPY_BYTES)
            self._copies += [(copy[at : at + _COPY_BYTES], offset + at) for at in starts]
        else:
            # Not a slice: that holds the interpreter lock, which the recording's threads need.
            copy = self._in_ring(offset, size).copy()
        copy.flags.writeable = False
        return copy.data

    def _continue(self, entry: Entry, payload: Bytes) -> list[TensorEvent | Note]:
        self._lacking -= len(payload)
        if self._lacking < 0:
            raise ProtocolError(f"length of {entry.header.name!r} disagrees with its size")
        if payload:
            self._pieces.append((self._received, payload))
            self._received += len(payload)
        if self._whole is None:
            # A claimed size allocates nothing until an eighth of it has come.
            if self._lacking > 7 * self._received:
                return []
            # NumPy asks for huge pages, which fill several times faster than those of `bytes`.
            self._whole = np.empty(self._received + self._lacking, np.uint8)
        # A few pieces with each message: joining all at the end would stall the event loop.
        data = self._whole
        for _ in range(min(2, len(self._pieces)) if self._lacking else len(self._pieces)):
            start, piece = self._pieces.pop()
            data[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
        if self._lacking:
            return []
        self._unfinished, self._whole, self._received = None, None, 0
        data.flags.writeable = False
        return [from_entry(entry._replace(data=data.data))]


def _check_length(header: Header, needs: int, size: int) -> None:
    if needs not in (-1, size):
        raise ProtocolError(
            f"length {size} disagrees with shape {header.shape}: {header.dtype} needs {needs} bytes"
        )
