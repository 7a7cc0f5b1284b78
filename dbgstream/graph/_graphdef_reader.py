"""Builds a graph from a TensorFlow GraphDef.

Functions are inlined, and While and If become dataflow, so that every inner tensor can be watched.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core import limits
from .._core.arrays import Bytes
from .._core.errors import InvalidArgument, LimitExceeded, ProtocolError, Unsupported
from .._wire import proto
from .._wire.messages import parse, tf
from .._wire.proto import BYTES, MANY
from ._attr_values import from_value, read_value
from ._control_flow import cond, while_loop
from ._graph import Graph, naming
from ._graphdef_writer import LABEL
from ._nodes import Node, Output
from ._order import topological

# The attributes that name each op's functions.
_FUNCTIONAL = {
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
}
# `^node`, `node`, `node:slot`, or in a function `node:argument:index`.
_INPUT = re.compile(r"(\^?)([^:]*)(?::([A-Za-z_]\w*))?(?::([0-9]{1,9}))?")


@dataclass(eq=False, slots=True)
class _Definition:
    name: str
    op: str
    inputs: Sequence[str]
    device: str
    attrs: Mapping[str, tf.AttrValue]


def read_graph(graph: Graph, data: Bytes) -> None:
    found = proto.read(memoryview(data), {1: MANY, 2: BYTES, 4: BYTES}, "GraphDef")
    definitions = list(map(_read_node, found.get(1, ())))
    if not definitions:
        raise ProtocolError("it holds no nodes")
    library = parse(tf.FunctionDefLibrary, found.get(2, b"")).function
    reader = _Reader(graph, {f.signature.name: f for f in library if f.signature})
    reader.check_ops(definitions)
    reader.add_all(definitions, {})


def _read_node(data: Bytes) -> _Definition:
    # Not betterproto, which takes half a millisecond for each node.
    found = proto.read(data, {1: BYTES, 2: BYTES, 3: MANY, 4: BYTES, 5: MANY}, "node")
    name, op, device = (proto.text(found.get(field, b"")) for field in (1, 2, 4))
    if not name or not op:
        raise ProtocolError("a node lacks its name or its op")
    entries = (proto.read(entry, {1: BYTES, 2: BYTES}, "attribute") for entry in found.get(5, ()))
    attrs = {proto.text(entry.get(1, b"")): read_value(entry.get(2, b"")) for entry in entries}
    return _Definition(name, op, list(map(proto.text, found.get(3, ()))), device, attrs)


def _body(function: tf.FunctionDef) -> list[_Definition]:
    return [_Definition(n.name, n.op, n.input, n.device, n.attr) for n in function.node_def]


def _split(text: str) -> tuple[bool, str, str | None, int]:
    match = _INPUT.fullmatch(text)
    if not match:
        raise ProtocolError(f"{text!r} is not the name of an input")
    return bool(match[1]), match[2], match[3], int(match[4] or 0)


class _Reader:
    def __init__(self, graph: Graph, library: Mapping[str, tf.FunctionDef]) -> None:
        self._graph, self._library = graph, library

    def _callees(self, definition: _Definition) -> list[str]:
        if definition.op in self._library:
            return [definition.op]
        names = []
        for attr in _FUNCTIONAL.get(definition.op, ()):
            called = definition.attrs.get(attr, tf.AttrValue()).func
            if called is None or called.name not in self._library:
                raise ProtocolError(f"node {definition.name!r} calls a function that is missing")
            names.append(called.name)
        return names

    def check_ops(self, definitions: Sequence[_Definition]) -> None:
        """Refuses unknown ops all at once, and calls that would inline without end."""
        unknown: dict[str, str] = {}
        sizes: dict[str, int] = {}

        def size(body: Sequence[_Definition], depth: int) -> int:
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
            raise Unsupported(
                f"unsupported ops: {listed}" + "; freeze its variables into constants" * variables
            )
        if total > limits.NAMES:
            raise LimitExceeded(f"{total} nodes is past the limit of {limits.NAMES} names")

    def add_all(
        self, definitions: Sequence[_Definition], arguments: Mapping[str, Output]
    ) -> dict[str, Node]:
        by_name = {definition.name: definition for definition in definitions}
        followers: dict[_Definition, list[_Definition]] = {d: [] for d in definitions}
        back_edges: dict[_Definition, dict[int, str]] = {}
        for definition in definitions:
            if by_name[definition.name] is not definition:
                raise InvalidArgument(f"two nodes are named {definition.name!r}")
            for position, text in enumerate(definition.inputs):
                source = by_name.get(name := _split(text)[1])
                if source is None:
                    if name not in arguments:
                        raise InvalidArgument(f"input {text!r} of {definition.name!r} is missing")
                elif (source.op, definition.op, text[0] == "^") == (
                    "NextIteration",
                    "Merge",
                    False,
                ):
                    back_edges.setdefault(definition, {})[position] = name
                else:
                    followers[source].append(definition)
        nodes: dict[str, Node] = {}
        # Lowering adds nodes under a call's name, where the file may have its own.
        reserved = {self._graph._prefix + name for name in by_name} - self._graph._reserved
        self._graph._reserved |= reserved
        for definition in topological(definitions, followers.__getitem__, lambda d: d.name):
            back = back_edges.get(definition, {})
            texts = [text for index, text in enumerate(definition.inputs) if index not in back]
            with naming(definition.name, definition.op):
                sources = [self._resolve(text, nodes, arguments) for text in texts]
            inputs = [source for source in sources if isinstance(source, Output)]
            for position in back:
                inputs[position:position] = inputs[:1]
            controls = [source for source in sources if isinstance(source, Node)]
            node = nodes[definition.name] = self._add(definition, inputs, controls, reserved)
            if back:  # the shape may change from one iteration to the next
                node._shapes = (None, ())
        for definition, back in back_edges.items():
            for position, name in back.items():
                self._graph._close_loop(nodes[definition.name], position, Output(nodes[name]))
        return nodes

    def _resolve(
        self, text: str, nodes: Mapping[str, Node], arguments: Mapping[str, Output]
    ) -> Output | Node:
        is_control, name, argument, index = _split(text)
        if name not in nodes:
            if name not in arguments:
                raise InvalidArgument(f"{text!r} is missing")
            return arguments[name].node if is_control else arguments[name]
        node = nodes[name]
        if is_control:
            return node
        op = self._graph.registry._op(node.op)
        if argument and len(op.outputs) > 1:
            for arg in op.outputs:
                if arg.name == argument:
                    break
                index += len(op.arg_dtypes(arg, node.attrs))
        return node.output(index)

    def _add(
        self,
        definition: _Definition,
        inputs: list[Output],
        controls: list[Node],
        reserved: set[str],
    ) -> Node:
        graph, op, label = self._graph, definition.op, ""
        attrs: dict[str, Any] = {}
        if callees := self._callees(definition):
            # A last node under the call's own name keeps `name:slot` meaning what it did.
            with naming(definition.name, op), graph.control_dependencies(controls):
                inputs, controls = self._lower(definition, callees, inputs)
            op = "IdentityN" if inputs else "NoOp"
        else:
            declared = graph.registry._op(op).attrs
            with naming(definition.name, op):
                for name, value in definition.attrs.items():
                    if name == LABEL.name:
                        label = LABEL.convert(from_value(LABEL, value))
                    elif name in declared:
                        attrs[name] = from_value(declared[name], value)
                    elif not name.startswith("_"):
                        raise Unsupported(f"unsupported attribute {name!r}")
        name = graph._prefix + definition.name
        if name in reserved:
            graph._reserved.remove(name)
        controls = [*graph._controls, *controls]
        return graph._build(op, name, inputs, attrs, controls, definition.device, label)

    def _lower(
        self, definition: _Definition, callees: Sequence[str], inputs: list[Output]
    ) -> tuple[list[Output], list[Node]]:
        graph, name = self._graph, definition.name
        if len(callees) == 1:
            with graph.scope(name):
                return self._inline(callees[0], inputs)

        def results(callee: str, arguments: Sequence[Output]) -> list[Output]:
            outputs, effects = self._inline(callee, arguments)
            first = outputs[0] if outputs else graph.constant(True)
            if effects:
                first = graph.add("Identity", [first], control_inputs=effects).output()
            return [first, *outputs[1:]]

        if not inputs:
            raise InvalidArgument("it has no inputs")
        if "While" in definition.op:
            return while_loop(
                lambda *variables: results(callees[0], variables),
                lambda *variables: results(callees[1], variables),
                inputs,
                name=name,
                shape_invariants=[None] * len(inputs),
            ), []
        return cond(
            inputs[0],
            lambda: results(callees[0], inputs[1:]),
            lambda: results(callees[1], inputs[1:]),
            name=name,
        ), []

    def _inline(self, callee: str, inputs: Sequence[Output]) -> tuple[list[Output], list[Node]]:
        """The function's results, and the nodes that must run for their effects."""
        function = self._library[callee]
        signature = function.signature or tf.OpDef()
        if len(inputs) != len(signature.input_arg):
            raise InvalidArgument(f"function {callee!r} does not take {len(inputs)} input(s)")
        arguments = {arg.name: x for arg, x in zip(signature.input_arg, inputs, strict=True)}
        nodes = self.add_all(_body(function), arguments)
        returned = [function.ret.get(arg.name, "") for arg in signature.output_arg]
        effects = [f"^{name}" for name in function.control_ret.values()]
        ends = [self._resolve(text, nodes, arguments) for text in returned + effects]
        return [x for x in ends if isinstance(x, Output)], [x for x in ends if isinstance(x, Node)]
