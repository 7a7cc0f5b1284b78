"""Element-wise arithmetic, comparisons and logic, and products of matrices."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import dtypes
from ..._core.errors import InvalidArgument
from . import shapes
from .define import ANY, FLOAT, INEXACT, NUMBER, REAL, op

_PAIR = "x: T; y: T"


def widened(x: Any) -> Any:
    """16-bit floats as float32, for sums and chains of operations. The executor rounds back."""
    return x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def checked(x: Any, y: Any) -> Any:
        if y.dtype.kind in "iu" and not y.all():
            raise InvalidArgument("integer division by zero")
        return divide(x, y)

    return checked


def _divide(x: Any, y: Any) -> Any:
    """Integers round towards zero, as in C."""
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _floor_divide(x: Any, y: Any) -> Any:
    # NumPy's own differs from TensorFlow's floor(x / y) where the quotient rounds up.
    return x // y if x.dtype.kind in "iu" else np.floor(x / y)


def _truncate_divide(x: Any, y: Any) -> Any:
    return _divide(x, y) if x.dtype.kind in "iu" else np.trunc(x / y)


def _by_element(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x.astype(np.float64))


# Operators, where they will do: on scalars they are ten times as fast as ufuncs.
_BINARY: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "Add": ("T: {floats, ints, complexes, string}", operator.add),
    "AddV2": (NUMBER, operator.add),
    "Sub": (NUMBER, operator.sub),
    "Mul": (NUMBER, operator.mul),
    "Div": (NUMBER, _dividing(_divide)),
    "RealDiv": (INEXACT, operator.truediv),
    "DivNoNan": (INEXACT, lambda x, y: np.where(y == 0, np.zeros_like(y), x / y)),
    "FloorDiv": (REAL, _dividing(_floor_divide)),
    "FloorMod": (REAL, _dividing(operator.mod)),
    "TruncateDiv": (REAL, _dividing(_truncate_divide)),
    "TruncateMod Mod": (REAL, _dividing(np.fmod)),
    "Pow": (NUMBER, np.power),
    "Maximum": (REAL, np.maximum),
    "Minimum": (REAL, np.minimum),
    "SquaredDifference": (REAL, lambda x, y: np.square(x - y)),
    "Atan2": (FLOAT, np.arctan2),
}
_UNARY: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Neg": (NUMBER, operator.neg),
    "Abs": (REAL, operator.abs),
    "Sign": (NUMBER, np.sign),
    "Square": (NUMBER, np.square),
    "Sqrt": (INEXACT, np.sqrt),
    "Rsqrt": (INEXACT, lambda x: 1 / np.sqrt(widened(x))),
    "Reciprocal Inv": (INEXACT, np.reciprocal),
    "Exp": (INEXACT, np.exp),
    "Expm1": (INEXACT, np.expm1),
    "Log": (INEXACT, np.log),
    "Log1p": (INEXACT, np.log1p),
    "Sin": (INEXACT, np.sin),
    "Cos": (INEXACT, np.cos),
    "Tan": (INEXACT, np.tan),
    "Tanh": (INEXACT, np.tanh),
    "Sigmoid": (INEXACT, lambda x: 1 / (1 + np.exp(-widened(x)))),
    "Erf": (FLOAT, _by_element(math.erf)),
    "Erfc": (FLOAT, _by_element(math.erfc)),
    "Floor": (FLOAT, np.floor),
    "Ceil": (FLOAT, np.ceil),
    "Round Rint": (REAL, lambda x: x if x.dtype.kind in "iu" else np.rint(x)),
}
for _names, (_types, _binary) in _BINARY.items():
    op(_names, _PAIR, _types, shapes.broadcast, "z: T")(_binary)
for _names, (_types, _unary) in _UNARY.items():
    op(_names, "x: T", _types, shapes.same, "y: T")(_unary)
for _names, _test in {"IsNan": np.isnan, "IsInf": np.isinf, "IsFinite": np.isfinite}.items():
    op(_names, "x: T", FLOAT, shapes.same, "y: bool")(_test)

_EQUALITY = f"{ANY}; incompatible_shape_error: bool = true"
_COMPARISONS = {
    "Less": (REAL, operator.lt),
    "LessEqual": (REAL, operator.le),
    "Greater": (REAL, operator.gt),
    "GreaterEqual": (REAL, operator.ge),
}
for _names, (_types, _binary) in _COMPARISONS.items():
    op(_names, _PAIR, _types, shapes.broadcast, "z: bool")(_binary)
for _names, _binary in {"LogicalAnd": operator.and_, "LogicalOr": operator.or_}.items():
    op(_names, "x: bool; y: bool", "", shapes.broadcast, "z: bool")(_binary)
op("LogicalNot", "x: bool", "", shapes.same, "y: bool")(operator.invert)


def _equality_shape(node: Any) -> Any:
    return shapes.broadcast(node) if node.attrs["incompatible_shape_error"] else None


@op("Equal", _PAIR, _EQUALITY, _equality_shape, "z: bool")
def equal(x: Any, y: Any, *, incompatible_shape_error: bool) -> Any:
    try:
        return np.equal(x, y)
    except ValueError:
        if incompatible_shape_error:
            raise
        return np.False_


@op("NotEqual", _PAIR, _EQUALITY, _equality_shape, "z: bool")
def not_equal(x: Any, y: Any, *, incompatible_shape_error: bool) -> Any:
    return np.logical_not(equal(x, y, incompatible_shape_error=incompatible_shape_error))


@op("SelectV2", "condition: bool; t: T; e: T", ANY, shapes.broadcast)
def select(condition: Any, then: Any, otherwise: Any) -> Any:
    return np.where(condition, then, otherwise)


@op("Select", "condition: bool; t: T; e: T", ANY, lambda node: node.inputs[1].shape)
def select_rows(condition: Any, then: Any, otherwise: Any) -> Any:
    trailing = (1,) * (then.ndim - condition.ndim)
    return np.where(condition.reshape(condition.shape + trailing), then, otherwise)


@op("ClipByValue", "t: T; clip_value_min: T; clip_value_max: T", REAL, shapes.same)
def clip(x: Any, low: Any, high: Any) -> Any:
    return np.maximum(np.minimum(x, high), low)


@op("AddN", "inputs: N * T", f"N: int; {NUMBER}", shapes.broadcast, "sum: T")
def add_n(*terms: Any) -> Any:
    return functools.reduce(operator.add, map(widened, terms))


@op("Cast", "x: SrcT", "SrcT: type; DstT: type; Truncate: bool = false", shapes.same, "y: DstT")
def cast(x: Any, *, SrcT: str, DstT: str, Truncate: bool) -> Any:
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
def matmul(a: Any, b: Any, *, transpose_a: bool, transpose_b: bool) -> Any:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgument(f"it multiplies matrices, not shapes {a.shape} and {b.shape}")
    return widened(a.T if transpose_a else a) @ widened(b.T if transpose_b else b)


@op("BatchMatMul BatchMatMulV2", _PAIR, f"{NUMBER}; {_BATCHED}", shapes.matmul)
def batch_matmul(x: Any, y: Any, *, adj_x: bool, adj_y: bool) -> Any:
    return widened(x.conj().mT if adj_x else x) @ widened(y.conj().mT if adj_y else y)


@op("Einsum", "inputs: N * T", f"equation: string; N: int; {NUMBER}")
def einsum(*operands: Any, equation: str) -> Any:
    return np.einsum(equation, *map(widened, operands), optimize=True)
