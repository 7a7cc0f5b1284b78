"""A graph as a TensorFlow GraphDef. Each run with a publisher may need one, so it is quick."""

import math
from collections.abc import Iterator

from .._core.errors import Unsupported
from .._wire import proto
from .._wire.messages import tf
from ._attr_values import write_entry
from ._graph import Graph, naming
from ._nodes import Node, input_names
from ._op_def import Attr
from ._registry import parse_device

LABEL = Attr("_kernel", "string")
_VERSIONS = tf.GraphDef(versions=tf.VersionDef(producer=175))
_OUTLINED_BYTES = 1024


def write_graph(graph: Graph) -> Iterator[bytes]:
    """The message, in pieces."""
    for node in graph.nodes:
        # TensorFlow does not read a bare `GPU`.
        bare = node.device and "/" not in node.device
        yield _entry(node, parse_device(node.device)[1] if bare else node.device, math.inf)
    yield bytes(_VERSIONS)


def outlines(graph: Graph) -> dict[str, bytes]:
    """A GraphDef for each device, as tfdbg has them, without the values of large constants."""
    parts: dict[str, list[bytes]] = {}
    for node in graph.nodes:
        device = parse_device(node.assigned_device or node.device)[1]
        parts.setdefault(device, []).append(_entry(node, device, _OUTLINED_BYTES))
    return {device: b"".join([*nodes, bytes(_VERSIONS)]) for device, nodes in parts.items()}


def _entry(node: Node, device: str, constant_bytes: float) -> bytes:
    if node._tensor_names or node._kernel:
        raise Unsupported("an ONNX model cannot be written as a TensorFlow GraphDef")
    with naming(node.name, node.op):
        return proto.blob(1, b"".join(_fields(node, device, constant_bytes)))


def _fields(node: Node, device: str, constant_bytes: float) -> Iterator[bytes]:
    yield proto.string(1, node.name) + proto.string(2, node.op)
    for name in input_names(node):
        yield proto.string(3, name)
    yield proto.string(4, device)
    for name, attr in node.graph.registry._op(node.op).attrs.items():
        value = node.attrs[name]
        if getattr(value, "nbytes", 0) <= constant_bytes:
            yield write_entry(attr, value)
    if node.label:
        yield write_entry(LABEL, node.label)
