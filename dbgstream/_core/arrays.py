"""Arrays to and from their stored bytes.

Numbers are little-endian in C order, one byte each for types under 8 bits. Strings are
one 8-byte length per element, then the elements joined.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from . import dtypes, limits
from .dtypes import Array
from .errors import InvalidArgument, LimitExceeded, ProtocolError, Unsupported

Bytes = bytes | bytearray | memoryview
Shape = tuple[int, ...]


def normalize(value: Any) -> tuple[str, Array]:
    """The dtype name, and `value` as an array of that dtype's storage. May be a view."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise Unsupported(f"a {type(value).__name__} is not a tensor: {error}") from None
    name = dtypes.name_of(array.dtype)
    if name == "string":
        # From `value` again: NumPy's fixed-width text drops trailing zero bytes.
        items = np.asarray(value, dtype=object)
        return name, strings([_as_bytes(item) for item in items.flat], items.shape)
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
        return 8 * array.size + sum(map(len, array.flat))
    return array.nbytes


def to_bytes(array: Array) -> bytes:
    """A copy of a normalized array's stored bytes."""
    if array.dtype != object:
        return array.tobytes()
    lengths = np.fromiter(map(len, array.flat), "<u8", array.size)
    return b"".join([lengths.tobytes(), *array.flat])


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
    storage = dtypes.named(dtype).numpy
    count = check_shape(shape)
    if storage is None:
        raise Unsupported(f"a {dtype} tensor has no value")
    if dtype == "string":
        array = strings(_split_strings(count, shape, memoryview(data)), shape)
    elif len(data) == count * storage.itemsize:
        array = np.frombuffer(data, storage).reshape(shape)
    else:
        raise ProtocolError(
            f"length {len(data)} disagrees with shape {shape}: "
            f"{dtype} needs {count * storage.itemsize} bytes"
        )
    array.flags.writeable = False
    return array


def _split_strings(count: int, shape: Shape, data: memoryview) -> list[bytes]:
    if 8 * count <= len(data):
        lengths = np.frombuffer(data, "<u8", count).tolist()
        if 8 * count + sum(lengths) == len(data):
            edges = accumulate(lengths, initial=8 * count)
            return [bytes(data[start:end]) for start, end in pairwise(edges)]
    raise ProtocolError(f"length {len(data)} disagrees with shape {shape} and its string lengths")


def replacement(value: Any, dtype: str, shape: Shape) -> Array:
    """`value` as an edit of a tensor. Only plain Python numbers and lists are converted."""
    storage = dtypes.named(dtype).numpy
    found, array = normalize(value)
    if array.shape != shape:
        raise InvalidArgument(f"the new value has shape {array.shape}; the tensor has {shape}")
    if array.dtype == storage:
        return array
    if not hasattr(value, "dtype") and storage is not None and "string" not in (found, dtype):
        with np.errstate(all="ignore"):
            rounds = array.dtype.kind == "f" and "float" in dtype
            if array.dtype.kind != "c" or storage.kind == "c":
                converted = array.astype(storage)
                if rounds or storage.kind == "c" or np.array_equal(converted, array):
                    return converted
    raise InvalidArgument(f"the new value has dtype {found}; the tensor has {dtype}")
