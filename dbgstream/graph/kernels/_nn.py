"""Activations, convolution, pooling and normalization."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._core.dtypes import Array
from ..._core.errors import Unsupported
from . import _shapes as shapes
from ._arithmetic import widened
from ._define import FLOAT, NUMBER, REAL, op

T = TypeVar("T")

_SELU = 1.0507009873554805, 1.6732632423543772  # scale and alpha
_FORMAT = "data_format: {'NHWC', 'NCHW'} = 'NHWC'"
_PADDING = "padding: {'SAME', 'VALID', 'EXPLICIT'}; explicit_paddings: list(int) = []"
_CONVOLUTION = (
    f"{REAL}; strides: list(int); {_PADDING}; {_FORMAT}; dilations: list(int) = [1,1,1,1]"
)
_CUDNN_CONVOLUTION = f"{_CONVOLUTION}; use_cudnn_on_gpu: bool = true"
_TRANSPOSED_INPUTS = "input_sizes: int32; filter: T; out_backprop: T"
_POOL = f"ksize: list(int); strides: list(int); {_FORMAT}"


def _elu(x: Array, scale: float = 1, alpha: float = 1) -> Array:
    return scale * np.where(x < 0, alpha * np.expm1(widened(x)), widened(x))


def _log_softmax(x: Array) -> Array:
    shifted = widened(x) - np.max(widened(x), -1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _softmax(x: Array) -> Array:
    weights = np.exp(widened(x) - np.max(widened(x), -1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


op("Relu", "features: T", REAL, shapes.same)(lambda x: np.maximum(x, 0))
op("Relu6", "features: T", REAL, shapes.same)(lambda x: np.minimum(np.maximum(x, 0), 6))
op("Elu", "features: T", FLOAT, shapes.same)(_elu)
op("Selu", "features: T", FLOAT, shapes.same)(lambda x: _elu(x, *_SELU))
op("Softplus", "features: T", FLOAT, shapes.same)(lambda x: np.logaddexp(widened(x), 0))
op("Softsign", "features: T", FLOAT, shapes.same)(lambda x: x / (1 + abs(widened(x))))
op("Softmax", "features: T", FLOAT, shapes.same)(_softmax)
op("LogSoftmax", "features: T", FLOAT, shapes.same)(_log_softmax)


@op("LeakyRelu", "features: T", f"alpha: float = 0.2; {FLOAT} = float32", shapes.same)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, widened(x), alpha * widened(x))


def _per_channel(values: Array, x: Array, data_format: str) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2)) if data_format.startswith("NC") else values


@op("BiasAdd", "value: T; bias: T", f"{NUMBER}; {_FORMAT}", shapes.same)
def bias_add(x: Array, bias: Array, *, data_format: str) -> Array:
    if bias.shape != (x.shape[1 if data_format == "NCHW" else -1],):
        raise ValueError(f"a bias of shape {bias.shape} does not fit the channels of {x.shape}")
    return x + _per_channel(bias, x, data_format)


def _spatial(values: Sequence[T], data_format: str) -> Sequence[T]:
    return values[2:] if data_format == "NCHW" else values[1:3]


def _channels_last(x: Array, data_format: str) -> Array:
    return np.moveaxis(x, 1, -1) if data_format == "NCHW" else x


class _Geometry(NamedTuple):
    """How a convolution or a pool moves its window over a tensor whose channels come last."""

    data_format: str
    strides: Sequence[int]
    padding: str
    explicit_paddings: Sequence[int]
    dilations: Sequence[int]
    ksize: Sequence[int]

    def padded(self, x: Array, size: Sequence[int], fill: float) -> tuple[Array, Array]:
        """Two views of one padded copy of `x`: the part that is `x`, and all the windows.

        The axes of the windows are batch, row, column, channel, and row and column within.
        """
        steps, gaps = (_spatial(v, self.data_format) for v in (self.strides, self.dilations))
        if x.ndim != 4 or np.prod([*self.strides, *self.dilations]) != np.prod([*steps, *gaps]):
            raise ValueError("it needs a tensor of rank 4, and steps only along rows and columns")
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, gaps, strict=True)]
        widths: Sequence[Sequence[int]] = [(0, 0), (0, 0)]
        if self.padding == "EXPLICIT":
            widths = _spatial(np.reshape(self.explicit_paddings, (4, 2)).tolist(), self.data_format)
        elif self.padding == "SAME":
            sides = zip(x.shape[1:3], spans, steps, strict=True)
            lacking = [max(span - (side % step or step), 0) for side, span, step in sides]
            widths = [(total // 2, total - total // 2) for total in lacking]
        whole = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
        (top, _), (left, _) = widths
        inner = whole[:, top : top + x.shape[1], left : left + x.shape[2]]
        windows = sliding_window_view(whole, spans, (1, 2), writeable=True)
        return inner, windows[:, :: steps[0], :: steps[1], :, :: gaps[0], :: gaps[1]]

    def windows(self, x: Array, size: Sequence[int], fill: float) -> Array:
        """Of a tensor in the op's own format."""
        return self.padded(_channels_last(x, self.data_format), size, fill)[1]

    def pools(self, x: Array, fill: float) -> Array:
        size = _spatial(self.ksize, self.data_format)
        if np.prod(self.ksize) != np.prod(size):
            raise ValueError("it pools only along rows and columns")
        return self.windows(x, size, fill)


