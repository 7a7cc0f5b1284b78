"""A short way to register an op together with its one kernel."""

from collections.abc import Callable

from .._op_def import ShapeFunction
from .._registry import BUILT_IN, Function

ANY = "T: type"
FLOAT = "T: {floats}"
INEXACT = "T: {floats, complexes}"
REAL = "T: {floats, ints}"
NUMBER = "T: {floats, ints, complexes}"
INDEX = "{int32, int64} = int32"


def op(
    names: str,
    inputs: str,
    attrs: str,
    shape: ShapeFunction | None = None,
    outputs: str = "output: T",
    *,
    inline: bool = True,
) -> Callable[[Function], Function]:
    """`names` are ops that do the same. Not `inline` if small inputs can mean much work."""

    def register(function: Function) -> Function:
        for name in names.split():
            BUILT_IN.register_op(name, inputs=inputs, outputs=outputs, attrs=attrs, shape=shape)
            BUILT_IN.register_kernel(name, inline=inline)(function)
        return function

    return register
