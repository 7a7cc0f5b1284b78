"""New values for a paused tensor. Floats may round; any other change of a number is refused."""

from contextlib import suppress
from typing import Any

import numpy as np

from . import arrays, dtypes
from .arrays import Shape
from .dtypes import Array
from .errors import InvalidArgument


def replacement(value: Any, dtype: str, shape: Shape) -> Array:
    """`value` as an edit of a tensor. Only plain Python numbers and lists are converted."""
    found, array = arrays.normalize(value)
    if array.shape != shape:
        raise InvalidArgument(f"the new value has shape {array.shape}; the tensor has {shape}")
    if array.dtype == dtypes.named(dtype).numpy:
        return array
    mismatch = f"the new value has dtype {found}; the tensor has {dtype}"
    if hasattr(value, "dtype") or "string" in (found, dtype):
        raise InvalidArgument(mismatch)
    try:
        return from_python(value, dtype)
    except InvalidArgument as error:
        raise InvalidArgument(f"{mismatch}, and {error}") from None


def is_same(one: Array, other: Array) -> bool:
    """For arrays of one dtype and shape. All NaNs are alike, and -0 differs from 0."""
    if one.dtype == object:
        return np.array_equal(one, other)
    for (_, ours), (_, theirs) in zip(arrays.pieces(one), arrays.pieces(other), strict=True):
        with np.errstate(invalid="ignore"):
            compared = ~(np.isnan(ours) & np.isnan(theirs))
        if ours[compared].tobytes() != theirs[compared].tobytes():
            return False
    return True


def from_python(numbers: Any, dtype: str) -> Array:
    """A number or nested lists of them, as `dtype`."""
    array, storage = np.asarray(numbers), dtypes.named(dtype).numpy
    if array.dtype.kind == "f" and storage is not None and storage.kind in "iu":
        # NumPy makes floats of a mixed list, which rounds its large integers.
        given = np.asarray(numbers, object)
        with suppress(OverflowError, ValueError):
            exact = given.astype(storage)
            if (exact.astype(object) == given).all():
                return exact
    return convert(array, dtype)


def convert(array: Array, dtype: str) -> Array:
    """`array` as `dtype`. Raises `InvalidArgument` if that would do more than round."""
    storage = dtypes.named(dtype).numpy
    if storage is None or object in (storage, array.dtype) or array.dtype.kind in "SU":
        if dtype != "string":
            raise InvalidArgument(f"{dtype} cannot hold text, or a number that large")
        return arrays.normalize(array if array.dtype.kind in "OSU" else array.astype(object))[1]
    if array.dtype.kind == "c" and storage.kind != "c":
        raise InvalidArgument(f"{dtype} cannot hold complex numbers")
    if array.dtype == storage:
        return array
    with np.errstate(all="ignore"):
        for _, block in arrays.pieces(array):
            lost = _changed(block, block.astype(storage))
            if lost.any():
                raise InvalidArgument(f"{dtype} cannot hold {block[lost][0]}")
        return array.astype(storage)


def _changed(given: Array, converted: Array) -> Array:
    """Where a conversion did more than round."""
    if "float" not in converted.dtype.name and converted.dtype.kind != "c":
        return np.asarray(converted != given)
    import ml_dtypes  # slow to load

    finite = np.isfinite(given)
    changed = (finite != np.isfinite(converted)) | (np.isnan(given) != np.isnan(converted))
    # The narrowest floats have no infinity, and saturate.
    largest = float(ml_dtypes.finfo(converted.dtype).max)
    return np.asarray(changed | finite & (abs(given) / 1.01 > largest))
