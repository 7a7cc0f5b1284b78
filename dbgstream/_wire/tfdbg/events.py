"""tfdbg's three events (tensor, graph, core metadata), encoded and decoded by hand."""

import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from ..._core import arrays, dtypes, limits
from ..._core.arrays import Bytes, Shape
from ..._core.dtypes import Array, DType
from ..._core.errors import LimitExceeded, ProtocolError, Unsupported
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
from ..native.batch import Message
from ..native.entries import json_object
from ..proto import BYTES, FIXED64, MANY, VARINT
from .listed_values import listed_values

SERVICE = "/tensorflow.EventListener/"
CHUNK_BYTES = 4_096_000
DISABLED, READ_ONLY, READ_WRITE = 1, 2, 3
Key = tuple[str, int, str]  # name, slot, op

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


def micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _stamp(time: int) -> bytes:
    return b"\x09" + _DOUBLE.pack(time)


def _nested(number: int, parts: Message) -> Message:
    return [proto.head(number, sum(map(len, parts))), *parts]


def can_name(event: TensorEvent) -> bool:
    """False if its key would not be read back: the op has a colon, or the slot is huge."""
    return split_key(event.key) == (event.name, event.slot, event.op)


def check_sendable(event: TensorEvent, chunked: bool = True) -> None:
    if event.value is None and event.missing not in (UNINITIALIZED, OPAQUE):
        raise Unsupported(f"tfdbg cannot carry {event.key}, which has no value: {event.missing}")
    if not can_name(event):
        raise Unsupported(f"tfdbg cannot carry {event.key}: a colon in its op, or a huge slot")
    if event.dtype and not dtypes.named(event.dtype).code:
        raise Unsupported(f"tfdbg has no dtype {event.dtype}, which {event.key} has")
    if chunked and event.dtype == "string" and event.value is not None:
        for index, item in enumerate(event.value.ravel()):
            if len(item) > CHUNK_BYTES:
                raise LimitExceeded(
                    f"string value at index {index} from debug node {event.key} "
                    f"does not fit gRPC message size limit ({CHUNK_BYTES})"
                )


def _contents(event: TensorEvent, limit: int) -> list[Message]:
    if event.missing == OPAQUE:
        # An empty handle per element: TensorFlow would take no content as uninitialized.
        return [[proto.blob(4, bytes(min(math.prod(event.shape), limits.MIB)))]]
    if event.value is None or not event.value.size:
        return [[]]
    if event.dtype != "string":
        data = arrays.byte_view(event.value)
        return [_nested(4, [data[start : start + limit]]) for start in range(0, len(data), limit)]
    chunks: list[Message] = [[]]
    size = 0
    for item in event.value.ravel():
        encoded = proto.blob(8, item)
        if chunks[-1] and size + len(encoded) > limit:
            chunks.append([])
            size = 0
        chunks[-1].append(encoded)
        size += len(encoded)
    return chunks


def encode_tensor(
    event: TensorEvent, time: int, extra: Mapping[str, Any], chunked: bool = True
) -> Iterator[Message]:
    """`extra` joins the JSON, where TensorFlow ignores keys that it does not know."""
    check_sendable(event, chunked)
    dimensions = b"".join(proto.blob(2, proto.integer(1, size)) for size in event.shape)
    code = dtypes.named(event.dtype).code if event.dtype else 0
    described = proto.integer(1, code) + proto.blob(2, dimensions)
    names = proto.string(1, event.name) + proto.string(7, event.key)
    if event.iteration is not None:
        extra = {**extra, "iteration": event.iteration}
    contents = _contents(event, CHUNK_BYTES if chunked else 1 << 62)
    for index, content in enumerate(contents):
        where = {"device": event.device, "outputSlot": event.slot}
        text = json.dumps({**where, "numChunks": len(contents), "chunkIndex": index, **extra})
        metadata = proto.blob(9, proto.blob(1, proto.string(1, "debugger") + proto.string(2, text)))
        value = [names, *_nested(8, [described, *content]), metadata]
        yield [_stamp(time), proto.integer(2, event.step), *_nested(5, _nested(1, value))]


