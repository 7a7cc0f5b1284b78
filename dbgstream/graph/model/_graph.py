"""The methods with which users build a graph and look into it."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, cast

from ..._core.errors import InvalidArgument
from ..._core.events import check_text
from ..._core.refs import split_slot
from ._builder import Builder, Nodes, common_frame
from ._errors import blaming_node, not_found
from ._nodes import USE_EQUAL, Input, Node, Output, Sameness, checked, frame_after, predecessors
from ._registry import PROCESS_WIDE, Registry
from ._values import DTypeLike, ShapeLike, as_dtype, as_shape, as_tensor, listed, parse_device


class BaseGraph:
    """All of `Graph` but `load` and `save`, whose readers and writers are built on this."""

    def __init__(self, registry: Registry | None = None) -> None:
        self.registry = registry or PROCESS_WIDE
        self._builder = Builder(self, self.registry)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._builder.nodes.values())

    @property
    def inputs(self) -> tuple[Output, ...]:
        """The placeholders."""
        return tuple(Output(node) for node in self.nodes if node.op == "Placeholder")

    @property
    def outputs(self) -> tuple[Output, ...]:
        """An ONNX model's outputs; in other graphs, those of the nodes that nothing uses."""
        if self._builder.onnx.outputs is not None:
            return self._builder.onnx.outputs
        used = {source for node in self.nodes for source in predecessors(node)}
        ends = (x for x in self.nodes if x not in used and not self._builder.regions[x])
        return tuple(output for node in ends if not frame_after(node) for output in node.outputs)

    def node(self, name: str) -> Node:
        """Raises NotFound, with close matches."""
        return self._builder.node(name)

    def tensor(self, name: str | Node | Output) -> Output:
        """The tensor called `node`, `node:slot`, or by its ONNX name."""
        if isinstance(name, Node | Output):
            return self._builder.own_output(name)
        if not isinstance(name, str):
            raise InvalidArgument(f"{name!r:.80} is not a tensor or the name of one")
        nodes, tensors = self._builder.nodes, self._builder.onnx.tensors
        for text in (name, name.strip()):
            if text in tensors:
                return tensors[text]
            if text in nodes:
                return nodes[text].output()
            ref = split_slot(text)
            if ref and ref.slot == 0 and ref.name in tensors:
                return tensors[ref.name]
            if ref and ref.name in nodes:
                return nodes[ref.name].output(ref.slot)
        raise not_found("tensor", name, tensors or nodes)

    def add(
        self,
        op: str,
        inputs: Sequence[Input] = (),
        *,
        name: str | None = None,
        device: str | None = None,
        control_inputs: Nodes = (),
        label: str = "",
        **attrs: Any,
    ) -> Node:
        """Adds a node. Inputs are outputs, nodes, or values, which become constants."""
        name = op if name is None else name
        check_text("a node's name", name)
        controls = self._builder.own_nodes(control_inputs)
        with self._builder.all_or_nothing():
            return self._builder.build(op, name, listed(inputs), attrs, controls, device, label)

    def placeholder(
        self, name: str, dtype: DTypeLike, shape: ShapeLike = None, **options: Any
    ) -> Output:
        """A tensor that each run feeds. None in `shape` is any size."""
        with self._builder.inside(None):
            node = self.add("Placeholder", name=name, dtype=dtype, shape=as_shape(shape), **options)
        return node.output()

    def constant(self, value: object, dtype: DTypeLike | None = None, **options: Any) -> Output:
        """A copy of `value`. Python floats become float32, and Python ints int32 if they fit."""
        dtype, array = as_tensor(value, None if dtype is None else as_dtype(dtype))
        return self.add("Const", dtype=dtype, value=array, **options).output()

    def add_control_edge(self, before: Node | Output, after: Node | Output) -> None:
        """Makes an existing node wait for another."""
        source, node = self._builder.own_node(before), self._builder.own_node(after)
        with blaming_node(node.name, node.op):
            if common_frame([source, *predecessors(node)]) and not predecessors(node):
                raise InvalidArgument(f"{source.name!r} is inside a loop")
        node.control_inputs = tuple(dict.fromkeys((*node.control_inputs, source)))
        self._builder.version += 1

    def scope(self, name: str) -> AbstractContextManager[None]:
        """Within it, the names of new nodes start with `name/`."""
        check_text("a scope", name)
        prefix, name = self._builder.context.prefix, name.strip("/")
        return self._builder.using(prefix=f"{prefix}{name}/" if name else prefix)

    def device(self, device: str) -> AbstractContextManager[None]:
        """Within it, new nodes ask for this device."""
        parse_device(device)
        return self._builder.using(device=device)

    def control_dependencies(self, nodes: Nodes) -> AbstractContextManager[None]:
        """Within it, new nodes wait for these."""
        controls = self._builder.context.controls + self._builder.own_nodes(nodes)
        return self._builder.using(controls=controls)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._builder.nodes)} nodes>"


# Inside a loop or cond, where ops that are given only plain values go.
default_graph: ContextVar[BaseGraph | None] = ContextVar("default_graph", default=None)


def builder_of(graph: BaseGraph) -> Builder:
    """The graph's insides. A function, since every plain attribute of a graph is public API."""
    return graph._builder  # noqa: SLF001


def graph_of(values: Iterable[object]) -> BaseGraph:
    """The graph that an op with these inputs belongs in."""
    for value in values:
        if isinstance(value, Sameness):
            raise InvalidArgument(USE_EQUAL)
        if isinstance(value, Node | Output):
            node = value if isinstance(value, Node) else checked(value).node
            return cast(BaseGraph, node.graph)
    graph = default_graph.get()
    if graph is None:
        raise InvalidArgument("no input is a tensor of a graph: make one with Graph.constant")
    return graph
