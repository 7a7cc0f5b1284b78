"""A graph as a TensorFlow GraphDef. Each run with a publisher may need one, so it is quick."""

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


def write_graph(graph: Graph, outline: bool = False) -> Iterator[bytes]:
    """The message, in pieces. An outline has assigned devices, and no large constants."""
    for node in graph.nodes:
        if node._tensor_names or node._kernel:
            raise Unsupported("an ONNX model cannot be written as a TensorFlow GraphDef")
        with naming(node.name, node.op):
            yield proto.blob(1, b"".join(_fields(node, outline)))
    yield bytes(_VERSIONS)


def _fields(node: Node, outline: bool) -> Iterator[bytes]:
    yield proto.string(1, node.name) + proto.string(2, node.op)
    for name in input_names(node):
        yield proto.string(3, name)
    if outline:
        yield proto.string(4, parse_device(node.assigned_device or node.device)[1])
    elif node.device:
        # TensorFlow does not read a bare `GPU`.
        yield proto.string(4, node.device if "/" in node.device else parse_device(node.device)[1])
    for name, attr in node.graph.registry._op(node.op).attrs.items():
        value = node.attrs[name]
        if not outline or getattr(value, "nbytes", 0) <= _OUTLINED_BYTES:
            yield write_entry(attr, value)
    if node.label:
        yield write_entry(LABEL, node.label)
