"""Tensor lists, in which TensorFlow's map_fn, scan and recurrent layers gather their results."""

import functools
from typing import NamedTuple

import numpy as np

from ..._core import dtypes
from ..._core.dtypes import Array
from ..model._values import StaticShape, as_shape, fully_known
from . import _shapes as shapes
from ._define import INDEX, op

_ELEMENT = "element_dtype: type"
_SHAPED = f"{_ELEMENT}; shape_type: {{int32, int64}}"
_makes_list = functools.partial(op, shape=shapes.scalar, outputs="output_handle: variant")


class TensorList(NamedTuple):
    items: tuple[Array | None, ...]  # None where nothing was written
    shape: StaticShape

    def filled(self, item: Array | None, hint: Array, dtype: str) -> Array:
        """`item`, or zeros in place of one that was never written."""
        if item is not None:
            return item
        written = (known.shape for known in self.items if known is not None)
        for shape in map(fully_known, (self.shape, _element_shape(hint), *written)):
            if shape is not None:
                return np.zeros(shape, dtypes.named(dtype).numpy)
        raise ValueError("an item was never written, and its shape is not known")

    def position(self, index: Array) -> int:
        if not 0 <= index < len(self.items):
            raise IndexError(f"index {index} is outside a list of {len(self.items)}")
        return int(index)


def _element_shape(sizes: Array) -> StaticShape:
    return as_shape(sizes.tolist()) if sizes.ndim else None


@_makes_list("TensorListReserve", "element_shape: shape_type; num_elements: int32", _SHAPED)
def reserve(shape: Array, count: Array) -> TensorList:
    return TensorList((None,) * int(count), _element_shape(shape))


@_makes_list("TensorListFromTensor", "tensor: element_dtype; element_shape: shape_type", _SHAPED)
def from_tensor(x: Array, shape: Array) -> TensorList:
    return TensorList(tuple(x[row, ...] for row in range(len(x))), x.shape[1:])


@op("TensorListLength", "input_handle: variant", "", shapes.scalar, "length: int32")
def length(source: TensorList) -> int:
    return len(source.items)


@op(
    "TensorListGetItem",
    "input_handle: variant; index: int32; element_shape: Tshape",
    f"{_ELEMENT}; Tshape: {INDEX}",
    outputs="item: element_dtype",
)
def get_item(source: TensorList, index: Array, shape: Array, *, element_dtype: str) -> Array:
    return source.filled(source.items[source.position(index)], shape, element_dtype)


@_makes_list(
    "TensorListSetItem",
    "input_handle: variant; index: int32; item: element_dtype",
    f"{_ELEMENT}; resize_if_index_out_of_bounds: bool = false",
)
def set_item(
    source: TensorList, index: Array, item: Array, *, resize_if_index_out_of_bounds: bool
) -> TensorList:
    if resize_if_index_out_of_bounds:
        source = source._replace(items=source.items + (None,) * (index + 1 - len(source.items)))
    at = source.position(index)
    return source._replace(items=(*source.items[:at], item, *source.items[at + 1 :]))


@op(
    "TensorListStack",
    "input_handle: variant; element_shape: int32",
    f"{_ELEMENT}; num_elements: int = -1",
    outputs="tensor: element_dtype",
    inline=False,
)
def stack(source: TensorList, shape: Array, *, element_dtype: str) -> Array:
    rows = [source.filled(item, shape, element_dtype) for item in source.items or (None,)]
    return np.stack(rows)[: len(source.items)]
