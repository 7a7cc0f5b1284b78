"""The insides of a graph: its tables, and the one way in which a node gets into them.

Invariants:
- `nodes` is in the order of building, in which every node follows its inputs. Only a loop's back
  edge, and a control edge that is added later, point the other way.
- All inputs of a node are in one loop. Only Enter and Exit nodes lead from one to another.
- A node runs exactly when its region does. So a tensor from outside comes in through an Enter or
  a Switch, and a node that no input ties to the region gets a control edge from its pivot.
- Tables only grow at their ends, so `all_or_nothing` undoes a failed build by cutting them back.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from ..._core.errors import InvalidArgument
from ..._core.events import check_text
from ._errors import blaming_node, not_found
from ._nodes import (
    Input,
    LoopContext,
    Node,
    Output,
    Owner,
    TensorSpec,
    checked,
    frame_after,
    predecessors,
)
from ._op_def import OpDef
from ._registry import Registry, find_op
from ._signature import bind
from ._values import as_shape, as_tensor, listed, parse_device

Nodes = Node | Output | str | Iterable[Node | Output | str]


@dataclass(eq=False, slots=True)
class Region:
    """The inside of a loop or of a branch, while it is being built."""

    parent: "Region | None"
    enter: Callable[[Output], Output]  # adds the Enter or Switch for a tensor from outside
    pivot: Node | None = None
    guarded: set[Node] = field(default_factory=set)  # the nodes that run only if the pivot does
    entered: dict[Output, Output] = field(default_factory=dict)
    signals: dict[Node, Output] = field(default_factory=dict)  # constants that wait for a node

    def guard_with(self, pivot: Node, *guarded: Node) -> None:
        self.pivot, self.guarded = pivot, {pivot, *guarded}


class Context(NamedTuple):
    """What the enclosing `with` blocks, loops and conds give to a new node."""

    prefix: str = ""
    device: str = ""
    controls: tuple[Node, ...] = ()
    region: Region | None = None


@dataclass(slots=True)
class OnnxParts:
    """What a graph has if it is an ONNX model. In any other these stay empty."""

    tensors: dict[str, Output] = field(default_factory=dict)  # named apart from their nodes
    kernels: dict[Node, Callable[..., Any]] = field(default_factory=dict)
    outputs: tuple[Output, ...] | None = None
    modules: dict[str, list[list[str]]] = field(default_factory=dict)  # of a PyTorch export
    # What a part of the model is rebuilt from: a serialized model with no graph, each serialized
    # node, the `TypeProto`s that are known, and those of them that the file itself states.
    shell: bytes = b""
    sources: dict[Node, bytes] = field(default_factory=dict)
    types: dict[str, Any] = field(default_factory=dict)
    stated: dict[str, Any] = field(default_factory=dict)
    random: set[Node] = field(default_factory=set)  # the nodes that draw random numbers


class Builder:
    def __init__(self, graph: Owner, registry: Registry) -> None:
        self._graph, self._registry = graph, registry
        self.nodes: dict[str, Node] = {}
        self.onnx = OnnxParts()
        self.context = Context()
        self.regions: dict[Node, Region | None] = {}
        self.scopes: dict[str, None] = {}  # those taken by loops and conds
        self.reserved: set[str] = set()  # for nodes of a file that are still to come
        self.version = 0  # goes up when an existing node changes, which outdates plans
        self._loops: dict[str, LoopContext] = {}
        self._suffixes: dict[str, int] = {}

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            raise not_found("node", name, self.nodes)
        return self.nodes[name]

    def own_node(self, source: Node | Output) -> Node:
        """The node, or that of the output. Raises unless it is in this graph."""
        node = checked(source).node if isinstance(source, Output) else source
        if not isinstance(node, Node):
            raise InvalidArgument("Node is null" if node is None else f"{node!r:.80} is not a node")
        if not self._holds(node):
            raise InvalidArgument(f"node {node.name!r} is not in this graph")
        return node

    def own_nodes(self, nodes: Nodes) -> tuple[Node, ...]:
        """One node or several, as objects or by name."""
        return tuple(
            self.node(x) if isinstance(x, str) else self.own_node(x) for x in listed(nodes)
        )

    def own_output(self, tensor: Node | Output) -> Output:
        output = checked(tensor)
        self.own_node(output.node)
        return output

    @contextlib.contextmanager
    def using(self, **changes: Any) -> Iterator[None]:
        """Within it, these fields of the context differ."""
        outer, self.context = self.context, self.context._replace(**changes)
        try:
            yield
        finally:
            self.context = outer

    def inside(self, region: Region | None) -> contextlib.AbstractContextManager[None]:
        return self.using(region=region, controls=())

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block raises, the graph is as it was before."""
        tables: tuple[dict[str, Any], ...] = (self.nodes, self._loops, self.scopes)
        sizes = list(map(len, tables))
        try:
            yield
        except BaseException:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            self._suffixes.clear()
            raise

    def unique_scope(self, wanted: str) -> str:
        names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
        return next(x for x in names if x not in self.scopes and x not in self._loops)

    def build(
        self,
        op: str,
        name: str,
        inputs: Sequence[Input],
        attrs: Mapping[str, object],
        controls: Iterable[Node] = (),
        device: str | None = None,
        label: str = "",
    ) -> Node:
        """Checks a node against its op, and adds it in the present context."""
        name = self._unique_name(self.context.prefix + name)
        device = self.context.device if device is None else device
        with blaming_node(name, op):
            check_text("the name", name)
            if not name or name.endswith("/") or name.startswith("^") or ":" in name:
                raise InvalidArgument("a name cannot be empty, start with ^, end in / or hold :")
            parse_device(device)
            definition = find_op(self._registry, op)
            inputs = [self.own_output(x) if isinstance(x, Node | Output) else x for x in inputs]
            attrs, input_dtypes = bind(definition, inputs, attrs)
            tensors = []
            for index, (value, dtype) in enumerate(zip(inputs, input_dtypes, strict=True)):
                if not isinstance(value, Output):
                    with self.using(prefix=f"{name}/", controls=()):
                        value = self._constant(f"input_{index}", value, dtype)
                tensors.append(value)
            specs = [
                TensorSpec(x)
                for arg in definition.outputs
                for x in definition.arg_dtypes(arg, attrs)
            ]
            node = Node(self._graph, name, op, tuple(tensors), MappingProxyType(attrs), specs)
            node.control_inputs = tuple(dict.fromkeys((*self.context.controls, *controls)))
            node.device, node.label = device, label
            self._bring_inputs_inside(node)
            node.loop = self._loop_of(node)
            _infer_shapes(definition, node, specs)
        return self.insert(node)

    def insert(self, node: Node) -> Node:
        """Adds a node unchecked, under a name that no other has."""
        node.name = self._unique_name(node.name)
        self.nodes[node.name] = node
        self.put_in_region(node)
        return node

    def put_in_region(self, node: Node) -> None:
        """Makes the node one of those that run when the present region does."""
        region = self.regions[node] = self.context.region
        if region:
            region.guarded.add(node)

    def _constant(self, name: str, value: Input, dtype: str, *controls: Node) -> Output:
        attrs = {"dtype": dtype, "value": as_tensor(value, dtype)[1]}
        return self.build("Const", name, [], attrs, controls).output()

    def _holds(self, node: Node) -> bool:
        return self.nodes.get(node.name) is node

    def _unique_name(self, wanted: str) -> str:
        name, number = wanted, self._suffixes.get(wanted, 0)
        while name in self.nodes or name in self.reserved:
            number += 1
            name = f"{wanted}_{number}"
        if number > 1:
            self._suffixes[wanted] = number - 1
        return name

    def _bring_inputs_inside(self, node: Node) -> None:
        region = self.context.region
        for source in predecessors(node):
            if not _encloses(self.regions[source], region):
                raise InvalidArgument(
                    f"{source.name!r} is inside a loop or a branch: "
                    "return it from there to use it here"
                )
        if region:
            node.inputs = tuple(self._tensor_inside(region, x) for x in node.inputs)
            node.control_inputs = tuple(
                self._control_inside(region, x) for x in node.control_inputs
            )
            if region.pivot and region.guarded.isdisjoint(predecessors(node)):
                node.control_inputs += (region.pivot,)

    def _tensor_inside(self, region: Region, output: Output) -> Output:
        if self.regions[output.node] is region:
            return output
        # A failed build inside the region may have taken the earlier one away.
        if output not in region.entered or not self._holds(region.entered[output].node):
            with self.inside(region.parent):
                region.entered[output] = region.enter(output)
            self.regions[region.entered[output].node] = region
        return region.entered[output]

    def _control_inside(self, region: Region, node: Node) -> Node:
        """A node in the region that runs after `node`. Only tensors can enter a loop."""
        if self.regions[node] is region:
            return node
        if node not in region.signals or not self._holds(region.signals[node].node):
            with self.inside(region.parent):
                region.signals[node] = self._constant("Const", True, "bool", node)
        with self.inside(region):
            return self.build("Identity", "Identity", [region.signals[node]], {})

    def _loop_of(self, node: Node) -> LoopContext | None:
        sources = predecessors(node)
        if node.op != "Merge" and any(source.op == "NextIteration" for source in sources):
            raise InvalidArgument("only a Merge can follow a NextIteration")
        frame = common_frame(sources)
        if node.op == "Enter":
            name = node.attrs["frame_name"]
            loop = self._loops.setdefault(name, LoopContext(name, frame))
            if loop.parent is not frame:
                raise InvalidArgument(f"loop {name!r} is entered from two different loops")
            return loop
        if frame is None and node.op in ("Exit", "NextIteration"):
            raise InvalidArgument("it is outside any loop")
        return frame


def common_frame(sources: Sequence[Node]) -> LoopContext | None:
    """The loop that the outputs of all these nodes are in."""
    for source in sources[1:]:
        if frame_after(source) is not frame_after(sources[0]):
            raise InvalidArgument(f"{sources[0].name!r} and {source.name!r} are in different loops")
    return frame_after(sources[0]) if sources else None


def _encloses(outer: Region | None, region: Region | None) -> bool:
    return region is outer or (region is not None and _encloses(outer, region.parent))


def _infer_shapes(definition: OpDef, node: Node, specs: Sequence[TensorSpec]) -> None:
    shapes = definition.shape(node) if definition.shape else None
    if not isinstance(shapes, list):
        shapes = [shapes] * len(specs)
    if len(shapes) != len(specs):
        raise InvalidArgument(f"{len(shapes)} shapes for {len(specs)} output(s)")
    for spec, shape in zip(specs, shapes, strict=True):
        spec.shape = as_shape(shape)
