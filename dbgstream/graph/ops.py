"""Functions that add one node each. `Graph.add` builds any op that has none here.

Arguments are tensors, or values that become constants. Outside a loop or cond, one must be
a tensor. Every function takes `name`, `device`, `control_inputs` and `label`, as `Graph.add` does.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from .model._control_flow import cond, while_loop
from .model._graph import builder_of, graph_of
from .model._nodes import Input, Node, Output, matmul_op
from .model._values import DTypeLike

__all__ = [
    "abs", "add", "add_n", "argmax", "argmin", "avg_pool", "bias_add", "broadcast_to", "cast",
    "clip", "concat", "cond", "conv2d", "cos", "div", "equal", "exp", "expand_dims", "fill",
    "floor", "floor_div", "floor_mod", "gather", "greater", "greater_equal", "identity",
    "is_finite", "is_nan", "less", "less_equal", "log", "log_softmax", "logical_and", "logical_not",
    "logical_or", "matmul", "max_pool", "maximum", "minimum", "mul", "neg", "not_equal", "one_hot",
    "ones_like", "pow", "reduce_all", "reduce_any", "reduce_max", "reduce_mean", "reduce_min",
    "reduce_prod", "reduce_sum", "relu", "reshape", "rsqrt", "shape", "sigmoid", "sign", "sin",
    "slice", "softmax", "softplus", "split", "sqrt", "square", "squeeze", "stack", "sub", "tanh",
    "transpose", "where", "while_loop", "zeros_like",
]  # fmt: skip


class _Unary(Protocol):
    def __call__(self, x: Input, **options: Any) -> Output: ...


class _Binary(Protocol):
    def __call__(self, x: Input, y: Input, **options: Any) -> Output: ...


class _Reduction(Protocol):
    def __call__(
        self, x: Input, axis: Input | None = None, keepdims: bool = False, **options: Any
    ) -> Output: ...


def _node(op: str, *inputs: Input, **options: Any) -> Node:
    return graph_of(inputs).add(op, inputs, **options)


def _apply(op: str, *inputs: Input, **options: Any) -> Output:
    return _node(op, *inputs, **options).output()


def _unary(op: str) -> _Unary:
    return lambda x, **options: _apply(op, x, **options)


def _binary(op: str) -> _Binary:
    return lambda x, y, **options: _apply(op, x, y, **options)


def _axes(x: Any, backwards: bool = False) -> Input:
    """All the axes of `x`, as a tensor if its rank is not yet known."""
    known = graph_of([x]).tensor(x).shape
    if known is not None:
        return sorted(range(len(known)), reverse=backwards)
    rank = _apply("Rank", x)
    return _apply("Range", rank - 1, -1, -1) if backwards else _apply("Range", 0, rank, 1)


def _reduction(op: str) -> _Reduction:
    def reduce(
        x: Input, axis: Input | None = None, keepdims: bool = False, **options: Any
    ) -> Output:
        with builder_of(graph_of([x, axis])).all_or_nothing():
            return _apply(op, x, _axes(x) if axis is None else axis, keep_dims=keepdims, **options)

    return reduce


add, sub, mul, div, pow = map(_binary, ("Add", "Sub", "Mul", "Div", "Pow"))
floor_div, floor_mod = map(_binary, ("FloorDiv", "FloorMod"))
maximum, minimum, bias_add = map(_binary, ("Maximum", "Minimum", "BiasAdd"))
less, less_equal, equal = map(_binary, ("Less", "LessEqual", "Equal"))
greater, greater_equal, not_equal = map(_binary, ("Greater", "GreaterEqual", "NotEqual"))
logical_and, logical_or = map(_binary, ("LogicalAnd", "LogicalOr"))
identity, neg, abs, sign, floor = map(_unary, ("Identity", "Neg", "Abs", "Sign", "Floor"))
square, sqrt, rsqrt, exp, log = map(_unary, ("Square", "Sqrt", "Rsqrt", "Exp", "Log"))
sin, cos, tanh, sigmoid, relu = map(_unary, ("Sin", "Cos", "Tanh", "Sigmoid", "Relu"))
softplus, softmax, log_softmax = map(_unary, ("Softplus", "Softmax", "LogSoftmax"))
logical_not, is_nan, is_finite = map(_unary, ("LogicalNot", "IsNan", "IsFinite"))
shape, zeros_like, ones_like = map(_unary, ("Shape", "ZerosLike", "OnesLike"))
reduce_sum, reduce_mean, reduce_prod = map(_reduction, ("Sum", "Mean", "Prod"))
reduce_max, reduce_min, reduce_all, reduce_any = map(_reduction, ("Max", "Min", "All", "Any"))


def matmul(
    a: Input, b: Input, transpose_a: bool = False, transpose_b: bool = False, **options: Any
) -> Output:
    """The product of two matrices, or of batches of them where a shape shows more axes."""
    if matmul_op([a, b]) == "BatchMatMulV2":
        return _apply("BatchMatMulV2", a, b, adj_x=transpose_a, adj_y=transpose_b, **options)
    return _apply("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b, **options)


def add_n(terms: Sequence[Input], **options: Any) -> Output:
    return _apply("AddN", *terms, **options)


def where(condition: Input, x: Input, y: Input, **options: Any) -> Output:
    return _apply("SelectV2", condition, x, y, **options)


def clip(x: Input, low: Input, high: Input, **options: Any) -> Output:
    return _apply("ClipByValue", x, low, high, **options)


def cast(x: Input, dtype: DTypeLike, **options: Any) -> Output:
    return _apply("Cast", x, DstT=dtype, **options)


def argmax(x: Input, axis: Input = 0, **options: Any) -> Output:
    return _apply("ArgMax", x, axis, **options)


def argmin(x: Input, axis: Input = 0, **options: Any) -> Output:
    return _apply("ArgMin", x, axis, **options)


def transpose(x: Input, perm: Input | None = None, **options: Any) -> Output:
    with builder_of(graph_of([x, perm])).all_or_nothing():
        return _apply("Transpose", x, _axes(x, True) if perm is None else perm, **options)


def reshape(x: Input, shape: Input, **options: Any) -> Output:
    return _apply("Reshape", x, shape, **options)


def broadcast_to(x: Input, shape: Input, **options: Any) -> Output:
    return _apply("BroadcastTo", x, shape, **options)


def fill(shape: Input, value: Input, **options: Any) -> Output:
    return _apply("Fill", shape, value, **options)


def expand_dims(x: Input, axis: Input, **options: Any) -> Output:
    return _apply("ExpandDims", x, axis, **options)


def squeeze(x: Input, axis: int | Sequence[int] = (), **options: Any) -> Output:
    return _apply("Squeeze", x, squeeze_dims=[axis] if isinstance(axis, int) else axis, **options)


def concat(values: Sequence[Input], axis: Input = 0, **options: Any) -> Output:
    return _apply("ConcatV2", *values, axis, **options)


def stack(values: Sequence[Input], axis: int = 0, **options: Any) -> Output:
    return _apply("Pack", *values, axis=axis, **options)


def split(x: Input, parts: int, axis: Input = 0, **options: Any) -> list[Output]:
    return list(_node("Split", axis, x, num_split=parts, **options).outputs)


def slice(x: Input, begin: Input, size: Input, **options: Any) -> Output:
    return _apply("Slice", x, begin, size, **options)


def gather(x: Input, indices: Input, axis: Input = 0, **options: Any) -> Output:
    return _apply("GatherV2", x, indices, axis, **options)


def one_hot(
    indices: Input, depth: Input, on: Input = 1.0, off: Input = 0.0, **options: Any
) -> Output:
    return _apply("OneHot", indices, depth, on, off, **options)


def conv2d(
    x: Input, filters: Input, stride: int = 1, padding: str = "SAME", **options: Any
) -> Output:
    """`x` is batch, row, column, channel; `filters` is row, column, channel in, channel out."""
    return _apply("Conv2D", x, filters, strides=_square(stride), padding=padding, **options)


def max_pool(x: Input, size: int, stride: int, padding: str = "VALID", **options: Any) -> Output:
    return _pool("MaxPool", x, size, stride, padding=padding, **options)


def avg_pool(x: Input, size: int, stride: int, padding: str = "VALID", **options: Any) -> Output:
    return _pool("AvgPool", x, size, stride, padding=padding, **options)


def _pool(op: str, x: Input, size: int, stride: int, **options: Any) -> Output:
    return _apply(op, x, ksize=_square(size), strides=_square(stride), **options)


def _square(size: int) -> list[int]:
    return [1, size, size, 1]
