"""A graph as a TensorFlow GraphDef. Each run with a publisher may need one, so it is quick."""

import math
from collections.abc import Iterator

from ..._core.errors import Unsupported
from ..._wire import proto
from ..._wire.messages import tf
from ..model._errors import blaming_node
from ..model._graph import BaseGraph, builder_of
from ..model._nodes import Node, input_names
from ..model._op_def import Attr
from ..model._registry import find_op
from ..model._values import parse_device
from ._attr_values import write_entry

LABEL = Attr("_kernel", "string")
_VERSIONS = tf.GraphDef(versions=tf.VersionDef(producer=175))
_OUTLINED_BYTES = 1024


def write_graph(graph: BaseGraph) -> Iterator[bytes]:
    """The message, in pieces."""
    for node in graph.nodes:
        # TensorFlow does not read a bare `GPU`.
        bare = node.device and "/" not in node.device
        yield _entry(graph, node, parse_device(node.device).name if bare else node.device, math.inf)
    yield bytes(_VERSIONS)


def outlines(graph: BaseGraph) -> dict[str, bytes]:
    """A GraphDef for each device, as tfdbg has them, without the values of large constants."""
    parts: dict[str, list[bytes]] = {}
    for node in graph.nodes:
        device = parse_device(node.assigned_device or node.device).name
        parts.setdefault(device, []).append(_entry(graph, node, device, _OUTLINED_BYTES))
    return {device: b"".join([*nodes, bytes(_VERSIONS)]) for device, nodes in parts.items()}


def _entry(graph: BaseGraph, node: Node, device: str, constant_bytes: float) -> bytes:
    """The field of a GraphDef that holds this node, without larger values than `constant_bytes`."""
    if builder_of(graph).onnx.tensors:
        raise Unsupported("an ONNX model cannot be written as a TensorFlow GraphDef")
    with blaming_node(node.name, node.op):
        fields = [proto.string(1, node.name), proto.string(2, node.op)]
        fields += [proto.string(3, name) for name in input_names(node)]
        fields.append(proto.string(4, device))
        for name, attr in find_op(graph.registry, node.op).attrs.items():
            if getattr(node.attrs[name], "nbytes", 0) <= constant_bytes:
                fields.append(write_entry(attr, node.attrs[name]))
        if node.label:
            fields.append(write_entry(LABEL, node.label))
    return proto.blob(1, b"".join(fields))
