"""Ops that run along axes."""

from collections.abc import Callable

import numpy as np

from ..._core.dtypes import Array
from . import _shapes as shapes
from ._arithmetic import widened
from ._define import INDEX, NUMBER, REAL, op

_Reduce = Callable[[Array, tuple[int, ...], bool], Array]


def _sum(x: Array, axes: tuple[int, ...], keep: bool) -> Array:
    return widened(x).sum(axes, keepdims=keep)


def _mean(x: Array, axes: tuple[int, ...], keep: bool) -> Array:
    total = _sum(x, axes, keep)
    count = total.dtype.type(np.prod([x.shape[axis] for axis in axes]))
    return (total - np.fmod(total, count)) // count if x.dtype.kind in "iu" else total / count


def _extreme(ufunc: np.ufunc, start: str) -> _Reduce:
    def reduce(x: Array, axes: tuple[int, ...], keep: bool) -> Array:
        if x.dtype.kind in "iu":
            initial = getattr(np.iinfo(x.dtype), start)
        else:
            initial = np.inf if start == "max" else -np.inf
        return ufunc.reduce(widened(x), axes, keepdims=keep, initial=initial)

    return reduce


def _register(name: str, dtype: str, types: str, reduce: _Reduce) -> None:
    attrs = f"keep_dims: bool = false; {types}; Tidx: {INDEX}"

    @op(name, f"input: {dtype}; reduction_indices: Tidx", attrs, shapes.reduced, f"output: {dtype}")
    def kernel(x: Array, axes: Array, *, keep_dims: bool) -> Array:
        return reduce(x, shapes.axes_of(axes, x.ndim), keep_dims)


_register("Sum", "T", NUMBER, _sum)
_register("Mean", "T", NUMBER, _mean)
_register("Prod", "T", NUMBER, lambda x, axes, keep: np.prod(widened(x), axes, keepdims=keep))
_register("Max", "T", REAL, _extreme(np.maximum, "min"))
_register("Min", "T", REAL, _extreme(np.minimum, "max"))
_register("All", "bool", "", lambda x, axes, keep: np.all(x, axes, keepdims=keep))
_register("Any", "bool", "", lambda x, axes, keep: np.any(x, axes, keepdims=keep))

_POSITION = f"T: {{floats, ints, bool}}; Tidx: {INDEX}; output_type: {{ints}} = int64"


def _without_nan(x: Array, clamp: np.ufunc, start: str) -> Array:
    """TensorFlow starts from the worst finite number, and a NaN never beats it."""
    x = x if x.dtype.kind in "iub" else widened(x)
    return clamp(x, getattr(np.finfo(x.dtype), start)) if x.dtype.kind == "f" else x


@op("ArgMax", "input: T; dimension: Tidx", _POSITION, shapes.reduced, "output: output_type")
def arg_max(x: Array, axis: Array) -> Array:
    return np.argmax(_without_nan(x, np.fmax, "min"), int(axis))


@op("ArgMin", "input: T; dimension: Tidx", _POSITION, shapes.reduced, "output: output_type")
def arg_min(x: Array, axis: Array) -> Array:
    return np.argmin(_without_nan(x, np.fmin, "max"), int(axis))


@op(
    "Cumsum",
    "x: T; axis: Tidx",
    f"exclusive: bool = false; reverse: bool = false; {NUMBER}; Tidx: {INDEX}",
    shapes.same,
    "out: T",
)
def cumsum(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
    along = np.moveaxis(widened(x), int(axis), 0)[:: -1 if reverse else 1]
    sums = np.cumsum(along, 0)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, int(axis))


@op(
    "TopKV2",
    "input: T; k: Tk",
    f"sorted: bool = true; {REAL}; Tk: {{ints}} = int32; index_type: {{ints}} = int32",
    outputs="values: T; indices: index_type",
)
def top_k(x: Array, k: Array) -> tuple[Array, Array]:
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"k is {k}, but the last axis has {x.shape[-1]} elements")
    # Sorted from the far end, so that of equal elements the first comes first.
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return np.take_along_axis(x, order, -1), order
