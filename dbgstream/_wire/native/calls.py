"""The native protocol's methods, and its small messages to and from our own types."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar

from ..._core import limits
from ..._core.arrays import Bytes
from ..._core.errors import ProtocolError
from ..._core.events import TensorEvent
from ..._core.finding import Finding
from ..._core.rules import ActiveRule, Rule, rule_fields
from .. import proto
from ..grpc.stream import Stream
from ..messages import parse, v1
from .batch import Decoder, Encoder, Message, Origin
from .entries import RawEntry, json_object

VERSION = 2
TICKET = "dbgstream-ticket"
INGEST = "/dbgstream.v1.Ingest/"
CONTROL = "/dbgstream.v1.Control/"
HEARTBEAT_SECONDS = 1.0

T = TypeVar("T")


def convert(source: Any, kind: type[T], /, **given: Any) -> T:
    """Copies the fields of `kind` by name: ours hold tuples where messages hold lists."""
    sequence = list if hasattr(kind, "parse") else tuple
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in given:
            value = getattr(source, field.name)
            given[field.name] = sequence(value) if isinstance(value, list | tuple) else value
    return kind(**given)


def rule_message(rule: Rule) -> v1.Rule:
    return convert(rule, v1.Rule) if isinstance(rule, ActiveRule) else v1.Rule(**rule_fields(rule))


def encode_finding(finding: Finding) -> bytes:
    """Without what only a replay needs, which can be large."""
    return json.dumps(replace(finding, arguments={}, recipe={}).to_json()).encode()


def decode_finding(data: bytes) -> Finding:
    return Finding.from_json(json_object(data, "a finding"))


def short_text(text: str) -> str:
    """Someone else's words, fit to go into a message."""
    return text[: limits.KIB].encode(errors="replace").decode()


def wrap_tensor(entry: RawEntry, field: int) -> Iterator[Message]:
    """One tensor as messages whose `field` holds an encoded batch."""
    for batch in Encoder().encode([entry]):
        yield [proto.head(field, sum(map(len, batch))), *batch]


class TensorReader:
    """Puts together what `wrap_tensor` cut up."""

    def __init__(self, origin: Origin | None = None) -> None:
        self._decoder = Decoder(origin)

    def add(self, batch: Bytes) -> TensorEvent | None:
        _, items = self._decoder.decode(batch)
        if self._decoder.is_between_entries:
            if len(items) != 1 or not isinstance(items[0], TensorEvent):
                raise ProtocolError("a pause must hold exactly one tensor")
            return items[0]
        return None


async def receive(stream: Stream, kind: type[T]) -> T:
    return parse(kind, await stream.receive_one())  # type: ignore[type-var]


async def request(stream: Stream, kind: type[T]) -> T:
    """`receive`, for a control message, which has a lower limit."""
    stream.limit = limits.CONTROL_MESSAGE_BYTES
    return await receive(stream, kind)


async def send_all(stream: Stream, messages: Iterable[Message]) -> None:
    """Gives other tasks a turn after each."""
    for message in messages:
        await stream.send(*message)
        await asyncio.sleep(0)
