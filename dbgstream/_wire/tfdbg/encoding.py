"""Tensors, graphs and core metadata as tfdbg's events, encoded by hand for speed."""

import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..._core import arrays, dtypes, limits
from ..._core.errors import LimitExceeded, Unsupported
from ..._core.events import (
    OPAQUE,
    UNINITIALIZED,
    TensorEvent,
)
from ..._core.refs import split_key
from .. import proto
from ..native.batch import Message

CHUNK_BYTES = 4_096_000
_DOUBLE = struct.Struct("<d")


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


def encode_metadata(metadata: Mapping[str, Any], time: int) -> Message:
    return [_stamp(time), proto.blob(6, proto.string(2, json.dumps(dict(metadata))))]
