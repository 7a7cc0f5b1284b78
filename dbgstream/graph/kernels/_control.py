"""Sources, checks, and the ops that steer a run."""

import numpy as np

from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..model._kernel_def import KernelDefBuilder
from ..model._nodes import Node
from ..model._registry import BUILT_IN
from ..model._values import StaticShape, as_tensor, common_shape, compatible
from . import _shapes as shapes
from ._define import ANY, FLOAT, declare, op
from ._layout import one_or_all


def _constant_shape(node: Node) -> StaticShape:
    value, dtype = node.attrs["value"], node.attrs["dtype"]
    if as_tensor(value, dtype)[1].dtype != value.dtype:
        raise InvalidArgument(f"the value is {value.dtype}, not {dtype}")
    return tuple(value.shape)


def _merged(node: Node) -> list[StaticShape]:
    if not node.inputs:
        raise InvalidArgument("it needs an input")
    shape = shapes.same(node)
    for source in node.inputs:
        shape = common_shape(shape, source.shape)
    return [shape, ()]


# These have no kernels: the executor carries them out, on any device.
declare("Const", "", "value: tensor; dtype: type", _constant_shape, "output: dtype")
declare("Placeholder", "", "dtype: type; shape: shape = None", shapes.declared, "output: dtype")
declare("Switch", "data: T; pred: bool", ANY, shapes.same, "output_false: T; output_true: T")
declare("Merge", "inputs: N * T", f"{ANY}; N: int", _merged, "output: T; value_index: int32")
declare("LoopCond", "input: bool", "", shapes.same, "output: bool")
_FRAME = "frame_name: string; is_constant: bool = false; parallel_iterations: int = 10"
declare("Enter", "data: T", f"{ANY}; {_FRAME}", shapes.same)
declare("Exit", "data: T", ANY, shapes.same)
declare("NextIteration", "data: T", ANY, shapes.same)


@op("Identity StopGradient Snapshot", "input: T", ANY, shapes.same)
@op("PreventGradient", "input: T", f"{ANY}; message: string = ''", shapes.same)
@op(
    "PlaceholderWithDefault",
    "input: dtype",
    "dtype: type; shape: shape",
    shapes.declared,
    "output: dtype",
)
def identity(value: object) -> object:
    return value


@op("IdentityN", "input: T", "T: list(type)", lambda node: [x.shape for x in node.inputs])
def identity_n(*values: object) -> object:
    return one_or_all(values)


@op("NoOp", "", "", outputs="")
def no_op() -> None:
    pass


BUILT_IN.register_kernel(KernelDefBuilder("Identity").device("GPU"), inline=True, pure=True)(
    identity
)
BUILT_IN.register_kernel(KernelDefBuilder("NoOp").device("GPU"), inline=True, pure=True)(no_op)


@op("EnsureShape", "input: T", f"shape: shape; {ANY}", shapes.declared)
def ensure_shape(value: Array, *, shape: StaticShape) -> Array:
    if not compatible(value.shape, shape):
        raise InvalidArgument(f"the tensor has shape {value.shape}, not {shape}")
    return value


@op("CheckNumerics", "tensor: T", f"{FLOAT}; message: string", shapes.same)
def check_numerics(value: Array, *, message: str) -> Array:
    if not np.isfinite(value).all():
        raise InvalidArgument(f"{message}: the tensor has NaN or infinite values")
    return value


@op("Assert", "condition: bool; data: T", "T: list(type); summarize: int = 3", outputs="")
def check(condition: Array, *data: Array, summarize: int) -> None:
    if not condition:
        shown = (str(np.ravel(value)[:summarize].tolist()) for value in data)
        raise InvalidArgument(f"assertion failed: {' '.join(shown)}")
