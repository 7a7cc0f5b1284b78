"""The generated messages, and the checks that betterproto leaves out."""

from functools import cache
from typing import Any, TypeVar

import betterproto2

from .._core import limits
from .._core.arrays import Bytes
from .._core.errors import LimitExceeded, ProtocolError
from . import proto
from .generated import tensorflow as tf
from .generated.dbgstream import v1
from .generated.grpc.health import v1 as health

__all__ = ["health", "parse", "tf", "v1"]

M = TypeVar("M", bound=betterproto2.Message)


def _field_default(message: Any, name: str) -> Any:
    return message._betterproto.default_gen[name]()


# betterproto's own version swaps the warning filters, which erases those of other threads.
for _module in (health, tf, v1):
    for _name in _module.__all__:
        if issubclass(getattr(_module, _name), betterproto2.Message):
            getattr(_module, _name)._get_field_default = _field_default


def parse(kind: type[M], data: Bytes) -> M:
    """Refuses what betterproto would misread, or take minutes or a deep stack to read."""
    try:
        _check(kind, memoryview(data), 1)
        return kind.parse(bytes(data))
    except IndexError:
        raise ProtocolError(f"truncated {kind.__name__}: it ends inside a field") from None
    except (ProtocolError, LimitExceeded, MemoryError):
        raise
    except Exception as error:
        raise ProtocolError(f"malformed {kind.__name__}: {error}") from None


_WIRE_TYPES = {
    name: wire
    for wire, names in (
        (proto.VARINT, betterproto2.WIRE_VARINT_TYPES),
        (proto.FIXED32, betterproto2.WIRE_FIXED_32_TYPES),
        (proto.FIXED64, betterproto2.WIRE_FIXED_64_TYPES),
        (proto.BYTES, betterproto2.WIRE_LEN_DELIM_TYPES),
    )
    for name in names
}


@cache
def _layout(kind: Any) -> dict[int, tuple[set[int], Any]]:
    """Per field number: the wire types it may have, and its class if it is a message."""
    layout = {}
    for name, field in kind._betterproto.meta_by_field_name.items():
        wires = {_WIRE_TYPES[field.proto_type]} | ({proto.BYTES} if field.repeated else set())
        nested = field.proto_type in (betterproto2.TYPE_MESSAGE, betterproto2.TYPE_MAP)
        layout[field.number] = wires, kind._betterproto.cls_by_field[name] if nested else None
    return layout


def _check(kind: Any, data: memoryview, depth: int) -> None:
    if depth > limits.NESTING:
        raise LimitExceeded(f"{kind.__name__} is past the nesting limit {limits.NESTING}")
    layout = _layout(kind)
    position = unknown = 0
    while position < len(data):
        tag, start = proto.read_varint(data, position)
        field, wire = tag >> 3, tag & 7
        wires, nested = layout.get(field, (_WIRE_TYPES.values(), None))
        if wire not in wires or field == 0:
            raise ProtocolError(f"malformed {kind.__name__}: field {field} has wire type {wire}")
        if wire in (proto.FIXED32, proto.FIXED64):
            position = start + (4 if wire == proto.FIXED32 else 8)
        else:
            number, start = proto.read_varint(data, start)
            position = start + (number if wire == proto.BYTES else 0)
        if position > len(data):
            raise IndexError
        if nested:
            _check(nested, data[start:position], depth + 1)
        unknown += field not in layout
        proto.check_skipped(unknown, kind.__name__)
