"""tfdbg's events as tensors and notes, decoded by hand for speed.

Memory grows with the bytes that arrive, never with a size that an event claims. The chunks of
several tensors may interleave, and nothing is returned for one until all of its own are here.
The numbers in layouts and lookups are the fields of protos/tensorflow/.
"""

import math
import struct
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from ..._core import arrays, dtypes, limits
from ..._core.arrays import Bytes, Shape
from ..._core.dtypes import Array, DType
from ..._core.errors import LimitExceeded, ProtocolError
from ..._core.events import (
    IDENTITY,
    OPAQUE,
    UNINITIALIZED,
    UNSUPPORTED,
    Note,
    TensorEvent,
)
from ..._core.notes import NoteKind
from ..._core.refs import split_key
from .. import proto
from ..messages import parse, tf
from ..native.entries import json_object
from ..proto import BYTES, FIXED64, MANY, VARINT
from .listed_values import listed_values
from .metadata import text_field, whole_number
from .service import Key

_STRING = 7
_STARTS_STRINGS = proto.integer(1, _STRING)
_DOUBLE = struct.Struct("<d")
_EVENT = {1: FIXED64, 2: VARINT, 4: BYTES, 5: BYTES, 6: BYTES}
_VALUE = {7: BYTES, 8: BYTES, 9: BYTES}
_TENSOR = {1: VARINT, 2: BYTES, 4: BYTES, 8: MANY}
# float_val and its like, packed. TensorFlow's debugger never uses them, but other clients may.
_TYPED_VALUES = (5, 6, 7, 9, 10, 11, 12, 13, 16, 17, 18)
_TENSOR_OR_TYPED = {**_TENSOR, **dict.fromkeys(_TYPED_VALUES, MANY)}
_MOST_LISTED = 1 << 16  # betterproto reads them one by one, on the event loop


class TensorMetadata(NamedTuple):
    """A tensor's JSON. The fields after `chunk_index` are ours."""

    device: str
    chunks: int
    chunk_index: int
    gated: bool
    iteration: int | None
    run: str
    rank: int


@lru_cache(maxsize=4096)
def _read_metadata(metadata: bytes) -> TensorMetadata:
    plugin = proto.read(metadata, {1: BYTES}, "tensor metadata").get(1, b"")
    content = proto.read(plugin, {2: BYTES}, "tensor metadata").get(2)
    data = json_object(content, "a tensor's metadata") if content else {}
    chunks, index = whole_number(data, "numChunks", 1) or 1, whole_number(data, "chunkIndex", 0)
    iteration = whole_number(data, "iteration", -1)
    return TensorMetadata(
        device=text_field(data, "device"),
        chunks=chunks,
        chunk_index=index,
        gated=data.get("gated") is not False,
        iteration=None if iteration < 0 else iteration,
        run=text_field(data, "run"),
        rank=whole_number(data, "rank", 0, 31),
    )


@lru_cache(maxsize=4096)
def _read_shape(data: bytes) -> tuple[Shape, int]:
    dimensions = proto.read(data, {2: MANY}, "shape").get(2, ())
    shape = tuple(proto.signed(proto.read(d, {1: VARINT}, "shape").get(1, 0)) for d in dimensions)
    return shape, arrays.check_shape(shape)


@lru_cache(maxsize=1 << 14)
def _read_key(data: bytes) -> Key:
    text = ":".join(proto.text(part) for part in data.rsplit(b":", 2))
    key = split_key(text)
    if key is None:
        raise ProtocolError(f"the watch key {text[:200]!r} is not name:slot:op")
    return key


def _small(data: Bytes, what: str) -> bytes:
    """Bounded, since it becomes the key of a cache."""
    if len(data) > 2 * limits.NAME_BYTES:
        raise LimitExceeded(f"{what} of {len(data)} bytes is past the name limit")
    return bytes(data)


