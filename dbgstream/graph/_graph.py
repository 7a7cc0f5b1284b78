"""A dataflow graph, and the building of its nodes."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from .._core.errors import Error, InvalidArgument
from .._core.events import check_text
from ._nodes import USE_EQUAL, LoopContext, Node, Output, Sameness, checked, frame_after
from ._regions import Region, check_visible
from ._registry import PROCESS_WIDE, Registry, not_found, parse_device
from ._signature import bind
from ._values import as_dtype, as_shape, as_tensor, listed

Nodes = Node | Output | str | Iterable[Node | Output | str]

_building: ContextVar["Graph | None"] = ContextVar("building", default=None)


class Graph:
    """Nodes in the order of their making. Whatever fails to build leaves it as it was."""

    def __init__(self, registry: Registry | None = None) -> None:
        self.registry = registry or PROCESS_WIDE
        self._nodes: dict[str, Node] = {}
        self._tensors: dict[str, Output] = {}  # ONNX names tensors apart from nodes
        self._declared_outputs: tuple[Output, ...] | None = None
        self._modules: dict[str, list[list[str]]] = {}  # of the PyTorch model behind an export
        self._loops: dict[str, LoopContext] = {}
        self._scopes: dict[str, None] = {}  # those taken by loops and conds
        self._reserved: set[str] = set()  # for nodes of a file that are still to come
        self._suffixes: dict[str, int] = {}
        self._version = 0
        self._prefix = self._device = ""
        self._controls: tuple[Node, ...] = ()
        self._region: Region | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], registry: Registry | None = None) -> "Graph":
        """Reads an ONNX model or a binary TensorFlow GraphDef."""
        from ._files import load

        return load(cls(registry), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a binary TensorFlow GraphDef."""
        from ._files import save

        save(self, path)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._nodes.values())

    @property
    def inputs(self) -> tuple[Output, ...]:
        """The placeholders."""
        return tuple(Output(node) for node in self._nodes.values() if node.op == "Placeholder")

    @property
    def outputs(self) -> tuple[Output, ...]:
        """An ONNX model's outputs; in other graphs, those of the nodes that nothing uses."""
        if self._declared_outputs is not None:
            return self._declared_outputs
        nodes = self._nodes.values()
        used = {source.node for node in nodes for source in node.inputs}
        used.update(control for node in nodes for control in node.control_inputs)
        ends = (node for node in nodes if node not in used and not node._region)
        return tuple(output for node in ends if not frame_after(node) for output in node.outputs)

    def node(self, name: str) -> Node:
        """Raises NotFound, with close matches."""
        if name not in self._nodes:
            raise not_found("node", name, self._nodes)
        return self._nodes[name]

    def tensor(self, name: str | Node | Output) -> Output:
        """The tensor called `node`, `node:slot`, or by its ONNX name."""
        if isinstance(name, Node | Output):
            return self._own(name)
        if not isinstance(name, str):
            raise InvalidArgument(f"{name!r:.80} is not a tensor or the name of one")
        for text in (name, name.strip()):
            base, _, slot = text.rpartition(":")
            if text in self._tensors:
                return self._tensors[text]
            if text in self._nodes:
                return self._nodes[text].output()
            if slot == "0" and base in self._tensors:
                return self._tensors[base]
            if re.fullmatch("[0-9]{1,9}", slot) and base in self._nodes:
                return self._nodes[base].output(int(slot))
        raise not_found("tensor", name, self._tensors or self._nodes)

    def add(
        self,
        op: str,
        inputs: Sequence[Any] = (),
        *,
        name: str | None = None,
        device: str | None = None,
        control_inputs: Nodes = (),
        label: str = "",
        **attrs: Any,
    ) -> Node:
        """Adds a node. Inputs are outputs, nodes, or values, which become constants."""
        device = self._device if device is None else device
        name = op if name is None else name
        check_text("a node's name", name)
        with self._all_or_nothing():
            name = self._unique(self._prefix + name)
            controls = [*self._controls, *self._own_nodes(control_inputs)]
            return self._build(op, name, listed(inputs), attrs, controls, device, label)

    def placeholder(self, name: str, dtype: Any, shape: Any = None, **options: Any) -> Output:
        """A tensor that each run feeds. None in `shape` is any size."""
        with self._inside(None):
            node = self.add("Placeholder", name=name, dtype=dtype, shape=as_shape(shape), **options)
        return node.output()

    def constant(self, value: Any, dtype: Any = None, **options: Any) -> Output:
        """A copy of `value`. Python floats become float32, and Python ints int32 if they fit."""
        dtype, array = as_tensor(value, None if dtype is None else as_dtype(dtype))
        return self.add("Const", dtype=dtype, value=array, **options).output()

    def add_control_edge(self, before: Node | Output, after: Node | Output) -> None:
        """Makes an existing node wait for another."""
        source, node = self._own_node(before), self._own_node(after)
        with naming(node.name, node.op):
            _common_frame([source, *(output.node for output in node.inputs), *node.control_inputs])
            if not node.inputs and not node.control_inputs and frame_after(source):
                raise InvalidArgument(f"{source.name!r} is inside a loop")
        node.control_inputs = tuple(dict.fromkeys((*node.control_inputs, source)))
        self._version += 1

    def scope(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Within it, the names of new nodes start with `name/`."""
        check_text("a scope", name)
        name = name.strip("/")
        return self._setting(_prefix=f"{self._prefix}{name}/" if name else self._prefix)

    def device(self, device: str) -> contextlib.AbstractContextManager[None]:
        """Within it, new nodes ask for this device."""
        parse_device(device)
        return self._setting(_device=device)

    def control_dependencies(self, nodes: Nodes) -> contextlib.AbstractContextManager[None]:
        """Within it, new nodes wait for these."""
        return self._setting(_controls=(*self._controls, *self._own_nodes(nodes)))

    def __repr__(self) -> str:
        return f"<Graph of {len(self._nodes)} nodes>"

    def _build(
        self,
        op: str,
        name: str,
        inputs: Sequence[Any],
        given: Mapping[str, Any],
        controls: Sequence[Node],
        device: str,
        label: str,
    ) -> Node:
        with naming(name, op):
            check_text("the name", name)
            if not name or name.endswith("/") or name.startswith("^") or ":" in name:
                raise InvalidArgument("a name cannot be empty, start with ^, end in / or hold :")
            parse_device(device)
            definition = self.registry._op(op)
            inputs = [self._own(x) if isinstance(x, Node | Output) else x for x in inputs]
            attrs, wanted = bind(definition, inputs, given)
            for index, (value, dtype) in enumerate(zip(inputs, wanted, strict=True)):
                if not isinstance(value, Output):
                    with self._setting(_prefix=f"{name}/", _controls=()):
                        inputs[index] = self.constant(value, dtype, name=f"input_{index}")
            sources, controls = self._admit(inputs, controls)
            dtypes = tuple(
                d for arg in definition.outputs for d in definition.arg_dtypes(arg, attrs)
            )
            node = Node(self, name, op, sources, MappingProxyType(attrs), dtypes)
            node.control_inputs, node.device, node.label = tuple(controls), device, label
            node.loop = self._loop_of(node)
            if definition.shape:
                shapes = definition.shape(node)
                each = shapes if isinstance(shapes, list) else [shapes] * len(dtypes)
                if len(each) != len(dtypes):
                    raise InvalidArgument(f"{len(each)} shapes for {len(dtypes)} output(s)")
                node._shapes = tuple(map(as_shape, each))
        return self._insert(node)

    def _insert(self, node: Node) -> Node:
        # Admitting the inputs may have added a node of the same name.
        node.name = self._unique(node.name)
        node._index, node._region = len(self._nodes), self._region
        if self._region:
            self._region.guarded.add(node)
        self._nodes[node.name] = node
        return node

    def _admit(
        self, inputs: Sequence[Output], controls: Sequence[Node]
    ) -> tuple[tuple[Output, ...], list[Node]]:
        """Inputs and control inputs, brought into the loop or branch that is being built."""
        region = self._region
        for source in (*(output.node for output in inputs), *controls):
            check_visible(source, region)
        controls = list(dict.fromkeys(controls))
        if region is None:
            return tuple(inputs), controls
        inputs = [x if x.node._region is region else region.admit(x) for x in inputs]
        controls = [x if x._region is region else region.admit_control(x) for x in controls]
        if region.pivot and region.guarded.isdisjoint([*(x.node for x in inputs), *controls]):
            controls.append(region.pivot)
        return tuple(inputs), controls

    def _loop_of(self, node: Node) -> LoopContext | None:
        sources = [*(output.node for output in node.inputs), *node.control_inputs]
        if node.op != "Merge" and any(source.op == "NextIteration" for source in sources):
            raise InvalidArgument("only a Merge can follow a NextIteration")
        frame = _common_frame(sources)
        if node.op == "Enter":
            name = node.attrs["frame_name"]
            loop = self._loops.setdefault(name, LoopContext(name, frame))
            if loop.parent is not frame:
                raise InvalidArgument(f"loop {name!r} is entered from two different loops")
            return loop
        if frame is None and node.op in ("Exit", "NextIteration"):
            raise InvalidArgument("it is outside any loop")
        return frame

    def _close_loop(self, merge: Node, position: int, back: Output) -> None:
        """Points one input of a Merge at a NextIteration, which can only be made after it."""
        if back.node.loop is not merge.loop or back.dtype != merge._dtypes[0]:
            raise InvalidArgument(f"{back.name!r} is not of the loop and dtype of {merge.name!r}")
        merge.inputs = (*merge.inputs[:position], back, *merge.inputs[position + 1 :])

    def _holds(self, node: Node) -> bool:
        return self._nodes.get(node.name) is node

    def _own(self, tensor: Node | Output) -> Output:
        output = checked(tensor)
        self._own_node(output.node)
        return output

    def _own_node(self, source: Node | Output) -> Node:
        node = checked(source).node if isinstance(source, Output) else source
        if not isinstance(node, Node):
            raise InvalidArgument("Node is null" if node is None else f"{node!r:.80} is not a node")
        if not self._holds(node):
            raise InvalidArgument(f"node {node.name!r} is not in this graph")
        return node

    def _own_nodes(self, nodes: Nodes) -> tuple[Node, ...]:
        """One node or several, as objects or by name."""
        return tuple(
            self.node(x) if isinstance(x, str) else self._own_node(x) for x in listed(nodes)
        )

    def _unique(self, wanted: str) -> str:
        name, number = wanted, self._suffixes.get(wanted, 0)
        while name in self._nodes or name in self._reserved:
            number += 1
            name = f"{wanted}_{number}"
        if number > 1:
            self._suffixes[wanted] = number - 1
        return name

    def _unique_scope(self, wanted: str) -> str:
        names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
        return next(x for x in names if x not in self._scopes and x not in self._loops)

    def _inside(self, region: Region | None) -> contextlib.AbstractContextManager[None]:
        return self._setting(_region=region, _controls=())

    @contextlib.contextmanager
    def _setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        tables: tuple[dict[str, Any], ...] = (self._nodes, self._loops, self._scopes)
        sizes = list(map(len, tables))
        try:
            yield
        except BaseException:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            self._suffixes.clear()
            raise


@contextlib.contextmanager
def naming(name: str, op: str) -> Iterator[None]:
    """Puts the node's name in front of errors."""
    try:
        yield
    except Error as error:
        raise type(error)(f"node {name!r} ({op}): {error}") from None


def _common_frame(sources: Sequence[Node]) -> LoopContext | None:
    for source in sources[1:]:
        if frame_after(source) is not frame_after(sources[0]):
            raise InvalidArgument(f"{sources[0].name!r} and {source.name!r} are in different loops")
    return frame_after(sources[0]) if sources else None


@contextlib.contextmanager
def building(graph: Graph) -> Iterator[None]:
    """Within it, ops that are given only plain values go into `graph`."""
    token = _building.set(graph)
    try:
        yield
    finally:
        _building.reset(token)


def graph_of(values: Iterable[Any]) -> Graph:
    for value in values:
        if isinstance(value, Sameness):
            raise InvalidArgument(USE_EQUAL)
        if isinstance(value, Node | Output):
            return value.graph if isinstance(value, Node) else checked(value).node.graph
    if (graph := _building.get()) is not None:
        return graph
    raise InvalidArgument("no input is a tensor of a graph: make one with Graph.constant")