def encode_graph(graph: bytes, device: str, time: int) -> Iterator[Message]:
    count = -(-len(graph) // CHUNK_BYTES)
    label = f"{zlib.crc32(graph)},{device.replace('|', '_').replace(',', '_')},{time}"
    for index in range(count):
        piece = memoryview(graph)[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
        yield [_stamp(time), *_nested(4, [f"{label}|{index}|{count}|".encode(), piece])]


def encode_bare_graph(graph: bytes, time: int) -> Message:
    return [_stamp(time), *_nested(4, [graph])]


def core_metadata(step: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with every key that TensorFlow's readers insist on."""
    indexes = {"global_step": step, "session_run_index": step, "executor_step_index": step}
    return {**indexes, "input_names": [], "output_names": [], "target_nodes": [], **given}


def encode_metadata(metadata: Mapping[str, Any], time: int) -> Message:
    return [_stamp(time), proto.blob(6, proto.string(2, json.dumps(dict(metadata))))]


def encode_reply(changes: Iterable[tuple[int, Key]]) -> bytes:
    return b"".join(
        proto.blob(
            1,
            proto.integer(1, state)
            + proto.string(2, name)
            + proto.integer(3, slot)
            + proto.string(4, op),
        )
        for state, (name, slot, op) in changes
    )


def decode_reply(message: Bytes) -> list[tuple[int, Key]]:
    changes = []
    for data in proto.read(bytes(message), {1: MANY}, "reply", 4 * limits.NAMES).get(1, ()):
        found = proto.read(data, {1: VARINT, 2: BYTES, 3: VARINT, 4: BYTES}, "gate change")
        key = proto.text(found.get(2, b"")), found.get(3, 0), proto.text(found.get(4, b""))
        changes.append((found.get(1, 0), key))
    return changes


def whole_number(data: Mapping[str, Any], key: str, default: int, bits: int = 63) -> int:
    """A number of JSON from a peer, where it is one and fits."""
    number = data.get(key)
    return number if type(number) is int and 0 <= number < 1 << bits else default


def text_field(data: Mapping[str, Any], key: str) -> str:
    text = data.get(key)
    return proto.text(text.encode(errors="replace"), key) if isinstance(text, str) else ""


def step_of(metadata: Mapping[str, Any]) -> int:
    return whole_number(metadata, "global_step", whole_number(metadata, "session_run_index", 0))


class Plugin(NamedTuple):
    """A tensor's JSON. The fields after `index` are ours."""

    device: str
    chunks: int
    index: int  # type: ignore[assignment]
    gated: bool
    iteration: int | None
    run: str
    rank: int


@lru_cache(maxsize=4096)
def _read_plugin(metadata: bytes) -> Plugin:
    plugin = proto.read(metadata, {1: BYTES}, "tensor metadata").get(1, b"")
    content = proto.read(plugin, {2: BYTES}, "tensor metadata").get(2)
    data = json_object(content, "a tensor's metadata") if content else {}
    chunks, index = whole_number(data, "numChunks", 1) or 1, whole_number(data, "chunkIndex", 0)
    iteration = whole_number(data, "iteration", -1)
    return Plugin(
        *(text_field(data, "device"), chunks, index, data.get("gated") is not False),
        *(None if iteration < 0 else iteration, text_field(data, "run")),
        whole_number(data, "rank", 0, 31),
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
        plugin = _read_plugin(_small(found.get(9, b""), "a tensor's metadata"))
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
                where, plugin.index, plugin.chunks, pieces[0], size, (code, shape)
            )
            if pieces is None:
                return None
        if dtype and not missing:
            if any(pieces) or not count:
                value = (
                    _read_strings(pieces, shape, count)
                    if is_text
                    else arrays.numbers_from_bytes(dtype, shape, count, b"".join(pieces))
                )
            elif not (tensor.get(4) or any(map(tensor.get, (8, *_TYPED_VALUES)))):
                missing = UNINITIALIZED
            elif is_text or plugin.chunks > 1 or 8 in tensor:
                missing = f"{UNSUPPORTED}: its values are in the wrong field"
            else:
                value, missing = _read_listed(found[8], dtype.name, shape)
        has_step = step is not None and step < 1 << 62  # and so not negative
        event = TensorEvent(
            *(*key, plugin.device, dtype.name if dtype else "", shape, missing),
            *(plugin.run, plugin.rank, "", (step or 0) * has_step, plugin.iteration),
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