@dataclass
class _Partial:
    form: tuple[object, ...]
    pieces: dict[int, Any] = field(default_factory=dict)
    size: int = 0


class _Chunks:
    """The pieces of unfinished tensors and graphs on one stream, which may interleave."""

    def __init__(self) -> None:
        self.open: dict[object, _Partial] = {}
        self._size = 0

    def add(
        self, key: object, index: int, count: int, piece: Any, size: int, form: object = None
    ) -> list[Any] | None:
        """All the pieces, once they are here. They must agree on `count` and `form`."""
        if count > limits.CHUNKS:
            raise LimitExceeded(f"{count} chunks is past the chunk limit {limits.CHUNKS}")
        partial = self.open.setdefault(key, _Partial((count, form)))
        if partial.form != (count, form) or index >= count or index in partial.pieces:
            raise ProtocolError(f"chunk {index} of {count} does not fit those of {key} so far")
        if len(self.open) > limits.UNFINISHED_CHUNKED:
            raise LimitExceeded(
                f"the stream is past the limit of {limits.UNFINISHED_CHUNKED} unfinished tensors"
            )
        arrays.check_size(self._size + size)
        self._size += size
        partial.size += size
        partial.pieces[index] = piece
        if len(partial.pieces) < count:
            return None
        self._size -= self.open.pop(key).size
        return [partial.pieces[number] for number in range(count)]

    def size_of(self, key: object) -> int:
        return self.open[key].size


def _read_tensor(data: Bytes) -> dict[int, Any]:
    if data[:2] == _STARTS_STRINGS:  # there may be millions, and a view of each is 200 bytes
        return proto.read(bytes(data), _TENSOR_OR_TYPED, "tensor")
    return proto.read(data, _TENSOR_OR_TYPED, "tensor", limits.FIELDS)


def _read_listed(data: Bytes, dtype: str, shape: Shape) -> tuple[Array | None, str | None]:
    if math.prod(shape) > _MOST_LISTED or len(data) > 20 * _MOST_LISTED:
        return None, f"{UNSUPPORTED}: more than {_MOST_LISTED} values outside tensor_content"
    listed = listed_values(parse(tf.TensorProto, data), dtype, shape)
    return arrays.from_bytes(dtype, shape, listed.tobytes()), None


def _read_strings(pieces: list[Any], shape: Shape, count: int) -> Array:
    items = [bytes(item) for piece in pieces for item in piece]
    if len(items) != count:
        raise ProtocolError(f"length {len(items)} disagrees with shape {shape} of strings")
    value = arrays.strings(items, shape)
    value.flags.writeable = False
    return value


class Tensor(NamedTuple):
    event: TensorEvent
    gated: bool  # False where one of our publishers says that no gate applied
    has_step: bool