def _windowed(function: Callable[..., Array]) -> Callable[..., Array]:
    """A kernel from a function of a geometry and the inputs, whose result has channels last."""

    def kernel(
        *inputs: Array,
        data_format: str,
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int] = (),
        dilations: Sequence[int] = (1, 1, 1, 1),
        ksize: Sequence[int] = (),
    ) -> Array:
        geometry = _Geometry(data_format, strides, padding, explicit_paddings, dilations, ksize)
        result = function(geometry, *inputs)
        return np.moveaxis(result, -1, 1) if data_format == "NCHW" else result

    return kernel


@op("Conv2D", "input: T; filter: T", _CUDNN_CONVOLUTION)
@_windowed
def convolution(geometry: _Geometry, x: Array, weights: Array) -> Array:
    windows, weights = geometry.windows(widened(x), weights.shape[:2], 0), widened(weights)
    groups, extra = divmod(windows.shape[3], weights.shape[2])
    if extra or not groups:
        raise ValueError(f"a filter for {weights.shape[2]} channels cannot take {windows.shape[3]}")
    pairs = zip(np.split(windows, groups, 3), np.split(weights, groups, 3), strict=True)
    return np.concatenate([np.tensordot(x, w, ([4, 5, 3], [0, 1, 2])) for x, w in pairs], -1)


@op("DepthwiseConv2dNative", "input: T; filter: T", _CONVOLUTION)
@_windowed
def depthwise_convolution(geometry: _Geometry, x: Array, weights: Array) -> Array:
    windows, weights = geometry.windows(widened(x), weights.shape[:2], 0), widened(weights)
    if windows.shape[3] != weights.shape[2]:
        raise ValueError(f"a filter for {weights.shape[2]} channels cannot take {windows.shape[3]}")
    taps = np.ndindex(weights.shape[:2])
    total = np.asarray(sum(windows[..., i, j, None] * weights[i, j] for i, j in taps))
    return total.reshape(*total.shape[:3], total.shape[3] * total.shape[4])


@op("Conv2DBackpropInput", _TRANSPOSED_INPUTS, _CUDNN_CONVOLUTION, inline=False)
@_windowed
def transposed_convolution(geometry: _Geometry, sizes: Array, weights: Array, x: Array) -> Array:
    """Each element is added to the window that a convolution would have computed it from."""
    x, weights = widened(_channels_last(x, geometry.data_format)), widened(weights)
    sides = sizes.tolist()
    rows, columns = _spatial(sides, geometry.data_format) if len(sides) == 4 else sides
    shape = (len(x), rows, columns, weights.shape[2])
    if len(sides) == 4 and np.prod(sides) != np.prod(shape):
        raise ValueError(f"a filter of shape {weights.shape} cannot give shape {sides}")
    total, windows = geometry.padded(np.zeros(shape, x.dtype), weights.shape[:2], 0)
    if windows.shape[:3] != x.shape[:3]:
        raise ValueError(f"no convolution of shape {shape} has shape {x.shape}")
    for row, column in np.ndindex(weights.shape[:2]):
        windows[..., row, column] += x @ weights[row, column].T
    return total


@op("MaxPool", "input: T", f"{REAL} = float32; {_POOL}; {_PADDING}")
@_windowed
def max_pool(geometry: _Geometry, x: Array) -> Array:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else float(ml_dtypes.finfo(x.dtype).min)
    # As TensorFlow on the CPU: NaN is skipped, and nothing is below the lowest finite number.
    return np.fmax.reduce(geometry.pools(widened(x), lowest), (4, 5), initial=lowest)


@op("AvgPool", "value: T", f"{FLOAT}; {_POOL}; padding: {{'SAME', 'VALID'}}")
@_windowed
def avg_pool(geometry: _Geometry, x: Array) -> Array:
    # Padding does not count towards the mean.
    counts = geometry.pools(np.ones_like(widened(x[:1])), 0).sum((4, 5))
    return geometry.pools(widened(x), 0).sum((4, 5)) / counts


def _batch_norm(names: str, statistics: str, spare_outputs: int) -> None:
    """The outputs after the first are for training; as in TensorFlow, two repeat the moments."""
    inputs = "; ".join(f"{name}: {statistics}" for name in ("scale", "offset", "mean", "variance"))
    spares = [f"reserve_space_{n + 1}" for n in range(spare_outputs)]
    rest = ["batch_mean", "batch_variance", *spares]
    attrs = (
        f"{FLOAT}; epsilon: float = 0.0001; exponential_avg_factor: float = 1; "
        "data_format: string = 'NHWC'; is_training: bool = true"
    )

    @op(
        names,
        f"x: T; {inputs}",
        f"{attrs}; U: {{floats}}" if statistics == "U" else attrs,
        lambda node: [shapes.same(node), *[None] * len(rest)],
        "; ".join(["y: T", *(f"{name}: {statistics}" for name in rest)]),
    )
    def normalize(
        x: Array, *parameters: Array, epsilon: float, data_format: str, is_training: bool
    ) -> tuple[Array | np.generic, ...]:
        if is_training:
            raise Unsupported("is_training=True is not supported: freeze the graph for inference")
        scale, offset, mean, variance = (_per_channel(p, x, data_format) for p in parameters)
        y = (widened(x) - mean) * (scale / np.sqrt(variance + epsilon)) + offset
        return (y, *parameters[2:], *parameters[2:], np.float32(0))[: len(rest) + 1]


_batch_norm("FusedBatchNorm", "T", 2)
_batch_norm("FusedBatchNormV2", "U", 2)
_batch_norm("FusedBatchNormV3", "U", 3)
