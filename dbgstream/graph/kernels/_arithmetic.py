"""Element-wise arithmetic, comparisons and logic, and products of matrices."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from ..._core import dtypes
from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..model._nodes import Node
from ..model._values import StaticShape
from . import _shapes as shapes
from ._define import ANY, FLOAT, INEXACT, NUMBER, REAL, op

_Unary = Callable[[Array], Array]
_Binary = Callable[[Array, Array], Array]

_PAIR = "x: T; y: T"


def widened(x: Array) -> Array:
    """16-bit floats as float32, for sums and chains of operations. The executor rounds back."""
    return x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x


def _dividing(divide: _Binary) -> _Binary:
    def checked(x: Array, y: Array) -> Array:
        if y.dtype.kind in "iu" and not y.all():
            raise InvalidArgument("integer division by zero")
        return divide(x, y)

    return checked


def _divide(x: Array, y: Array) -> Array:
    """Integers round towards zero, as in C."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _floor_divide(x: Array, y: Array) -> Array:
    # NumPy's own differs from TensorFlow's floor(x / y) where the quotient rounds up.
    return x // y if x.dtype.kind in "iu" else np.floor(x / y)


def _truncate_divide(x: Array, y: Array) -> Array:
    return _divide(x, y) if x.dtype.kind in "iu" else np.trunc(x / y)


def _by_element(function: Callable[[float], float]) -> _Unary:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x.astype(np.float64))


def _binary(names: str, types: str, kernel: _Binary, result: str = "T") -> None:
    op(names, _PAIR, types, shapes.broadcast, f"z: {result}")(kernel)


def _unary(names: str, types: str, kernel: _Unary, result: str = "T") -> None:
    op(names, "x: T", types, shapes.same, f"y: {result}")(kernel)


# Operators, where they will do: on scalars they are ten times as fast as ufuncs.
_binary("Add", "T: {floats, ints, complexes, string}", operator.add)
_binary("AddV2", NUMBER, operator.add)
_binary("Sub", NUMBER, operator.sub)
_binary("Mul", NUMBER, operator.mul)
_binary("Div", NUMBER, _dividing(_divide))
_binary("RealDiv", INEXACT, operator.truediv)
_binary("DivNoNan", INEXACT, lambda x, y: np.where(y == 0, np.zeros_like(y), x / y))
_binary("FloorDiv", REAL, _dividing(_floor_divide))
_binary("FloorMod", REAL, _dividing(operator.mod))
_binary("TruncateDiv", REAL, _dividing(_truncate_divide))
_binary("TruncateMod Mod", REAL, _dividing(np.fmod))
_binary("Pow", NUMBER, np.power)
_binary("Maximum", REAL, np.maximum)
_binary("Minimum", REAL, np.minimum)
_binary("SquaredDifference", REAL, lambda x, y: np.square(x - y))
_binary("Atan2", FLOAT, np.arctan2)
_binary("Less", REAL, operator.lt, "bool")
_binary("LessEqual", REAL, operator.le, "bool")
_binary("Greater", REAL, operator.gt, "bool")
_binary("GreaterEqual", REAL, operator.ge, "bool")

_unary("Neg", NUMBER, operator.neg)
_unary("Abs", REAL, operator.abs)
_unary("Sign", NUMBER, np.sign)
_unary("Square", NUMBER, np.square)
_unary("Sqrt", INEXACT, np.sqrt)
_unary("Rsqrt", INEXACT, lambda x: 1 / np.sqrt(widened(x)))
_unary("Reciprocal Inv", INEXACT, np.reciprocal)
_unary("Exp", INEXACT, np.exp)
_unary("Expm1", INEXACT, np.expm1)
_unary("Log", INEXACT, np.log)
_unary("Log1p", INEXACT, np.log1p)
_unary("Sin", INEXACT, np.sin)
_unary("Cos", INEXACT, np.cos)
_unary("Tan", INEXACT, np.tan)
_unary("Tanh", INEXACT, np.tanh)
_unary("Sigmoid", INEXACT, lambda x: 1 / (1 + np.exp(-widened(x))))
_unary("Erf", FLOAT, _by_element(math.erf))
_unary("Erfc", FLOAT, _by_element(math.erfc))
_unary("Floor", FLOAT, np.floor)
_unary("Ceil", FLOAT, np.ceil)
_unary("Round Rint", REAL, lambda x: x if x.dtype.kind in "iu" else np.rint(x))
_unary("IsNan", FLOAT, np.isnan, "bool")
_unary("IsInf", FLOAT, np.isinf, "bool")
_unary("IsFinite", FLOAT, np.isfinite, "bool")