class Decoder:
    """For one stream, or for dump files. Graphs and core metadata become notes.

    If it is `forgiving`, a tensor past a limit is no error: it has no value, and says why.
    """

    def __init__(self, bare_graphs: bool = False, forgiving: bool = False) -> None:
        self._bare_graphs, self._forgiving = bare_graphs, forgiving
        self._chunks = _Chunks()

    @property
    def unfinished(self) -> int:
        return len(self._chunks.open)

    def decode(self, message: Bytes) -> list[Tensor | Note]:
        """What this message completes."""
        data = bytes(message) if len(message) < 8192 else memoryview(message)
        found = proto.read(data, _EVENT, "event")
        (time,) = _DOUBLE.unpack(found.get(1, bytes(8)))
        if not math.isfinite(time):
            raise ProtocolError(f"an event has the wall time {time}")
        if 5 in found:
            values = proto.read(found[5], {1: MANY}, "summary", limits.FIELDS).get(1, ())
            step = found.get(2)
            return [tensor for value in values if (tensor := self._tensor(value, time, step))]
        if found.get(4):
            return self._graph(found[4], time)
        if text := proto.read(found.get(6, b""), {2: BYTES}, "log message").get(2):
            return [
                Note(NoteKind.RUN, json_object(text, "the core metadata"), wall_time=time / 1e6)
            ]
        return []

    def _graph(self, data: Bytes, time: float) -> list[Tensor | Note]:
        if self._bare_graphs:
            return [Note(NoteKind.GRAPH, {"device": ""}, bytes(data), wall_time=time / 1e6)]
        try:
            label, index, count, _ = bytes(data[: 2 * limits.NAME_BYTES]).split(b"|", 3)
            device = proto.text(label.split(b",", 1)[1].rsplit(b",", 1)[0])
            position, total = abs(int(index)), abs(int(count))
        except (ValueError, IndexError):
            raise ProtocolError("a graph lacks its prefix HASH,DEVICE,TIME|INDEX|COUNT|") from None
        piece = data[len(label) + len(index) + len(count) + 3 :]
        pieces = self._chunks.add(label, position, total, piece, len(piece))
        if pieces is not None:
            return [
                Note(NoteKind.GRAPH, {"device": device}, b"".join(pieces), wall_time=time / 1e6)
            ]
        if self._chunks.size_of(label) > limits.GRAPH_BYTES:
            raise LimitExceeded(f"a graph is past the graph size limit {limits.GRAPH_BYTES}")
        return []

    def _tensor(self, data: Bytes, time: float, step: int | None) -> Tensor | None:
        found = proto.read(data, _VALUE, "tensor event")
        plugin = _read_metadata(_small(found.get(9, b""), "a tensor's metadata"))
        tensor = _read_tensor(found.get(8, b""))
        code = tensor.get(1, 0) % 100  # references to variables are 100 higher
        dtype = dtypes.BY_CODE.get(code)
        key = value = None
        shape: Shape = ()
        try:
            key = _read_key(_small(found.get(7, b""), "a watch key"))
            shape, count = _read_shape(_small(tensor.get(2, b""), "a shape"))
            missing = _why_no_value(code, dtype, count)
        except LimitExceeded as error:
            if not self._forgiving:
                raise
            key = key or (str(found[7][:200], "utf-8", "replace") + "...", 0, IDENTITY)
            missing = f"{UNSUPPORTED}: {error}"
        is_text = code == _STRING
        pieces: Any = [b"" if missing else tensor.get(8 if is_text else 4, b"")]
        if plugin.chunks > 1:
            where, size = (plugin.device, key, time), 0 if missing else len(data)
            pieces = self._chunks.add(
                where, plugin.chunk_index, plugin.chunks, pieces[0], size, (code, shape)
            )
            if pieces is None:
                return None
        if dtype and not missing:
            is_complete = any(pieces) or not count
            if is_complete and is_text:
                value = _read_strings(pieces, shape, count)
            elif is_complete:
                value = arrays.numbers_from_bytes(dtype, shape, count, b"".join(pieces))
            elif not (tensor.get(4) or any(map(tensor.get, (8, *_TYPED_VALUES)))):
                missing = UNINITIALIZED
            elif is_text or plugin.chunks > 1 or 8 in tensor:
                missing = f"{UNSUPPORTED}: its values are in the wrong field"
            else:
                value, missing = _read_listed(found[8], dtype.name, shape)
        has_step = step is not None and step < 1 << 62  # and so not negative
        event = TensorEvent(
            *(*key, plugin.device, dtype.name if dtype else "", shape, missing),
            *(plugin.run, plugin.rank, "", step if step and has_step else 0, plugin.iteration),
            *(0, time / 1e6, value),
        )
        return Tensor(event, plugin.gated, has_step)


def _why_no_value(code: int, dtype: DType | None, count: int) -> str | None:
    if dtype is None:
        return f"{UNSUPPORTED}: TensorFlow dtype {code}" if code else UNINITIALIZED
    if dtype.numpy is None:
        return OPAQUE
    arrays.check_size(count * dtype.numpy.itemsize)
    return None
