"""Descriptions of kernels, as TensorFlow's KernelDef messages."""

import copy
from collections.abc import Iterable
from typing import Self

from ..._core import dtypes
from ..._core.errors import InvalidArgument, Unsupported
from ..._core.events import check_index
from ..._wire.messages import tf
from ._values import DTypeLike, as_dtype, listed

KernelDef = tf.KernelDef


class KernelDefBuilder:
    """Says which nodes a kernel fits. Every method but `build` returns the builder."""

    def __init__(self, op: str) -> None:
        self._def = KernelDef(op=op)

    def device(self, device_type: str) -> Self:
        self._def.device_type = device_type
        return self

    def type_constraint(self, attr: str, allowed: DTypeLike | Iterable[DTypeLike]) -> Self:
        """Limits a type attribute to one dtype, or to a list of them."""
        values = tf.AttrValueListValue(type=[dtype_code(as_dtype(x)) for x in listed(allowed)])
        self._def.constraint.append(tf.KernelDefAttrConstraint(attr, tf.AttrValue(list=values)))
        return self

    def host_memory(self, arg: str) -> Self:
        self._def.host_memory_arg.append(arg)
        return self

    def label(self, label: str) -> Self:
        """Makes the kernel fit only nodes built with this label."""
        if self._def.label:
            raise InvalidArgument(
                f"the kernel cannot have the label {label!r}: it is already {self._def.label!r}"
            )
        self._def.label = label
        return self

    def priority(self, priority: int) -> Self:
        """Of the kernels that fit a node, the one with the highest priority runs."""
        self._def.priority = check_index("priority", priority, lowest=-(1 << 31))
        return self

    def build(self) -> KernelDef:
        return copy.deepcopy(self._def)


def dtype_code(dtype: str) -> tf.DataType:
    code = dtypes.named(dtype).code
    if not code:
        raise Unsupported(f"TensorFlow has no dtype {dtype}")
    return tf.DataType(code)
