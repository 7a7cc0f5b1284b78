"""Activations, convolution, pooling and normalization."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._core.errors import Unsupported
from . import shapes
from .arithmetic import widened
from .define import FLOAT, NUMBER, REAL, op

_FORMAT = "data_format: {'NHWC', 'NCHW'} = 'NHWC'"
_PADDING = "padding: {'SAME', 'VALID', 'EXPLICIT'}; explicit_paddings: list(int) = []"
_CONVOLUTION = (
    f"{REAL}; strides: list(int); {_PADDING}; {_FORMAT}; dilations: list(int) = [1,1,1,1]"
)
_POOL = f"ksize: list(int); strides: list(int); {_FORMAT}"


def _elu(x: Any, scale: float = 1, alpha: float = 1) -> Any:
    return scale * np.where(x < 0, alpha * np.expm1(widened(x)), widened(x))


def _log_softmax(x: Any) -> Any:
    shifted = widened(x) - np.max(widened(x), -1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _softmax(x: Any) -> Any:
    weights = np.exp(widened(x) - np.max(widened(x), -1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


_ACTIVATIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Relu": (REAL, lambda x: np.maximum(x, 0)),
    "Relu6": (REAL, lambda x: np.minimum(np.maximum(x, 0), 6)),
    "Elu": (FLOAT, _elu),
    "Selu": (FLOAT, lambda x: _elu(x, 1.0507009873554805, 1.6732632423543772)),
    "Softplus": (FLOAT, lambda x: np.logaddexp(widened(x), 0)),
    "Softsign": (FLOAT, lambda x: x / (1 + abs(widened(x)))),
    "Softmax": (FLOAT, _softmax),
    "LogSoftmax": (FLOAT, _log_softmax),
}
for _name, (_types, _activation) in _ACTIVATIONS.items():
    op(_name, "features: T", _types, shapes.same)(_activation)


@op("LeakyRelu", "features: T", f"alpha: float = 0.2; {FLOAT} = float32", shapes.same)
def leaky_relu(x: Any, *, alpha: float) -> Any:
    return np.where(x > 0, widened(x), alpha * widened(x))


def _per_channel(values: Any, x: Any, data_format: str) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 2)) if data_format.startswith("NC") else values


@op("BiasAdd", "value: T; bias: T", f"{NUMBER}; {_FORMAT}", shapes.same)
def bias_add(x: Any, bias: Any, *, data_format: str) -> Any:
    if bias.shape != (x.shape[1 if data_format == "NCHW" else -1],):
        raise ValueError(f"a bias of shape {bias.shape} does not fit the channels of {x.shape}")
    return x + _per_channel(bias, x, data_format)


def _spatial(values: Sequence[Any], data_format: str) -> Sequence[Any]:
    return values[2:] if data_format == "NCHW" else values[1:3]


def _windows(
    x: Any,
    size: Sequence[int],
    fill: float,
    data_format: str,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    dilations: Sequence[int] = (1, 1, 1, 1),
) -> Any:
    """A view with axes batch, row, column, channel, and row and column within the window."""
    x = np.moveaxis(x, 1, -1) if data_format == "NCHW" else x
    geometry = (data_format, strides, padding, explicit_paddings, dilations)
    steps, gaps, spans, widths = _layout(x.shape, size, *geometry)
    padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
    view = sliding_window_view(padded, spans, (1, 2))
    return view[:, :: steps[0], :: steps[1], :, :: gaps[0], :: gaps[1]]


def _layout(
    shape: Sequence[int],
    size: Sequence[int],
    data_format: str,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int],
    dilations: Sequence[int],
) -> tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[Any]]:
    """For rows and columns: the steps, the gaps and span of a window, and the padding."""
    steps, gaps = _spatial(strides, data_format), _spatial(dilations, data_format)
    if len(shape) != 4 or np.prod([*strides, *dilations]) != np.prod([*steps, *gaps]):
        raise ValueError("it needs a tensor of rank 4, and steps only along rows and columns")
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, gaps, strict=True)]
    widths: Sequence[Any] = [(0, 0), (0, 0)]
    if padding == "EXPLICIT":
        widths = _spatial(np.reshape(explicit_paddings, (4, 2)).tolist(), data_format)
    elif padding == "SAME":
        sides = zip(shape[1:3], spans, steps, strict=True)
        lacking = [max(span - (side % step or step), 0) for side, span, step in sides]
        widths = [(total // 2, total - total // 2) for total in lacking]
    return steps, gaps, spans, widths


def _formatted(x: Any, data_format: str) -> Any:
    return np.moveaxis(x, -1, 1) if data_format == "NCHW" else x


def _convolution(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def convolve(
        x: Any,
        weights: Any,
        *,
        data_format: str,
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int],
        dilations: Sequence[int],
    ) -> Any:
        geometry = (data_format, strides, padding, explicit_paddings, dilations)
        windows = _windows(widened(x), weights.shape[:2], 0, *geometry)
        return _formatted(combine(windows, widened(weights)), data_format)

    return convolve


def _across_channels(windows: Any, weights: Any) -> Any:
    groups, extra = divmod(windows.shape[3], weights.shape[2])
    if extra or not groups:
        raise ValueError(f"a filter for {weights.shape[2]} channels cannot take {windows.shape[3]}")
    pairs = zip(np.split(windows, groups, 3), np.split(weights, groups, 3), strict=True)
    return np.concatenate([np.tensordot(x, w, ([4, 5, 3], [0, 1, 2])) for x, w in pairs], -1)


def _within_channels(windows: Any, weights: Any) -> Any:
    if windows.shape[3] != weights.shape[2]:
        raise ValueError(f"a filter for {weights.shape[2]} channels cannot take {windows.shape[3]}")
    taps = np.ndindex(weights.shape[:2])
    total: Any = sum(windows[..., row, column, None] * weights[row, column] for row, column in taps)
    return total.reshape(*total.shape[:3], total.shape[3] * total.shape[4])


op("Conv2D", "input: T; filter: T", f"{_CONVOLUTION}; use_cudnn_on_gpu: bool = true")(
    _convolution(_across_channels)
)
op("DepthwiseConv2dNative", "input: T; filter: T", _CONVOLUTION)(_convolution(_within_channels))


@op(
    "Conv2DBackpropInput",
    "input_sizes: int32; filter: T; out_backprop: T",
    f"{_CONVOLUTION}; use_cudnn_on_gpu: bool = true",
    inline=False,
)
def transposed_convolution(
    sizes: Any,
    weights: Any,
    x: Any,
    *,
    data_format: str,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int],
    dilations: Sequence[int],
) -> Any:
    """Each element is added to the window that a convolution would have computed it from."""
    x, weights = widened(np.moveaxis(x, 1, -1) if data_format == "NCHW" else x), widened(weights)
    rows, columns = _spatial(sizes.tolist(), data_format) if len(sizes) == 4 else sizes.tolist()
    shape = (len(x), rows, columns, weights.shape[2])
    if len(sizes) == 4 and np.prod(sizes) != np.prod(shape):
        raise ValueError(f"a filter of shape {weights.shape} cannot give shape {sizes.tolist()}")
    geometry = (data_format, strides, padding, explicit_paddings, dilations)
    steps, gaps, spans, widths = _layout(shape, weights.shape[:2], *geometry)
    total = np.pad(np.zeros(shape, x.dtype), [(0, 0), *widths, (0, 0)])
    windows = sliding_window_view(total, spans, (1, 2), writeable=True)[:, :: steps[0], :: steps[1]]
    if windows.shape[:3] != x.shape[:3]:
        raise ValueError(f"no convolution of shape {shape} has shape {x.shape}")
    for row, column in np.ndindex(weights.shape[:2]):
        windows[..., row * gaps[0], column * gaps[1]] += x @ weights[row, column].T
    (top, _), (left, _) = widths
    return _formatted(total[:, top : top + rows, left : left + columns], data_format)


def _pool_size(ksize: Sequence[int], data_format: str) -> Sequence[int]:
    if np.prod(ksize) != np.prod(_spatial(ksize, data_format)):
        raise ValueError("it pools only along rows and columns")
    return _spatial(ksize, data_format)


@op("MaxPool", "input: T", f"{REAL} = float32; {_POOL}; {_PADDING}")
def max_pool(
    x: Any,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int],
    data_format: str,
) -> Any:
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else float(ml_dtypes.finfo(x.dtype).min)
    geometry = (data_format, strides, padding, explicit_paddings)
    windows = _windows(widened(x), _pool_size(ksize, data_format), lowest, *geometry)
    # As TensorFlow on the CPU: NaN is skipped, and nothing is below the lowest finite number.
    return _formatted(np.fmax.reduce(windows, (4, 5), initial=lowest), data_format)


@op("AvgPool", "value: T", f"{FLOAT}; {_POOL}; padding: {{'SAME', 'VALID'}}")
def avg_pool(
    x: Any, *, ksize: Sequence[int], strides: Sequence[int], padding: str, data_format: str
) -> Any:
    # Padding does not count towards the mean.
    sums, counts = (
        _windows(values, _pool_size(ksize, data_format), 0, data_format, strides, padding).sum(
            (4, 5)
        )
        for values in (widened(x), np.ones_like(widened(x[:1])))
    )
    return _formatted(sums / counts, data_format)


def _batch_norm(names: str, statistics: str, spare_outputs: int) -> None:
    """The outputs after the first are for training; as in TensorFlow, two repeat the moments."""
    inputs = "; ".join(f"{name}: {statistics}" for name in ("scale", "offset", "mean", "variance"))
    rest = [
        "batch_mean",
        "batch_variance",
        *(f"reserve_space_{n + 1}" for n in range(spare_outputs)),
    ]
    attrs = (
        f"{FLOAT}; epsilon: float = 0.0001; exponential_avg_factor: float = 1; "
        "data_format: string = 'NHWC'; is_training: bool = true"
    )

    @op(
        names,
        f"x: T; {inputs}",
        attrs + "; U: {floats}" * (statistics == "U"),
        lambda node: [shapes.same(node), *[None] * len(rest)],
        "; ".join(["y: T", *(f"{name}: {statistics}" for name in rest)]),
    )
    def normalize(
        x: Any, *parameters: Any, epsilon: float, data_format: str, is_training: bool
    ) -> Any:
        if is_training:
            raise Unsupported("is_training=True is not supported: freeze the graph for inference")
        scale, offset, mean, variance = (_per_channel(p, x, data_format) for p in parameters)
        y = (widened(x) - mean) * (scale / np.sqrt(variance + epsilon)) + offset
        return (y, *parameters[2:], *parameters[2:], np.float32(0))[: len(rest) + 1]


_batch_norm("FusedBatchNorm", "T", 2)
_batch_norm("FusedBatchNormV2", "U", 2)
_batch_norm("FusedBatchNormV3", "U", 3)
