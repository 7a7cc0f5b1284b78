"""Builds a graph from a TensorFlow GraphDef.

Functions are inlined, and While and If become dataflow, so that every inner tensor can be watched.

A node keeps the name that the file gives it. Names are therefore reserved before any is built,
so that no node that inlining adds can take one.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._core import limits
from ..._core.arrays import Bytes
from ..._core.errors import InvalidArgument, LimitExceeded, ProtocolError, Unsupported
from ..._core.refs import parse_input
from ..._wire import proto
from ..._wire.messages import parse, tf
from ..._wire.proto import BYTES, MANY
from ..model._control_flow import close_loop, cond, while_loop
from ..model._errors import blaming_node
from ..model._graph import BaseGraph, builder_of
from ..model._nodes import Node, Output, specs_of
from ..model._order import topological
from ..model._registry import find_op
from ._attr_values import from_value, read_value
from ._graphdef_writer import LABEL

# The attributes that name each op's functions.
_FUNCTIONAL = {
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
}


class _Source(NamedTuple):
    """One entry in a node's inputs."""

    text: str
    node: str
    argument: str
    index_in_argument: int
    is_control: bool


@dataclass(eq=False, slots=True)
class _NodeDef:
    name: str
    op: str
    inputs: Sequence[_Source]
    device: str
    attrs: Mapping[str, tf.AttrValue]


def read_graph(graph: BaseGraph, data: Bytes) -> None:
    found = proto.read(memoryview(data), {1: MANY, 2: BYTES, 4: BYTES}, "GraphDef")
    definitions = list(map(_read_node, found.get(1, ())))
    if not definitions:
        raise ProtocolError("it holds no nodes")
    library = parse(tf.FunctionDefLibrary, found.get(2, b"")).function
    reader = _Reader(graph, {f.signature.name: f for f in library if f.signature})
    reader.check_ops(definitions)
    reader.add_all(definitions, {})


def _read_node(data: Bytes) -> _NodeDef:
    # Not betterproto, which takes half a millisecond for each node.
    found = proto.read(data, {1: BYTES, 2: BYTES, 3: MANY, 4: BYTES, 5: MANY}, "node")
    name, op, device = (proto.text(found.get(field, b"")) for field in (1, 2, 4))
    if not name or not op:
        raise ProtocolError("a node lacks its name or its op")
    entries = (proto.read(entry, {1: BYTES, 2: BYTES}, "attribute") for entry in found.get(5, ()))
    attrs = {proto.text(entry.get(1, b"")): read_value(entry.get(2, b"")) for entry in entries}
    inputs = [_parse_source(proto.text(x)) for x in found.get(3, ())]
    return _NodeDef(name, op, inputs, device, attrs)


def _body(function: tf.FunctionDef) -> list[_NodeDef]:
    return [
        _NodeDef(n.name, n.op, list(map(_parse_source, n.input)), n.device, n.attr)
        for n in function.node_def
    ]


class _Edges(NamedTuple):
    data: list[Output]
    controls: list[Node]


def _parse_source(text: str) -> _Source:
    """Reads `^node`, `node`, `node:slot`, or in a function `node:argument:index`."""
    ref, is_control = parse_input(text, ())
    node, colon, argument = ref.name.partition(":")
    if colon and not argument.isidentifier():
        raise ProtocolError(f"{text!r} is not the name of an input")
    return _Source(text, node, argument, ref.slot, is_control)


