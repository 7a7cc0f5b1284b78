"""Ops that pick elements by position."""

from collections.abc import Callable
from types import EllipsisType

import numpy as np

from ..._core.dtypes import Array
from ..model._registry import Function
from . import _shapes as shapes
from ._define import ANY, op

_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


@op("Slice", "input: T; begin: Index; size: Index", f"{ANY}; Index: {{ints}}", shapes.by_trial)
def take_block(x: Array, begin: Array, size: Array) -> Array:
    index = []
    for start, length, whole in zip(begin.tolist(), size.tolist(), x.shape, strict=True):
        stop = whole if length == -1 else start + length
        if not 0 <= start <= stop <= whole:
            raise ValueError(f"{size.tolist()} from {begin.tolist()} is outside shape {x.shape}")
        index.append(slice(start, stop))
    return x[tuple(index)]


@op(
    "StridedSlice",
    "input: T; begin: Index; end: Index; strides: Index",
    f"{ANY}; Index: {{ints}}; " + "; ".join(f"{mask}_mask: int = 0" for mask in _MASKS),
    shapes.by_trial,
)
def strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Array:
    index: list[int | slice | EllipsisType | None] = []
    parts = zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True)
    for position, (start, stop, stride) in enumerate(parts):
        bit = 1 << position
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            index.append(start)
        else:
            first, last = None if begin_mask & bit else start, None if end_mask & bit else stop
            index.append(slice(first, last, stride))
    return x[tuple(index)]


def _not_negative(indices: Array) -> Array:
    if np.any(indices < 0):  # NumPy would count from the end
        raise IndexError(f"index {indices.min()} is negative")
    return indices


def _gather_op(name: str, attrs: str, more_inputs: str = "") -> Callable[[Function], Function]:
    inputs = f"params: Tparams; indices: Tindices; {more_inputs}"
    return op(name, inputs, f"Tparams: type; Tindices: {{ints}}; {attrs}", None, "output: Tparams")


@_gather_op("GatherV2", "batch_dims: int = 0; Taxis: {ints}", "axis: Taxis")
def gather(x: Array, indices: Array, axis: Array, *, batch_dims: int) -> Array:
    batch = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    (along,) = shapes.axes_of(axis, x.ndim)
    if not batch:
        return np.take(x, _not_negative(indices), along)
    if along < batch or x.shape[:batch] != indices.shape[:batch]:
        raise ValueError(f"shapes {x.shape} and {indices.shape} do not share {batch} batch axes")
    result = np.empty(x.shape[:along] + indices.shape[batch:] + x.shape[along + 1 :], x.dtype)
    for item in np.ndindex(x.shape[:batch]):
        result[item] = np.take(x[item], _not_negative(indices[item]), along - batch)
    return result


@_gather_op("Gather", "validate_indices: bool = true")
def gather_rows(x: Array, indices: Array) -> Array:
    return np.take(x, _not_negative(indices), 0)


@_gather_op("GatherNd", "bad_indices_policy: {'', 'DEFAULT', 'ERROR'} = ''")
def gather_nd(x: Array, indices: Array) -> Array:
    if not indices.shape[-1]:
        return np.broadcast_to(x, indices.shape[:-1] + x.shape)
    return x[tuple(np.moveaxis(_not_negative(indices), -1, 0))]


@op(
    "OneHot",
    "indices: TI; depth: int32; on_value: T; off_value: T",
    f"axis: int = -1; {ANY}; TI: {{ints}} = int64",
    inline=False,
)
def one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int) -> Array:
    hot = np.expand_dims(indices, -1) == np.arange(int(depth))
    return np.moveaxis(np.where(hot, on, off), -1, axis)


@op(
    "MatrixBandPart",
    "input: T; num_lower: Tindex; num_upper: Tindex",
    f"{ANY}; Tindex: {{int32, int64}} = int64",
    shapes.same,
)
def band(x: Array, lower: Array, upper: Array) -> Array:
    """A negative number of diagonals keeps them all."""
    x = x if lower < 0 else np.triu(x, -int(lower))
    return x if upper < 0 else np.tril(x, int(upper))


@op("Where", "input: T", "T: {floats, ints, complexes, bool} = bool", outputs="index: int64")
def where(x: Array) -> Array:
    return np.argwhere(x)
