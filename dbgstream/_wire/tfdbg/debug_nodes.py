"""The `__dbg_` nodes of a GraphDef: the only place where tfdbg lists what can be watched."""

import re
from collections.abc import Iterable
from typing import Any

from ..._core import limits
from ..._core.arrays import Bytes
from ..._core.events import Name
from .. import proto
from ..proto import BYTES, MANY, VARINT

_NODE = {1: BYTES, 2: BYTES, 3: MANY, 4: BYTES, 5: MANY}
_DEBUG_NODE = re.compile(r"__dbg_(.*):([0-9]{1,9})_[0-9]+_([^_]+)", re.DOTALL)
_OP = re.compile(r"[^_:]+")
_COPY_NODE = re.compile(r"__copy_(.*)_([0-9]+)", re.DOTALL)


def _text(data: Bytes) -> str:
    """Never raises: one odd name must not shut the gates of a whole graph."""
    return str(data, "utf-8", "replace")


def _fits(*texts: str) -> bool:
    return all(len(text.encode()) <= limits.NAME_BYTES for text in texts)


def _nodes(graph: Bytes) -> dict[str, dict[int, Any]]:
    # The debugger adds two nodes for each name.
    encoded = proto.read(memoryview(graph), {1: MANY}, "graph", 3 * limits.NAMES).get(1, ())
    nodes = (proto.read(data, _NODE, "graph node", limits.FIELDS) for data in encoded)
    return {_text(node.get(1, b"")): node for node in nodes}


def _is_gated(node: dict[int, Any]) -> bool:
    for data in node.get(5, ()):
        attribute = proto.read(data, {1: BYTES, 2: BYTES}, "attribute")
        if attribute.get(1) == b"gated_grpc":
            return bool(proto.read(attribute.get(2, b""), {5: VARINT}, "attribute").get(5))
    return False


def _original_inputs(node: dict[int, Any]) -> tuple[str, ...]:
    """As they were before the debugger put its own nodes in between."""
    inputs = []
    for text in filter(_fits, map(_text, node.get(3, ()))):
        if copy := _COPY_NODE.fullmatch(text):
            inputs.append(copy[1] if copy[2] == "0" else f"{copy[1]}:{copy[2]}")
        elif not text.startswith("^__dbg_"):
            inputs.append(text)
    return tuple(inputs)


def watched(graph: Bytes, device: str) -> list[tuple[Name, bool]]:
    """Each tensor that the graph publishes, and whether a gate applies to it."""
    nodes = _nodes(graph)
    found = []
    for text, node in nodes.items():
        if match := _DEBUG_NODE.fullmatch(text):
            source = nodes.get(match[1], {})
            kind, inputs = _text(source.get(2, b"")), _original_inputs(source)
            if _fits(match[1], match[3], kind):
                name = Name(match[1], int(match[2]), match[3], device, kind=kind, inputs=inputs)
                found.append((name, _is_gated(node)))
    return found


def with_gates(graph: bytes, names: Iterable[Name]) -> bytes:
    """`graph` with a gated debug node for each name, and a node for each name that it lacks."""
    present = set(_nodes(graph))
    gated = proto.blob(5, proto.string(1, "gated_grpc") + proto.blob(2, proto.integer(5, 1)))
    added = []
    for name in names:
        if ":" in name.name or not _OP.fullmatch(name.op):  # TensorFlow could not parse its node
            continue
        device = proto.string(4, name.device)
        if name.name not in present:
            present.add(name.name)
            inputs = b"".join(proto.string(3, text) for text in name.inputs)
            added.append(proto.string(1, name.name) + proto.string(2, name.kind) + inputs + device)
        debug_node = proto.string(1, f"__dbg_{name.name}:{name.slot}_0_{name.op}")
        source = proto.string(3, f"{name.name}:{name.slot}")
        added.append(debug_node + proto.string(2, name.op) + source + device + gated)
    return graph + b"".join(proto.blob(1, node) for node in added)
