"""Follows NaN and infinities from op to op, and fills the record of a step."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from ..._adapt.cases import exhibit
from ..._core.dtypes import Array
from ..._core.finding import Operand, Pass
from ..._diagnose.record import Line, Op, Origin, Scope, Value
from .. import _compat
from .._compat import Handle, Tensor
from .._notes.layers import NameOf, registry

UNNAMED = "a variable"

_SPOKEN = {
    "RealDiv": "div",
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "MatMul": "matmul",
    "BatchMatMul": "matmul",
    "Select": "where",
    "Pack": "stack",
    "EagerPyFunc": "py_function",
    "PyFunc": "numpy_function",
    "Log1p": "log1p",
    **{name: f"reduce_{name.lower()}" for name in ("Sum", "Mean", "Prod", "Max", "Min")},
}
# Each element of the result comes from the same element of the inputs.
_ELEMENTWISE = re.compile(
    r"Add|AddN|BiasAdd|Sub|Mul|MulNoNan|(Real|Floor)?Div|DivNoNan|(Floor)?Mod|Pow|Neg|Abs|Square"
    r"|SquaredDifference|Maximum|Minimum|Select|Cast|Identity|StopGradient|Reciprocal|Inv|R?[sS]qrt"
    r"|Exp|Expm1|Log|Log1p|Xlogy|Xlog1py|Xdivy|A?([sS]in|[cC]os|[tT]an)h?|Atan2|Sigmoid|Softplus"
    r"|Relu6?|LeakyRelu|Elu|Selu|Erf|Erfinv|Lgamma|Digamma|ClipByValue"
)
_CONTAINERS = tf.variant, tf.resource
_MOST_OPERANDS = 4


@dataclass(frozen=True)
class Place:
    """Where an op ran. One of the backward pass has the type and inputs of its forward op."""

    type: str
    scope: Scope
    pass_: Pass
    line: Line | None
    operands: Sequence[Tensor]


def spoken(op_type: str) -> str:
    """`SoftmaxCrossEntropyWithLogits` is `softmax_cross_entropy_with_logits`."""
    name = _unversioned(op_type)
    return _SPOKEN.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def count_bad(tensor: Tensor) -> int:
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return 0
    finite = np.isfinite(_compat.view(tensor))
    return int(finite.size - np.count_nonzero(finite))


class Flow:
    """`data` is the batch, by name."""

    def __init__(self, name_of: NameOf | None = None) -> None:
        self.data: dict[str, Tensor] = {}
        self.name_of = name_of
        self._values: dict[int, Value] = {}  # by the number of the tensor
        self._position = 0

    @property
    def batch_rows(self) -> int:
        return next((int(each.shape[0]) for each in self.data.values() if each.shape.rank), 0)

    def value_of(self, tensor: Tensor) -> Value | None:
        return self._values.get(_compat.number_of(tensor))

    def alias(self, number: int, tensor: Tensor) -> None:
        """The tensor of this number is a copy of `tensor`."""
        if value := self.value_of(tensor):
            self._values[number] = value

    def add_data(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in _CONTAINERS:
            self.data.setdefault(name, tensor)
            self.add_source(name, tensor, Origin.DATA)

    def add_source(self, name: str, tensor: Tensor, origin: Origin) -> None:
        if count_bad(tensor) and self.value_of(tensor) is None:
            value = self._new_value(tensor, name)
            value.origin = origin
            array = _compat.view(tensor)
            value.is_mask = bool(((array == 0) | (array == -np.inf)).all())

    def see(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        place: Callable[[], Place],
    ) -> None:
        """An op has run. `place` is called only if that matters."""
        self._position += 1
        if not outputs and inputs and inputs[0].dtype == tf.resource:
            outputs = inputs[:1]  # it has written to a variable
        for output in outputs:
            if output.dtype in _CONTAINERS:
                self._see_container(op_type, inputs, output, place)
            elif count_bad(output) and self.value_of(output) is None:
                self._see_bad(op_type, inputs, output, place)

    def _see_container(
        self, op_type: str, inputs: Sequence[Tensor], output: Tensor, place: Callable[[], Place]
    ) -> None:
        """A list, an optional or a variable passes on whatever was put into it."""
        values = [value for each in inputs if (value := self.value_of(each))]
        if len(values) == 1:
            self._values[_compat.number_of(output)] = values[0]
        elif values:
            self._values[_compat.number_of(output)] = Value(
                nan=any(each.nan for each in values),
                pos_inf=any(each.pos_inf for each in values),
                neg_inf=any(each.neg_inf for each in values),
                op=self._new_op(place(), values),
            )

    def _see_bad(
        self, op_type: str, inputs: Sequence[Tensor], output: Tensor, place: Callable[[], Place]
    ) -> None:
        if inputs and inputs[0].dtype == tf.resource and self.value_of(inputs[0]) is None:
            self._see_weight(inputs[0], output)
            return
        array = _compat.view(output)
        # NaN is followed before any infinity, so it is the NaN that must be explained.
        bad = np.isnan(array) if np.isnan(array).any() else np.isinf(array)
        reached = [each for each in inputs if _reaches(op_type, inputs, each, array)]
        where = place()
        op = self._new_op(where, [value for each in reached if (value := self.value_of(each))])
        op.fills = any(self.value_of(each) is None for each in reached)
        at = np.unravel_index(bad.argmax(), bad.shape)
        is_elementwise = bool(_ELEMENTWISE.fullmatch(_unversioned(where.type)))
        op.operands = tuple(
            _operand(each, array.shape, at if is_elementwise else None)
            for each in where.operands[:_MOST_OPERANDS]
            if _is_shown(each, where.type)
        )
        value = self._new_value(output, "")
        value.op, value.first = op, float(np.real(array[at]))

    def _see_weight(self, handle: Handle, output: Tensor) -> None:
        weight = registry.weight_of(handle)
        name = weight.name_by(self.name_of) if weight else UNNAMED
        self.add_source(name, output, Origin.PARAMETER)

    def _new_op(self, place: Place, inputs: list[Value]) -> Op:
        name = spoken(place.type)
        return Op(name, place.scope, place.pass_, place.line, inputs, position=self._position)

    def _new_value(self, tensor: Tensor, name: str) -> Value:
        array = _compat.view(tensor)
        value = Value(bool(np.isnan(array).any()), name=name, exhibit=exhibit(name, array))
        value.pos_inf = bool((np.isinf(array) & (np.real(array) >= 0)).any())
        value.neg_inf = bool((np.real(array) == -np.inf).any())
        if array.ndim and len(array) == self.batch_rows:
            bad = np.isnan(array) if value.nan else np.isinf(array)
            value.rows = tuple(np.flatnonzero(bad.reshape(len(array), -1).any(1)).tolist())
        self._values[_compat.number_of(tensor)] = value
        return value


def _unversioned(op_type: str) -> str:
    return re.sub(r"V\d$", "", op_type)


def _reaches(op_type: str, inputs: Sequence[Tensor], tensor: Tensor, result: Array) -> bool:
    """Whether a bad element of this input may be behind a bad one of the result."""
    if tensor.dtype in _CONTAINERS:
        return tensor.dtype == tf.variant or tensor is inputs[0]
    if not count_bad(tensor):
        return False
    name = _unversioned(op_type)
    if not _ELEMENTWISE.fullmatch(name.removesuffix("Grad")):
        return True
    try:
        overlap = ~np.isfinite(_compat.view(tensor)) & ~np.isfinite(result)
        if op_type == "SelectV2" and inputs[1] is not inputs[2]:
            overlap = overlap & (_compat.view(inputs[0]) == (tensor is inputs[1]))
    except ValueError:  # a bias along another axis
        return True
    return bool(overlap.any())


def _is_shown(tensor: Tensor, op_type: str) -> bool:
    """Integers are axes and shapes, unless they are labels."""
    return bool(tensor.dtype.is_floating or (tensor.dtype.is_integer and "Entropy" in op_type))


def _operand(tensor: Tensor, shape: tuple[int, ...], at: Any) -> Operand:
    array = _compat.view(tensor).astype(np.float64)
    value = float(array) if not array.ndim else None
    if at is not None and value is None:
        try:
            value = float(np.broadcast_to(array, shape)[at])
        except ValueError:  # a gradient that has been summed back to a smaller shape
            value = None
    numbers = array[~np.isnan(array)]
    low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (None, None)
    return Operand(tensor.dtype.name, array.shape, value, low, high)