class _Reader:
    def __init__(self, graph: BaseGraph, library: Mapping[str, tf.FunctionDef]) -> None:
        self._graph, self._builder, self._library = graph, builder_of(graph), library

    def _callees(self, definition: _NodeDef) -> list[str]:
        if definition.op in self._library:
            return [definition.op]
        names = []
        for attr in _FUNCTIONAL.get(definition.op, ()):
            called = definition.attrs.get(attr, tf.AttrValue()).func
            if called is None or called.name not in self._library:
                raise ProtocolError(f"node {definition.name!r} calls a function that is missing")
            names.append(called.name)
        return names

    def check_ops(self, definitions: Sequence[_NodeDef]) -> None:
        """Refuses unknown ops all at once, and calls that would inline without end."""
        unknown: dict[str, str] = {}
        sizes: dict[str, int] = {}

        def size(body: Sequence[_NodeDef], depth: int) -> int:
            if depth > limits.NESTING:
                raise LimitExceeded(f"function calls are past the nesting limit {limits.NESTING}")
            total = len(body)
            for definition in body:
                callees = self._callees(definition)
                if not callees and definition.op not in self._graph.registry:
                    unknown.setdefault(definition.op, definition.name)
                for name in callees:
                    if name not in sizes:
                        sizes[name] = size(_body(self._library[name]), depth + 1)
                    total += sizes[name]
            return total

        total = size(definitions, 0)
        if unknown:
            listed = ", ".join(f"{op} (node {unknown[op]!r})" for op in sorted(unknown))
            variables = any(op.startswith(("Var", "ReadVariable")) for op in unknown)
            advice = "; freeze its variables into constants" if variables else ""
            raise Unsupported(f"unsupported ops: {listed}{advice}")
        if total > limits.NAMES:
            raise LimitExceeded(f"{total} nodes is past the limit of {limits.NAMES} names")

    def add_all(
        self, definitions: Sequence[_NodeDef], arguments: Mapping[str, Output]
    ) -> dict[str, Node]:
        """Builds the nodes of the file, or of one call of a function, and returns them by name."""
        by_name = {definition.name: definition for definition in definitions}
        followers: dict[_NodeDef, list[_NodeDef]] = {d: [] for d in definitions}
        back_edges: dict[_NodeDef, dict[int, str]] = {}  # of a Merge: position and NextIteration
        for definition in definitions:
            if by_name[definition.name] is not definition:
                raise InvalidArgument(f"two nodes are named {definition.name!r}")
            for position, (text, name, _, _, is_control) in enumerate(definition.inputs):
                source = by_name.get(name)
                if source is None:
                    if name not in arguments:
                        raise InvalidArgument(f"input {text!r} of {definition.name!r} is missing")
                elif source.op == "NextIteration" and definition.op == "Merge" and not is_control:
                    back_edges.setdefault(definition, {})[position] = name
                else:
                    followers[source].append(definition)
        nodes: dict[str, Node] = {}
        builder = self._builder
        reserved = {builder.context.prefix + name for name in by_name} - builder.reserved
        builder.reserved |= reserved
        for definition in topological(definitions, followers.__getitem__, lambda d: d.name):
            back = back_edges.get(definition, {})
            forward = [x for index, x in enumerate(definition.inputs) if index not in back]
            with blaming_node(definition.name, definition.op):
                inputs, controls = self._resolve_all(forward, nodes, arguments)
            for position in back:
                inputs[position:position] = inputs[:1]  # a stand-in, until the loop is closed
            node = nodes[definition.name] = self._add(definition, inputs, controls, reserved)
            if back:  # the shape may change from one iteration to the next
                specs_of(node)[0].shape = None
        for definition, back in back_edges.items():
            for position, name in back.items():
                close_loop(nodes[definition.name], position, Output(nodes[name]))
        return nodes

    def _resolve_all(
        self, sources: Iterable[_Source], nodes: Mapping[str, Node], arguments: Mapping[str, Output]
    ) -> _Edges:
        edges = _Edges([], [])
        for text, name, argument, slot, is_control in sources:
            if name not in nodes and name not in arguments:
                raise InvalidArgument(f"{text!r} is missing")
            if is_control:
                edges.controls.append(nodes[name] if name in nodes else arguments[name].node)
            elif name in nodes:
                first = self._first_slot(nodes[name], argument) if argument else 0
                edges.data.append(nodes[name].output(first + slot))
            else:
                edges.data.append(arguments[name])
        return edges

    def _first_slot(self, node: Node, argument: str) -> int:
        op = find_op(self._graph.registry, node.op)
        if len(op.outputs) == 1:
            return 0
        earlier = itertools.takewhile(lambda arg: arg.name != argument, op.outputs)
        return sum(len(op.arg_dtypes(arg, node.attrs)) for arg in earlier)

    def _add(
        self, definition: _NodeDef, inputs: list[Output], controls: list[Node], reserved: set[str]
    ) -> Node:
        graph, op, label = self._graph, definition.op, ""
        attrs: dict[str, object] = {}
        callees = self._callees(definition)
        if callees:
            # A last node under the call's own name keeps `name:slot` meaning what it did.
            with blaming_node(definition.name, op), graph.control_dependencies(controls):
                inputs, controls = self._lower(definition, callees, inputs)
            op = "IdentityN" if inputs else "NoOp"
        else:
            declared = find_op(graph.registry, op).attrs
            with blaming_node(definition.name, op):
                for name, value in definition.attrs.items():
                    if name == LABEL.name:
                        label = LABEL.convert(from_value(LABEL, value))
                    elif name in declared:
                        attrs[name] = from_value(declared[name], value)
                    elif not name.startswith("_"):
                        raise Unsupported(f"unsupported attribute {name!r}")
        self._builder.reserved -= reserved & {self._builder.context.prefix + definition.name}
        device = definition.device
        return self._builder.build(op, definition.name, inputs, attrs, controls, device, label)

    def _lower(self, definition: _NodeDef, callees: Sequence[str], inputs: list[Output]) -> _Edges:
        """Builds a call, a While or an If from plain nodes, and returns the edges out of them."""
        graph, name = self._graph, definition.name
        if len(callees) == 1:
            with graph.scope(name):
                return self._inline(callees[0], inputs)

        def results(callee: str, *arguments: Output) -> list[Output]:
            outputs, effects = self._inline(callee, arguments)
            first = outputs[0] if outputs else graph.constant(True)
            if effects:
                first = graph.add("Identity", [first], control_inputs=effects).output()
            return [first, *outputs[1:]]

        if not inputs:
            raise InvalidArgument("it has no inputs")
        first, second = (functools.partial(results, callee) for callee in callees)
        if "While" in definition.op:
            any_shapes = [None] * len(inputs)
            outputs = while_loop(first, second, inputs, name=name, shape_invariants=any_shapes)
        else:
            pred, *rest = inputs
            outputs = cond(pred, lambda: first(*rest), lambda: second(*rest), name=name)
        return _Edges(outputs, [])

    def _inline(self, callee: str, inputs: Sequence[Output]) -> _Edges:
        """The function's results, and the nodes that must run for their effects."""
        function = self._library[callee]
        signature = function.signature or tf.OpDef()
        if len(inputs) != len(signature.input_arg):
            raise InvalidArgument(f"function {callee!r} does not take {len(inputs)} input(s)")
        arguments = {arg.name: x for arg, x in zip(signature.input_arg, inputs, strict=True)}
        nodes = self.add_all(_body(function), arguments)
        returned = [function.ret.get(arg.name, "") for arg in signature.output_arg]
        effects = [f"^{name}" for name in function.control_ret.values()]
        return self._resolve_all(map(_parse_source, returned + effects), nodes, arguments)
