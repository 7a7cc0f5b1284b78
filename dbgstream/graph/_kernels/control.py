"""Sources, checks, and the ops that steer a run."""

from typing import Any

import numpy as np

from ..._core.errors import InvalidArgument
from .._kernel_def import KernelDefBuilder
from .._nodes import Node
from .._registry import BUILT_IN
from .._values import StaticShape, as_tensor, compatible, either
from . import shapes
from .define import ANY, FLOAT, op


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
        shape = either(shape, source.shape)
    return [shape, ()]


# These have no kernels: the executor carries them out, on any device.
BUILT_IN.register_op(
    "Const", outputs="output: dtype", attrs="value: tensor; dtype: type", shape=_constant_shape
)
BUILT_IN.register_op(
    "Placeholder",
    outputs="output: dtype",
    attrs="dtype: type; shape: shape = None",
    shape=shapes.declared,
)
BUILT_IN.register_op(
    "Switch",
    inputs="data: T; pred: bool",
    outputs="output_false: T; output_true: T",
    attrs=ANY,
    shape=shapes.same,
)
BUILT_IN.register_op(
    "Merge",
    inputs="inputs: N * T",
    outputs="output: T; value_index: int32",
    attrs=f"{ANY}; N: int",
    shape=_merged,
)
BUILT_IN.register_op("LoopCond", inputs="input: bool", outputs="output: bool", shape=shapes.same)
_FRAME = "frame_name: string; is_constant: bool = false; parallel_iterations: int = 10"
for _name, _attrs in {"Enter": f"{ANY}; {_FRAME}", "Exit": ANY, "NextIteration": ANY}.items():
    BUILT_IN.register_op(
        _name, inputs="data: T", outputs="output: T", attrs=_attrs, shape=shapes.same
    )


@op("Identity StopGradient Snapshot", "input: T", ANY, shapes.same)
@op("PreventGradient", "input: T", f"{ANY}; message: string = ''", shapes.same)
@op(
    "PlaceholderWithDefault",
    "input: dtype",
    "dtype: type; shape: shape",
    shapes.declared,
    "output: dtype",
)
def identity(value: Any) -> Any:
    return value


@op("IdentityN", "input: T", "T: list(type)", lambda node: [x.shape for x in node.inputs])
def identity_n(*values: Any) -> Any:
    return values[0] if len(values) == 1 else values


@op("NoOp", "", "", outputs="")
def no_op() -> None:
    pass


BUILT_IN.register_kernel(KernelDefBuilder("Identity").device("GPU"), inline=True)(identity)
BUILT_IN.register_kernel(KernelDefBuilder("NoOp").device("GPU"), inline=True)(no_op)


@op("EnsureShape", "input: T", f"shape: shape; {ANY}", shapes.declared)
def ensure_shape(value: Any, *, shape: StaticShape) -> Any:
    if not compatible(value.shape, shape):
        raise InvalidArgument(f"the tensor has shape {value.shape}, not {shape}")
    return value


@op("CheckNumerics", "tensor: T", f"{FLOAT}; message: string", shapes.same)
def check_numerics(value: Any, *, message: str) -> Any:
    if not np.isfinite(value).all():
        raise InvalidArgument(f"{message}: the tensor has NaN or infinite values")
    return value


@op("Assert", "condition: bool; data: T", "T: list(type); summarize: int = 3", outputs="")
def check(condition: Any, *data: Any, summarize: int) -> None:
    if not condition:
        shown = (str(np.ravel(value)[:summarize].tolist()) for value in data)
        raise InvalidArgument(f"assertion failed: {' '.join(shown)}")