_EQUALITY = f"{ANY}; incompatible_shape_error: bool = true"
op("LogicalAnd", "x: bool; y: bool", "", shapes.broadcast, "z: bool")(operator.and_)
op("LogicalOr", "x: bool; y: bool", "", shapes.broadcast, "z: bool")(operator.or_)
op("LogicalNot", "x: bool", "", shapes.same, "y: bool")(operator.invert)


def _equality_shape(node: Node) -> StaticShape:
    return shapes.broadcast(node) if node.attrs["incompatible_shape_error"] else None


@op("Equal", _PAIR, _EQUALITY, _equality_shape, "z: bool")
def equal(x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
    try:
        return np.equal(x, y)
    except ValueError:
        if incompatible_shape_error:
            raise
        return np.array(False)


@op("NotEqual", _PAIR, _EQUALITY, _equality_shape, "z: bool")
def not_equal(x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
    return np.logical_not(equal(x, y, incompatible_shape_error=incompatible_shape_error))


@op("SelectV2", "condition: bool; t: T; e: T", ANY, shapes.broadcast)
def select(condition: Array, then: Array, otherwise: Array) -> Array:
    return np.where(condition, then, otherwise)


@op("Select", "condition: bool; t: T; e: T", ANY, lambda node: node.inputs[1].shape)
def select_rows(condition: Array, then: Array, otherwise: Array) -> Array:
    trailing = (1,) * (then.ndim - condition.ndim)
    return np.where(condition.reshape(condition.shape + trailing), then, otherwise)


@op("ClipByValue", "t: T; clip_value_min: T; clip_value_max: T", REAL, shapes.same)
def clip(x: Array, low: Array, high: Array) -> Array:
    return np.maximum(np.minimum(x, high), low)


@op("AddN", "inputs: N * T", f"N: int; {NUMBER}", shapes.broadcast, "sum: T")
def add_n(*terms: Array) -> Array:
    return functools.reduce(operator.add, map(widened, terms))


@op("Cast", "x: SrcT", "SrcT: type; DstT: type; Truncate: bool = false", shapes.same, "y: DstT")
def cast(x: Array, *, SrcT: str, DstT: str, Truncate: bool) -> Array:
    target = dtypes.named(DstT).numpy
    if target is None or ("string" in (SrcT, DstT) and SrcT != DstT):
        raise InvalidArgument(f"{SrcT} cannot be cast to {DstT}")
    if Truncate and "float" in SrcT and "float" in DstT and target.itemsize < x.itemsize:
        raise InvalidArgument("Truncate=True is not supported between floats")
    # NumPy warns that the imaginary part is lost.
    return (x.real if x.dtype.kind == "c" and target.kind not in "cb" else x).astype(target)


_GRADIENT_HINTS = "grad_{0}: bool = false; grad_{1}: bool = false"
_BATCHED = f"adj_x: bool = false; adj_y: bool = false; {_GRADIENT_HINTS.format('x', 'y')}"


@op(
    "MatMul",
    "a: T; b: T",
    f"transpose_a: bool = false; transpose_b: bool = false; {NUMBER}; "
    + _GRADIENT_HINTS.format("a", "b"),
    shapes.matmul,
    "product: T",
)
def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgument(f"it multiplies matrices, not shapes {a.shape} and {b.shape}")
    return widened(a.T if transpose_a else a) @ widened(b.T if transpose_b else b)


def _adjoint(x: Array) -> Array:
    return x.conj().swapaxes(-1, -2)


@op("BatchMatMul BatchMatMulV2", _PAIR, f"{NUMBER}; {_BATCHED}", shapes.matmul)
def batch_matmul(x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Array:
    return widened(_adjoint(x) if adj_x else x) @ widened(_adjoint(y) if adj_y else y)


@op("Einsum", "inputs: N * T", f"equation: string; N: int; {NUMBER}")
def einsum(*operands: Array, equation: str) -> Array:
    return np.einsum(equation, *map(widened, operands), optimize=True)
