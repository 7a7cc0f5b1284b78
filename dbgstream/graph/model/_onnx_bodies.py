"""The one walk over the graphs and functions that are nested in an ONNX model."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto

Body: TypeAlias = GraphProto | FunctionProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The branches or the body of the node itself."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested_bodies(roots: Iterable[Body]) -> Iterator[Body]:
    """These, and every graph inside them."""
    pending = list(roots)
    while pending:
        body = pending.pop()
        yield body
        pending += [inner for node in body.node for inner in subgraphs(node)]


def nested_nodes(roots: Iterable[Body]) -> Iterator[NodeProto]:
    return (node for body in nested_bodies(roots) for node in body.node)
