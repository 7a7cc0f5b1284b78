"""Reads a traced graph: its ops in an order to run them in, and the graphs inside them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .. import _compat
from .._compat import Function, Graph, Operation
from .traced import notes_of

CALLS = "PartitionedCall", "StatefulPartitionedCall"
BRANCHES = "If", "StatelessIf", "Case", "StatelessCase"
LOOPS = "While", "StatelessWhile"
# These take a variable first, and touch nothing but variables.
VARIABLE_OP = re.compile(r"(Read|Assign\w*)VariableOp|VariableShape|Resource\w+|Rng\w*Skip")
# The name of the ops of `tap`.
TAP = "dbgstream_tap"

_FUNCTION_ATTRIBUTES = "f", "then_branch", "else_branch", "branches", "cond", "body"


@dataclass(slots=True)
class Node:
    """An op, with what is slow to ask it. Tensors go by their names."""

    op: Operation
    type: str
    number: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[Any, ...] | None = None
    constant: Any = None

    def eager_attributes(self) -> tuple[Any, ...]:
        if self.attributes is None:
            pairs = [
                (each.name, _eager_attribute(each.type, self.op.get_attr(each.name)))
                for each in self.op.op_def.attr
            ]
            self.attributes = tuple(item for pair in pairs for item in pair)
        return self.attributes


def _eager_attribute(kind: str, value: Any) -> Any:
    if kind.startswith("list("):
        return [_eager_attribute(kind[5:-1], each) for each in value]
    if kind == "shape":
        return None if value.unknown_rank else [size.size for size in value.dim]
    return value.as_datatype_enum if kind == "type" else value


def nodes_of(graph: Graph) -> list[Node]:
    """Taking a gradient adds to a graph, and may give an op inputs that were made after it."""
    derived, key = notes_of(graph).derived, ("nodes", graph.version)
    if key not in derived:
        derived[key] = [
            Node(op, op.type, _compat.place_of(op), _names(op.inputs), _names(op.outputs))
            for op in ancestors(graph.get_operations())
        ]
    nodes: list[Node] = derived[key]
    return nodes


def _names(tensors: Iterable[Any]) -> tuple[str, ...]:
    return tuple(each.name for each in tensors)


def ancestors(ops: Iterable[Operation], *, data_only: bool = False) -> list[Operation]:
    """These ops and all that they need, each after what it needs."""
    done: dict[Operation, None] = {}
    stack = [(op, False) for op in reversed(list(ops))]
    while stack:
        op, is_ready = stack.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            needed = [each.op for each in op.inputs] + ([] if data_only else op.control_inputs)
            stack += [(op, True), *((each, False) for each in needed if each not in done)]
    return list(done)


def functions_in(op: Operation) -> list[Function]:
    """The function of a call, the branches in order, or a loop's condition and body."""
    if op.type not in (*CALLS, *BRANCHES, *LOOPS):
        return []
    present = [each.name for each in op.op_def.attr]
    values = [op.get_attr(name) for name in _FUNCTION_ATTRIBUTES if name in present]
    return [_compat.function_named(op.graph, each.name) for each in tf.nest.flatten(values)]


def graphs_in(op: Operation) -> list[Graph]:
    return [function.graph for function in functions_in(op)]


def all_graphs(graph: Graph) -> Iterator[Graph]:
    """It, and those inside it at any depth."""
    yield graph
    for op in graph.get_operations():
        for inner in graphs_in(op):
            yield from all_graphs(inner)


def graphs_used_by(graph: Graph) -> list[Graph]:
    """As `all_graphs`, and those of datasets, which cannot be replayed."""
    found = {id(graph): graph}
    waiting = [graph]
    while waiting:
        for inner in map(_compat.graph_of, _compat.functions_used_by(waiting.pop())):
            if inner is not None and id(inner) not in found:
                found[id(inner)] = inner
                waiting.append(inner)
    return list(found.values())


def uses_float16(graph: Graph) -> bool:
    ops = (op for each in all_graphs(graph) for op in each.get_operations())
    return any(output.dtype == tf.float16 for op in ops for output in op.outputs)


def asks_for_xla(definition: Any) -> bool:
    """Of a function, or of the op that calls one."""
    attributes = definition.attr
    return _compat.XLA_ATTRIBUTE in attributes and bool(attributes[_compat.XLA_ATTRIBUTE].b)


def is_tap(op: Operation) -> bool:
    return bool(op.type == "PyFunc" and TAP in op.name)


def is_unrepeatable(op: Operation) -> bool:
    """Whether running it again would give something else, or take something from the job."""
    if op.type in (*CALLS, *BRANCHES, *LOOPS) or VARIABLE_OP.fullmatch(op.type) or is_tap(op):
        return False
    return _compat.is_stateful(op.type) and not op.type.startswith(("LookupTableFind", "Check"))
