"""HTTP/2 DATA frames, where h2 is too slow."""

import struct

from ..._core import limits
from ..._core.arrays import Bytes

_HEAD = struct.Struct(">IBI")  # length and type, flags, stream
_CLIENT_PREFACE_BYTES = 24
# Every peer accepts a frame of this size.
_JOINED_BYTES = 16 * limits.KIB


def data_head(size: int, stream: int) -> bytes:
    return _HEAD.pack(size << 8, 0, stream)


class Joiner:
    """Makes one frame of each run of small DATA frames on one stream, which means the same.

    TensorFlow sends a frame for each tensor, and h2 takes as long over it as we over the tensor.
    Everything else passes as it is, for h2 to judge.
    """

    def __init__(self, *, server: bool) -> None:
        self._until_head = _CLIENT_PREFACE_BYTES if server else 0
        self._half_head = b""

    def join(self, data: memoryview) -> Bytes:
        """Takes each read of a connection in turn."""
        if self._half_head:
            data = memoryview(self._half_head + data)
        parts: list[Bytes] = []
        passed, position = 0, self._until_head
        while position + _HEAD.size <= len(data):
            word, _, stream = _HEAD.unpack_from(data, position)
            bodies, after = _run_of_data(data, position, stream)
            if len(bodies) > 1:
                parts += data[passed:position], data_head(sum(map(len, bodies)), stream), *bodies
                passed = position = after
            else:
                position += _HEAD.size + (word >> 8)
        self._until_head, self._half_head = max(position - len(data), 0), bytes(data[position:])
        rest = data[passed:position]
        return b"".join([*parts, rest]) if parts else rest


def _run_of_data(data: memoryview, position: int, stream: int) -> tuple[list[Bytes], int]:
    """The bodies of the stream's whole, plain DATA frames from `position` on, and their end."""
    bodies: list[Bytes] = []
    end = min(len(data), position + _JOINED_BYTES)
    while (start := position + _HEAD.size) <= end:
        word, flags, number = _HEAD.unpack_from(data, position)
        after = start + (word >> 8)
        if word & 255 or flags or number != stream or after > end:
            break
        bodies.append(data[start:after])
        position = after
    return bodies, position
