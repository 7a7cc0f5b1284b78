"""The parts of a graph: nodes, their outputs, and the loops that they belong to."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._core.errors import InvalidArgument, OutOfRange
from ._values import StaticShape

if TYPE_CHECKING:
    from ._graph import Graph
    from ._regions import Region

USE_EQUAL = "== and != on tensors build no node: use ops.equal or ops.not_equal"


@dataclass(frozen=True, eq=False, slots=True)
class LoopContext:
    """One while loop. `parent` is the loop around it."""

    frame_name: str
    parent: "LoopContext | None"


class Node:
    """One operation in a graph, made by `Graph.add`. Only `assigned_device` may be set."""

    __slots__ = (
        *("graph", "name", "op", "inputs", "control_inputs", "attrs", "device", "label"),
        *("assigned_device", "loop", "_index", "_dtypes", "_shapes", "_region", "_kernel"),
        "_tensor_names",
    )

    def __init__(
        self,
        graph: "Graph",
        name: str,
        op: str,
        inputs: "tuple[Output, ...]",
        attrs: Mapping[str, Any],
        dtypes: tuple[str, ...],
    ) -> None:
        self.graph = graph
        self.name = name
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.control_inputs: tuple[Node, ...] = ()
        self.device = self.assigned_device = self.label = ""
        self.loop: LoopContext | None = None  # a loop's Enter and Exit nodes belong to it
        self._index = 0
        self._dtypes = dtypes
        self._shapes: tuple[StaticShape, ...] = (None,) * len(dtypes)
        self._region: Region | None = None
        # ONNX nodes bring their own kernel, and name each of their outputs.
        self._kernel: Callable[..., Any] | None = None
        self._tensor_names: tuple[str, ...] = ()

    @property
    def outputs(self) -> "tuple[Output, ...]":
        return tuple(Output(self, slot) for slot in range(len(self._dtypes)))

    def output(self, slot: int = 0) -> "Output":
        return checked(Output(self, slot))

    def __repr__(self) -> str:
        return f"<Node {self.name!r} {self.op}>"


def matmul_op(operands: Iterable[Any]) -> str:
    """The op for two matrices, or for batches of them where a shape shows more axes."""
    batched = any(len(getattr(x, "shape", None) or ()) > 2 for x in operands)
    return "BatchMatMulV2" if batched else "MatMul"


def _operator(op: str, reflected: bool = False) -> Callable[..., "Output"]:
    def apply(self: "Output", *other: Any) -> "Output":
        inputs = (*other, self) if reflected else (self, *other)
        chosen = matmul_op(inputs) if op == "MatMul" else op
        return checked(self).node.graph.add(chosen, inputs).output()

    return apply


@dataclass(frozen=True, slots=True)
class Sameness:
    """What `==` gives. Unlike a bool, it cannot become a constant by mistake."""

    holds: bool

    def __bool__(self) -> bool:
        return self.holds

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(USE_EQUAL)


_SAMENESS = Sameness(False), Sameness(True)


@dataclass(frozen=True, slots=True, repr=False)
class Output:
    """A tensor in a graph. Arithmetic and ordering operators add nodes; `==` compares identity."""

    node: Node
    slot: int = 0

    @property
    def name(self) -> str:
        """`node:slot`, or in an ONNX model the tensor's own name."""
        names = self.node._tensor_names
        return names[self.slot] if names else f"{self.node.name}:{self.slot}"

    @property
    def dtype(self) -> str:
        return checked(self).node._dtypes[self.slot]

    @property
    def shape(self) -> StaticShape:
        """None if even the rank is unknown; otherwise None stands for each unknown size."""
        return checked(self).node._shapes[self.slot]

    def __repr__(self) -> str:
        return f"<Output {self.slot} of {self.node!r}>"

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Output):
            return _SAMENESS[self.node is other.node and self.slot == other.slot]
        is_value = isinstance(other, Number | list | tuple | np.ndarray | np.generic | Node)
        return _SAMENESS[False] if is_value else NotImplemented

    def __ne__(self, other: object) -> Any:
        same = self.__eq__(other)
        return same if same is NotImplemented else _SAMENESS[not same]

    def __hash__(self) -> int:
        return hash((self.node, self.slot))

    def __bool__(self) -> bool:
        raise InvalidArgument(f"{self.name!r} has no value while the graph is built: use ops.cond")

    __array_ufunc__ = None  # so that `array + output` comes here
    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("RealDiv"), _operator("RealDiv", True)
    __floordiv__, __rfloordiv__ = _operator("FloorDiv"), _operator("FloorDiv", True)
    __mod__, __rmod__ = _operator("FloorMod"), _operator("FloorMod", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")
    __neg__ = _operator("Neg")


def checked(tensor: Output | Node) -> Output:
    """An output that exists. A node stands for its first."""
    output = Output(tensor) if isinstance(tensor, Node) else tensor
    node = output.node
    if node is None:
        raise InvalidArgument("Node is null")
    if not 0 <= output.slot < len(node._dtypes):
        raise OutOfRange(
            f"Node {node.name!r} (type: {node.op!r}, num of outputs: {len(node._dtypes)}) "
            f"does not have output {output.slot}"
        )
    return output


def frame_after(node: Node) -> LoopContext | None:
    """The loop in which the node's outputs exist."""
    return node.loop.parent if node.loop and node.op == "Exit" else node.loop


def frame_before(node: Node) -> LoopContext | None:
    """The loop in which the node's inputs exist."""
    return node.loop.parent if node.loop and node.op == "Enter" else node.loop


def wire_name(output: Output) -> tuple[str, int]:
    """The name and slot by which listeners know a tensor."""
    return (output.name, 0) if output.node._tensor_names else (output.node.name, output.slot)


def input_names(node: Node) -> tuple[str, ...]:
    """The node's inputs as `name`, `name:slot` and `^name`."""
    data = (f"{name}:{slot}" if slot else name for name, slot in map(wire_name, node.inputs))
    return (*data, *(f"^{control.name}" for control in node.control_inputs))
