"""How non-finite elements flowed through a replay, and the part of that which led to the harm."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from ..._core.dtypes import Array
from ..._core.finding import Exhibit, Operand
from ..._diagnose.record import Op, Origin, Scope, Value
from .places import Place

# What only moves or converts the operands of the op that a user called.
PLUMBING = frozenset(
    {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "copy"}
)
_SPOKEN = {
    "add_any": "add",
    "conv_general_dilated": "conv",
    "convert_element_type": "astype",
    "dot_general": "matmul",
    "integer_pow": "pow",
    "logistic": "sigmoid",
    "select_n": "where",
    "true_divide": "div",
    "power": "pow",
}


class Code(IntEnum):
    FINITE = 0
    NAN = 1
    POS_INF = 2
    NEG_INF = 3


_NUMBERS = {Code.NAN: np.nan, Code.POS_INF: np.inf, Code.NEG_INF: -np.inf}


def codes_of(array: Array) -> Array | None:
    """A `Code` for each element, or None if all are finite."""
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(array)
        if finite.all():
            return None
        codes = np.where(finite, 0, np.where(np.isnan(array), 1, np.where(array.real > 0, 2, 3)))
    if (codes == codes.flat[0]).all():  # as most are once NaN has spread, and then it takes no room
        return np.broadcast_to(np.int8(codes.flat[0]), codes.shape)
    return codes.astype(np.int8)


@dataclass(eq=False)
class Call:
    """The equations of one op as its user wrote it. An operand that was not kept has no array."""

    place: Place
    scope: Scope
    iterations: tuple[int, ...]
    primitive: str = ""
    operands: list[tuple[Operand, Array | None]] = field(default_factory=list)

    @property
    def name(self) -> str:
        name = self.place.function.removeprefix("_") or self.primitive.removeprefix("reduce_")
        return _SPOKEN.get(name, name)

    def operands_at(self, shape: tuple[int, ...], index: tuple[int, ...]) -> tuple[Operand, ...]:
        """As they were behind this element of a result."""
        operands = []
        for operand, array in self.operands:
            if array is None or not array.size or array.dtype.kind == "c":
                operands.append(operand)
                continue
            value = None
            if array.size == 1:
                value = float(array.flat[0])
            elif self.primitive in ELEMENTWISE and _broadcasts(array.shape, shape):
                value = float(np.broadcast_to(array, shape)[index])
            numbers = array.astype(np.float64)
            low, high = (float(each.reduce(numbers, None)) for each in (np.fmin, np.fmax))
            operands.append(Operand(operand.dtype, operand.shape, value, low, high))
        return tuple(operands)


_ELEMENTWISE = """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt clamp
    convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1 integer_pow
    lgamma log log1p logistic max min mul neg pow reduce_precision rem rsqrt select_n sign sin sinh
    sqrt square stop_gradient sub tan tanh"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def _broadcasts(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)


@dataclass(eq=False)
class Bad:
    """A tensor with non-finite elements. With no `op` it was given to the step."""

    codes: Array
    position: int
    op: Op | None = None
    call: Call | None = None
    primitive: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    # By the position of the operand.
    inputs: dict[int, "Bad"] = field(default_factory=dict)
    # Of a `where`: which case each element took.
    chosen: Array | None = None
    row_axis: int | None = None
    origin: Origin = Origin.UNSEEN
    name: str = ""
    exhibit: Exhibit | None = None
    is_mask: bool = False
    is_constant: bool = False

    def sources(self, position: int, wanted: Array) -> Array:
        """The bad elements of an operand that may be behind the `wanted` ones of this result."""
        is_bad: Array = self.inputs[position].codes != Code.FINITE
        shape = is_bad.shape
        if self.chosen is not None:
            wanted = wanted & (self.chosen == position - 1)
        if self.primitive == "transpose":
            wanted = wanted.transpose(np.argsort(self.parameters["permutation"]))
        elif self.primitive in ("reshape", "squeeze"):
            wanted = wanted.reshape(shape)
        elif self.primitive == "slice":
            whole, given = np.zeros(shape, bool), self.parameters
            steps = given["strides"] or [1] * len(shape)
            whole[*map(slice, given["start_indices"], given["limit_indices"], steps)] = wanted
            wanted = whole
        elif self.primitive in ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod"):
            wanted = np.expand_dims(wanted, tuple(self.parameters["axes"]))
        elif self.primitive in ELEMENTWISE and len(shape) == wanted.ndim:
            stretched = tuple(axis for axis, size in enumerate(shape) if size == 1)
            wanted = np.asarray(wanted.any(stretched, keepdims=True))
        else:
            wanted = np.asarray(wanted.any())
        return np.asarray(is_bad & wanted)


def trail_of(harm: Bad, flow: list[Bad]) -> Value:
    """`harm` as a `Value`, behind which lie only the elements that reached it."""
    wanted = {harm: np.asarray(harm.codes != Code.FINITE)}
    values = {harm: Value()}
    for bad in reversed(flow):  # so that all users of a tensor come before it
        if bad not in wanted:
            continue
        elements, value = wanted.pop(bad), values[bad]
        _describe(value, bad, elements)
        for position, source in bad.inputs.items():
            reached = bad.sources(position, elements)
            if value.op is None or not reached.any():
                continue
            if source.is_constant:
                value.op.fills = True
                continue
            wanted[source] = np.asarray(wanted.get(source, False) | reached)
            value.op.inputs.append(values.setdefault(source, Value()))
    return values[harm]


def _describe(value: Value, bad: Bad, elements: Array) -> None:
    codes = bad.codes
    value.nan, value.pos_inf, value.neg_inf = (
        bool((elements & (codes == code)).any()) for code in _NUMBERS
    )
    worst = np.asarray(elements & (codes == Code.NAN)) if value.nan else elements
    index = tuple(int(each) for each in np.unravel_index(worst.argmax(), worst.shape))
    value.first = _NUMBERS[Code(codes[index])]
    value.op, value.origin, value.name = bad.op, bad.origin, bad.name
    value.exhibit, value.is_mask = bad.exhibit, bad.is_mask
    if bad.row_axis is not None:
        rows = np.moveaxis(worst, bad.row_axis, 0)
        value.rows = tuple(np.flatnonzero(rows.reshape(len(rows), -1).any(1)).tolist())
    if bad.op is not None and bad.call is not None:
        bad.op.name = bad.call.name
        if bad.exhibit is not None:  # only where the fault may have begun
            bad.op.operands = bad.call.operands_at(codes.shape, index)
