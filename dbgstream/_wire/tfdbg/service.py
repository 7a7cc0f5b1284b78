"""tfdbg's service, and the replies by which it changes a client's gates."""

from collections.abc import Iterable

from ..._core import limits
from ..._core.arrays import Bytes
from .. import proto
from ..proto import BYTES, MANY, VARINT

SERVICE = "/tensorflow.EventListener/"

DISABLED, READ_ONLY, READ_WRITE = 1, 2, 3
Key = tuple[str, int, str]  # name, slot, op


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
