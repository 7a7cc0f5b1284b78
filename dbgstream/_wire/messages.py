"""The generated messages, and the checks that betterproto leaves out."""

import math
from functools import cache
from typing import Any, NamedTuple, TypeVar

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
        # TensorFlow's messages come from the user's own files, and grow with the model.
        allowance = math.inf if kind.__module__ == tf.__name__ else limits.FIELDS
        _check(kind, memoryview(data), 1, allowance)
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


class _Field(NamedTuple):
    wires: frozenset[int] = frozenset(_WIRE_TYPES.values())
    nested: Any = None  # its class, if it is a message
    packs: bool = False


_UNKNOWN = _Field()


@cache
def _layout(kind: Any) -> dict[int, _Field]:
    layout = {}
    for name, field in kind._betterproto.meta_by_field_name.items():
        wire = _WIRE_TYPES[field.proto_type]
        packs = bool(field.repeated) and wire != proto.BYTES
        is_nested = field.proto_type in (betterproto2.TYPE_MESSAGE, betterproto2.TYPE_MAP)
        nested = kind._betterproto.cls_by_field[name] if is_nested else None
        wires = frozenset({wire, proto.BYTES} if packs else {wire})
        layout[field.number] = _Field(wires, nested, packs)
    return layout


def _check(kind: Any, data: memoryview, depth: int, allowance: float) -> float:
    """Returns what is left of the allowance of fields. Each packed byte may be one."""
    if depth > limits.NESTING:
        raise LimitExceeded(f"{kind.__name__} is past the nesting limit {limits.NESTING}")
    layout = _layout(kind)
    position = unknown = 0
    while position < len(data):
        tag, start = proto.read_varint(data, position)
        field, wire = tag >> 3, tag & 7
        wires, nested, packs = layout.get(field, _UNKNOWN)
        if wire not in wires or field == 0:
            raise ProtocolError(f"malformed {kind.__name__}: field {field} has wire type {wire}")
        if wire in (proto.FIXED32, proto.FIXED64):
            position = start + (4 if wire == proto.FIXED32 else 8)
        else:
            number, start = proto.read_varint(data, start)
            position = start + (number if wire == proto.BYTES else 0)
        if position > len(data):
            raise IndexError
        allowance -= 1 + packs * (position - start)
        if allowance < 0:
            raise proto.too_many_fields(kind.__name__, limits.FIELDS)
        if nested:
            allowance = _check(nested, data[start:position], depth + 1, allowance)
        unknown += field not in layout
        proto.check_skipped(unknown, kind.__name__)
    return allowance
