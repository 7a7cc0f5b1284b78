"""Keeps the work on a large tensor off the event loop of an async publisher."""

import asyncio
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import frameworks, limits
from .._core.arrays import Shape
from .._core.dtypes import Array

# About 2 ms of statistics in the slowest dtype, and several times the cost of a trip to a thread.
_ELEMENTS = 1 << 19
_STRINGS = 1 << 12
_SLICE_BYTES = limits.MIB


def is_large(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > (_STRINGS if value.dtype.kind in "OSUT" else _ELEMENTS)
    if isinstance(value, list | tuple):
        # The memory of another library's tensors cannot be read in a thread.
        sizes = (item.size if isinstance(item, np.ndarray) else -math.inf for item in value)
        return bool(value) and isinstance(value[0], np.ndarray) and sum(sizes) > _ELEMENTS
    return math.prod(frameworks.describe(value)[1] or ()) > _ELEMENTS


async def copy_in_slices(value: object, view: Array) -> Array:
    """Copies another library's memory on the loop, giving other tasks a turn after each slice.

    Not in a thread: one of those tasks may free the memory, so it is looked up again each time.
    """
    copy = np.empty(view.shape, view.dtype)
    for index in _slices(view.shape, view.itemsize):
        current = frameworks.to_array(value)[1]
        if current.__array_interface__ != view.__array_interface__:
            return current.copy()
        copy[index] = view[index]
        await asyncio.sleep(0)
    return copy


def _slices(shape: Shape, itemsize: int) -> Iterator[tuple[Any, ...]]:
    sizes = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    axis = next(axis for axis, size in enumerate(sizes) if size <= _SLICE_BYTES)
    rows = _SLICE_BYTES // sizes[axis]
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], rows):
            yield *outer, slice(start, start + rows)
