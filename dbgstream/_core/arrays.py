"""Arrays to and from their stored bytes.

Numbers are little-endian in C order, one byte each for types under 8 bits. Strings are
one 8-byte length per element, then the elements joined.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from . import dtypes, limits
from .dtypes import Array
from .errors import LimitExceeded, ProtocolError, Unsupported

Bytes = bytes | bytearray | memoryview
Shape = tuple[int, ...]

_PIECE = 1 << 18
_FLAT_RANK = 32  # NumPy's `flat` fails above it


def normalize(value: Any) -> tuple[str, Array]:
    """The dtype name, and `value` as an array of that dtype's storage. May be a view."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Unsupported(f"a {type(value).__name__} is not a tensor: {error}") from None
    name = dtypes.name_of(array.dtype)
    if name == "string":
        # From `value` again: NumPy's fixed-width text drops trailing zero bytes.
        items = np.asarray(value, dtype=object)
        return name, strings([_as_bytes(item) for item in items.ravel()], items.shape)
    if array.dtype.names:
        array = array[name]
    return name, array.astype(dtypes.BY_NAME[name].numpy, copy=False)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, bytes):
        return bytes(item)
    if isinstance(item, str):
        return item.encode("utf-8", "surrogatepass")
    hint = "; tap each of its values" if isinstance(item, dict) else ""
    raise Unsupported(f"unsupported dtype object: it holds a {type(item).__name__}, not text{hint}")


def strings(items: Sequence[bytes], shape: Shape) -> Array:
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array.reshape(shape)


def stored_size(array: Array) -> int:
    if array.dtype == object:
        return 8 * array.size + sum(map(len, array.ravel()))
    return array.nbytes


def to_bytes(array: Array) -> bytes:
    """A copy of a normalized array's stored bytes."""
    if array.dtype != object:
        return array.tobytes()
    lengths = np.fromiter(map(len, array.ravel()), "<u8", array.size)
    return b"".join([lengths.tobytes(), *array.ravel()])


def byte_view(array: Array) -> memoryview:
    """The stored bytes of a normalized array, without a copy where its layout allows."""
    if array.dtype == object:
        return memoryview(to_bytes(array))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def check_shape(shape: Shape) -> int:
    """The element count of a shape from outside, refusing what no array could have."""
    if len(shape) > limits.TENSOR_RANK:
        raise LimitExceeded(f"rank {len(shape)} is past the tensor rank limit {limits.TENSOR_RANK}")
    if any(size < 0 for size in shape):
        raise ProtocolError(f"shape {shape} has a negative size")
    # NumPy refuses even an empty array whose other sizes overflow.
    if math.prod(size or 1 for size in shape) >= 1 << 56:
        raise LimitExceeded(f"shape {shape} is past the tensor size limit")
    return math.prod(shape)


def check_size(size: int) -> None:
    if size > limits.TENSOR_BYTES:
        raise LimitExceeded(f"{size} bytes is past the tensor size limit {limits.TENSOR_BYTES}")


def from_bytes(dtype: str, shape: Shape, data: Bytes) -> Array:
    """A read-only array over `data`, which the caller must leave alone afterwards."""
    known, count = dtypes.named(dtype), check_shape(shape)
    if dtype != "string":
        return numbers_from_bytes(known, shape, count, data)
    array = strings(_split_strings(count, shape, memoryview(data)), shape)
    array.flags.writeable = False
    return array


def numbers_from_bytes(dtype: dtypes.DType, shape: Shape, count: int, data: Bytes) -> Array:
    """`from_bytes` for a shape that `check_shape` has found to hold `count` numbers."""
    storage = dtype.numpy
    if storage is None:
        raise Unsupported(f"a {dtype.name} tensor has no value")
    if len(data) != count * storage.itemsize:
        raise ProtocolError(
            f"length {len(data)} disagrees with shape {shape}: "
            f"{dtype.name} needs {count * storage.itemsize} bytes"
        )
    array = np.frombuffer(data, storage).reshape(shape)
    if type(data) is not bytes:  # else it is read-only already
        array.flags.writeable = False
    return array


def _split_strings(count: int, shape: Shape, data: memoryview) -> list[bytes]:
    if 8 * count <= len(data):
        lengths = np.frombuffer(data, "<u8", count).tolist()
        if 8 * count + sum(lengths) == len(data):
            edges = accumulate(lengths, initial=8 * count)
            return [bytes(data[start:end]) for start, end in pairwise(edges)]
    raise ProtocolError(f"length {len(data)} disagrees with shape {shape} and its string lengths")


def pieces(array: Array) -> Iterator[tuple[int, Array]]:
    """Offsets in C order, and the numbers there: views, if the array is in that order."""
    if array.dtype == object:
        return
    is_raveled = array.flags.c_contiguous or array.ndim > _FLAT_RANK
    flat = array.ravel() if is_raveled else array.flat
    for start in range(0, array.size, _PIECE):
        yield start, flat[start : start + _PIECE]
