"""Protobuf's wire format, for the messages that are too frequent for betterproto."""

import sys
from collections.abc import Mapping
from typing import Any

from .._core import limits
from .._core.arrays import Bytes
from .._core.errors import LimitExceeded, ProtocolError

# The wire types, and one kind of our own: length-delimited and repeated.
VARINT, FIXED64, BYTES, FIXED32, MANY = 0, 1, 2, 5, 10
_ONE_BYTE = [bytes([number]) for number in range(128)]


def varint(number: int) -> bytes:
    if 0 <= number < 128:
        return _ONE_BYTE[number]
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def integer(field: int, number: int) -> bytes:
    return varint(field << 3) + varint(number)


def head(field: int, size: int) -> bytes:
    """What precedes `size` bytes of a length-delimited field."""
    return varint(field << 3 | BYTES) + varint(size)


def blob(field: int, data: Bytes) -> bytes:
    return head(field, len(data)) + data


def string(field: int, text: str) -> bytes:
    return blob(field, text.encode()) if text else b""


def signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def text(data: Bytes, what: str = "a name") -> str:
    if len(data) > limits.NAME_BYTES:
        raise LimitExceeded(
            f"{what} of {len(data)} bytes is past the name limit {limits.NAME_BYTES}"
        )
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise ProtocolError(f"{what} is not valid UTF-8") from None


def read_varint(data: Bytes, position: int) -> tuple[int, int]:
    """The number and the position after it. Raises IndexError at the end of `data`."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number & (1 << 64) - 1, position
    raise ProtocolError("malformed message: a number is longer than 10 bytes")


def read(
    data: Bytes, layout: Mapping[int, int], what: str, most: int = sys.maxsize
) -> dict[int, Any]:
    """The fields that `layout` lists with their kinds, as numbers and slices of `data`.

    A field may repeat `most` times: two bytes of it can cost two hundred to hold.
    """
    found: dict[int, Any] = {}
    position, end, skipped = 0, len(data), 0
    value: Any
    try:
        while position < end:
            tag = data[position]
            position += 1
            if tag > 127:
                tag, position = read_varint(data, position - 1)
            field, wire = tag >> 3, tag & 7
            if wire == BYTES or wire == VARINT:  # noqa: SIM109
                value = data[position]
                position += 1
                if value > 127:
                    if (upper := data[position]) < 128:  # as most lengths are: spare the call
                        value, position = value - 128 | upper << 7, position + 1
                    else:
                        value, position = read_varint(data, position - 1)
                if wire:
                    value, position = data[position : position + value], position + value
            elif wire in (FIXED64, FIXED32):
                size = 8 if wire == FIXED64 else 4
                value, position = data[position : position + size], position + size
            else:
                raise ProtocolError(f"malformed {what}: field {field} has wire type {wire}")
            kind = layout.get(field)
            if kind == wire and field not in found:
                found[field] = value
            elif kind == MANY and wire == BYTES:
                values = found.setdefault(field, [])
                values.append(value)
                if len(values) > most:
                    raise too_many_fields(what, most)
            elif field == 0 or kind not in (None, wire):
                raise ProtocolError(f"malformed {what}: field {field} has wire type {wire}")
            else:
                if kind is not None:
                    found[field] = value
                skipped += 1
                check_skipped(skipped, what)
    except IndexError:
        position = end + 1
    if position > end:
        raise ProtocolError(f"truncated {what}: it ends inside a field, after {end} bytes")
    return found


def too_many_fields(what: str, most: int) -> LimitExceeded:
    return LimitExceeded(f"{what} is past the field limit {most}")


def check_skipped(count: int, what: str) -> None:
    if count > limits.UNKNOWN_FIELDS:
        raise LimitExceeded(f"{what} is past the unknown field limit {limits.UNKNOWN_FIELDS}")
