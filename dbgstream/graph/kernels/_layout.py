"""Ops that report shapes, make tensors of a shape, or rearrange elements."""

from collections.abc import Sequence

import numpy as np

from ..._core.dtypes import Array
from ..model._nodes import Node
from ..model._values import StaticShape
from . import _shapes as shapes
from ._define import ANY, INDEX, op

_MEASURE = f"{ANY}; out_type: {INDEX}"


def _rank_long(node: Node) -> list[StaticShape]:
    return [(None if x.shape is None else len(x.shape),) for x in node.inputs]


def _stacked(node: Node) -> StaticShape:
    shape = shapes.same(node) if node.inputs else None
    if shape is None:
        return None
    (axis,) = shapes.axes_of(node.attrs["axis"], len(shape) + 1)
    return (*shape[:axis], len(node.inputs), *shape[axis:])


def one_or_all(parts: Sequence[object]) -> object:
    """A kernel's result when the number of outputs varies."""
    return parts[0] if len(parts) == 1 else tuple(parts)


def blank(shape: Sequence[int], like: Array) -> Array:
    return np.full(shape, b"" if like.dtype == object else 0, like.dtype)


@op("Shape", "input: T", _MEASURE, _rank_long, "output: out_type")
@op("ShapeN", "input: N * T", f"N: int; {_MEASURE}", _rank_long, "output: N * out_type")
def shape_of(*values: Array) -> object:
    return one_or_all([np.array(value.shape, np.int64) for value in values])


op("Size", "input: T", _MEASURE, shapes.scalar, "output: out_type")(lambda x: x.size)
op("Rank", "input: T", ANY, shapes.scalar, "output: int32")(lambda x: x.ndim)
op("ZerosLike", "x: T", ANY, shapes.same, "y: T")(lambda x: blank(x.shape, x))
op("OnesLike", "x: T", "T: {floats, ints, complexes, bool}", shapes.same, "y: T")(
    lambda x: np.ones_like(x)
)


@op(
    "Fill",
    "dims: index_type; value: T",
    f"{ANY}; index_type: {INDEX}",
    shapes.listed_in(0),
    inline=False,
)
def fill(sizes: Array, value: Array) -> Array:
    return np.full(sizes.tolist(), value, value.dtype)


@op(
    "Range",
    "start: Tidx; limit: Tidx; delta: Tidx",
    "Tidx: {floats, ints} = int32",
    lambda node: (None,),
    "output: Tidx",
    inline=False,
)
def count(start: Array, limit: Array, delta: Array) -> Array:
    if delta == 0 or (start > limit if delta > 0 else start < limit):
        raise ValueError(f"steps of {delta} do not lead from {start} to {limit}")
    if start.dtype.kind in "iu":
        return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)
    return start + np.arange(int(np.ceil((limit - start) / delta))).astype(start.dtype) * delta


def _reshaped(node: Node) -> StaticShape:
    tried = shapes.by_trial(node)
    return shapes.listed_in(1)(node) if tried is None else tried


@op("Reshape", "tensor: T; shape: Tshape", f"{ANY}; Tshape: {INDEX}", _reshaped)
def reshape(x: Array, sizes: Array) -> Array:
    if np.any(sizes < -1):  # NumPy takes any negative size for -1
        raise ValueError(f"{sizes.tolist()} is not a shape")
    return x.reshape(sizes.tolist())


@op("ExpandDims", "input: T; dim: Tdim", f"{ANY}; Tdim: {INDEX}", shapes.by_trial)
def expand_dims(x: Array, axis: Array) -> Array:
    return np.expand_dims(x, axis.item())


@op("Squeeze", "input: T", f"{ANY}; squeeze_dims: list(int) = []", shapes.by_trial)
def squeeze(x: Array, *, squeeze_dims: tuple[int, ...]) -> Array:
    return np.squeeze(x, shapes.axes_of(squeeze_dims, x.ndim) or None)


@op("Transpose", "x: T; perm: Tperm", f"{ANY}; Tperm: {INDEX}", shapes.transposed, "y: T")
def transpose(x: Array, order: Array) -> Array:
    return np.transpose(x, order.tolist())


@op("ReverseV2", "tensor: T; axis: Tidx", f"Tidx: {INDEX}; {ANY}", shapes.same)
def reverse(x: Array, axes: Array) -> Array:
    return np.flip(x, axes.tolist())


@op("BroadcastTo", "input: T; shape: Tidx", f"{ANY}; Tidx: {INDEX}", shapes.listed_in(1))
def broadcast_to(x: Array, sizes: Array) -> Array:
    return np.broadcast_to(x, sizes.tolist())


@op("Tile", "input: T; multiples: Tmultiples", f"{ANY}; Tmultiples: {INDEX}", inline=False)
def tile(x: Array, multiples: Array) -> Array:
    if multiples.shape != (x.ndim,):
        raise ValueError(f"{multiples.tolist()} is not one multiple for each of {x.ndim} axes")
    return np.tile(x, multiples.tolist())


@op("ConcatV2", "values: N * T; axis: Tidx", f"N: int; {ANY}; Tidx: {INDEX}", shapes.concatenated)
def concat(*values: Array) -> Array:
    return np.concatenate(values[:-1], values[-1].item())


@op("Pack", "values: N * T", f"N: int; {ANY}; axis: int = 0", _stacked)
def stack(*values: Array, axis: int) -> Array:
    return np.stack(values, axis)


@op("Unpack", "value: T", f"num: int; {ANY}; axis: int = 0", outputs="output: num * T")
def unstack(x: Array, *, num: int, axis: int) -> object:
    if x.shape[axis] != num:
        raise ValueError(f"axis {axis} has {x.shape[axis]} elements, not {num}")
    return one_or_all(list(np.moveaxis(x, axis, 0)))


_PARTS = "output: num_split * T"


@op("Split", "split_dim: int32; value: T", f"num_split: int; {ANY}", outputs=_PARTS)
def split(axis: Array, x: Array, *, num_split: int) -> object:
    return one_or_all(np.split(x, num_split, axis.item()))


@op(
    "SplitV",
    "value: T; size_splits: Tlen; split_dim: int32",
    f"num_split: int; {ANY}; Tlen: {{ints}} = int64",
    outputs=_PARTS,
)
def split_sizes(x: Array, sizes: Array, axis: Array) -> object:
    whole = x.shape[axis.item()]
    parts = np.where(sizes == -1, whole - sizes[sizes != -1].sum(), sizes)
    if parts.sum() != whole or np.any(parts < 0):
        raise ValueError(f"sizes {sizes.tolist()} do not add up to {whole}")
    return one_or_all(np.split(x, np.cumsum(parts)[:-1], axis.item()))


_PADDED = f"{ANY}; Tpaddings: {INDEX}"


@op("Pad", "input: T; paddings: Tpaddings", _PADDED, inline=False)
@op("PadV2", "input: T; paddings: Tpaddings; constant_values: T", _PADDED, inline=False)
def pad(x: Array, widths: Array, *value: Array) -> Array:
    return np.pad(x, widths, constant_values=value[0] if value else blank((), x)) if x.ndim else x


@op("MirrorPad", "input: T; paddings: Tpaddings", f"{_PADDED}; mode: {{'REFLECT', 'SYMMETRIC'}}")
def mirror_pad(x: Array, widths: Array, *, mode: str) -> Array:
    if np.any(widths.max(1) > np.array(x.shape) - (mode == "REFLECT")):
        raise ValueError(f"paddings {widths.tolist()} are wider than shape {x.shape} can mirror")
    return np.pad(x, widths, "reflect" if mode == "REFLECT" else "symmetric")
