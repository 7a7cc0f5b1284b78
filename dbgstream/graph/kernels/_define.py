"""A short way to register an op together with its one kernel."""

from collections.abc import Callable

from ..model._op_def import ShapeFunction
from ..model._registry import BUILT_IN, Function

ANY = "T: type"
FLOAT = "T: {floats}"
INEXACT = "T: {floats, complexes}"
REAL = "T: {floats, ints}"
NUMBER = "T: {floats, ints, complexes}"
INDEX = "{int32, int64} = int32"


def declare(
    name: str, inputs: str, attrs: str, shape: ShapeFunction | None, outputs: str = "output: T"
) -> None:
    BUILT_IN.register_op(name, inputs=inputs, outputs=outputs, attrs=attrs, shape=shape)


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
            declare(name, inputs, attrs, shape, outputs)
            BUILT_IN.register_kernel(name, inline=inline, pure=True)(function)
        return function

    return register
