"""The parts of a graph: nodes, their outputs, and the loops that they belong to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..._core.errors import InvalidArgument, OutOfRange
from ..._core.refs import TensorRef, label
from ._values import StaticShape

USE_EQUAL = "== and != on tensors build no node: use ops.equal or ops.not_equal"


@dataclass(frozen=True, eq=False, slots=True)
class LoopContext:
    """One while loop. `parent` is the loop around it."""

    frame_name: str
    parent: "LoopContext | None"


class Owner(Protocol):
    """What a node needs of its graph: the operators of its outputs add nodes to it."""

    def add(self, op: str, inputs: "Sequence[Input]") -> "Node": ...


@dataclass(slots=True)
class TensorSpec:
    """What is known of one output before a run. In an ONNX model, `dtype` may be ""."""

    dtype: str
    shape: StaticShape = None
    onnx_name: str = ""


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operation in a graph, made by `Graph.add`. Only `assigned_device` may be set."""

    graph: Owner
    name: str
    op: str
    inputs: "tuple[Output, ...]"
    attrs: Mapping[str, Any]
    _specs: Sequence[TensorSpec]
    control_inputs: "tuple[Node, ...]" = ()
    device: str = ""
    assigned_device: str = ""
    label: str = ""
    loop: LoopContext | None = None  # a loop's Enter and Exit nodes belong to it

    @property
    def outputs(self) -> "tuple[Output, ...]":
        return tuple(Output(self, slot) for slot in range(len(self._specs)))

    def output(self, slot: int = 0) -> "Output":
        return checked(Output(self, slot))

    def __repr__(self) -> str:
        return f"<Node {self.name!r} {self.op}>"


def specs_of(node: Node) -> Sequence[TensorSpec]:
    """One for each output. A function, since every plain attribute of a node is public API."""
    return node._specs  # noqa: SLF001


def matmul_op(operands: Iterable[object]) -> str:
    """The op for two matrices, or for batches of them where a shape shows more axes."""
    batched = any(len(getattr(x, "shape", None) or ()) > 2 for x in operands)
    return "BatchMatMulV2" if batched else "MatMul"


def _operator(op: str, reflected: bool = False) -> Callable[..., "Output"]:
    def apply(self: "Output", *other: "Input") -> "Output":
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

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise InvalidArgument(USE_EQUAL)


_SAMENESS = {False: Sameness(False), True: Sameness(True)}


@dataclass(frozen=True, slots=True, repr=False)
class Output:
    """A tensor in a graph. Arithmetic and ordering operators add nodes; `==` compares identity."""

    node: Node
    slot: int = 0

    @property
    def name(self) -> str:
        """`node:slot`, or in an ONNX model the tensor's own name."""
        return _onnx_name(self) or f"{self.node.name}:{self.slot}"

    @property
    def dtype(self) -> str:
        return checked(self).node._specs[self.slot].dtype  # noqa: SLF001

    @property
    def shape(self) -> StaticShape:
        """None if even the rank is unknown; otherwise None stands for each unknown size."""
        return checked(self).node._specs[self.slot].shape  # noqa: SLF001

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


# A tensor, a node for its first output, or a value that becomes a constant.
Input = Output | Node | ArrayLike


def checked(tensor: Output | Node) -> Output:
    """An output that exists. A node stands for its first."""
    output = Output(tensor) if isinstance(tensor, Node) else tensor
    node = output.node
    if node is None:
        raise InvalidArgument("Node is null")
    if not 0 <= output.slot < len(node._specs):  # noqa: SLF001 (every run checks its tensors)
        raise OutOfRange(
            f"Node {node.name!r} (type: {node.op!r}, num of outputs: {len(specs_of(node))}) "
            f"does not have output {output.slot}"
        )
    return output


def predecessors(node: Node) -> list[Node]:
    """The nodes at the other end of its data and control edges."""
    return [*(output.node for output in node.inputs), *node.control_inputs]


def frame_after(node: Node) -> LoopContext | None:
    """The loop in which the node's outputs exist."""
    return node.loop.parent if node.loop and node.op == "Exit" else node.loop


def frame_before(node: Node) -> LoopContext | None:
    """The loop in which the node's inputs exist."""
    return node.loop.parent if node.loop and node.op == "Enter" else node.loop


def _onnx_name(output: Output) -> str:
    specs = specs_of(output.node)
    return specs[output.slot].onnx_name if 0 <= output.slot < len(specs) else ""


def ref_of(output: Output) -> TensorRef:
    """The name and slot by which listeners know a tensor."""
    name = _onnx_name(output)
    return TensorRef(name) if name else TensorRef(output.node.name, output.slot)


def input_names(node: Node) -> tuple[str, ...]:
    """The node's inputs as `name`, `name:slot` and `^name`."""
    data = (label(ref_of(output)) for output in node.inputs)
    return (*data, *(f"^{control.name}" for control in node.control_inputs))
