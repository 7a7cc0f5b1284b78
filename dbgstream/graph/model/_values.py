"""Dtypes, shapes, devices and values as users write them, turned into what a graph holds."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._core import arrays, dtypes
from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument, Unsupported

# None is an unknown rank, and a None inside is an unknown size.
StaticShape = tuple[int | None, ...] | None
ShapeLike = Iterable[int | None] | None
DTypeLike = str | int | type | np.dtype[Any]  # an int is TensorFlow's number for it

ARRAYS = (np.ndarray, np.generic)
TENSORFLOW_NAMES = {"float32": "float", "float64": "double", "float16": "half"}
_ALIASES = {"int": "int32"} | {alias: name for name, alias in TENSORFLOW_NAMES.items()}
_PYTHON_TYPES = {float: "float32", int: "int32", complex: "complex64"}
_DEVICE = re.compile(
    r"(?:/?job:(?P<job>[^/]+))?(?:/?replica:(?P<replica>\d+))?(?:/?task:(?P<task>\d+))?"
    r"(?:/?(?:device:)?(?P<type>[A-Za-z]\w*)(?::(?:(?P<index>\d+)|\*))?)?"
)


class Device(NamedTuple):
    type: str
    name: str  # in full, as TensorFlow writes it


@functools.lru_cache(256)
def parse_device(device: str) -> Device:
    """Reads `GPU`, `/gpu:1`, `/job:a/device:CPU:0` and the like."""
    match = _DEVICE.fullmatch(device.strip()) if isinstance(device, str) else None
    if not match:
        raise InvalidArgument(f"{device!r} is not a device, such as 'CPU' or '/device:GPU:0'")
    kind = (match["type"] or "CPU").upper()
    job = f"/job:{match['job'] or 'localhost'}/replica:{match['replica'] or 0}"
    return Device(kind, f"{job}/task:{match['task'] or 0}/device:{kind}:{match['index'] or 0}")


def listed(items: Any) -> list[Any]:
    """One item, or several."""
    return list(items) if np.iterable(items) and not isinstance(items, str) else [items]


def as_dtype(dtype: DTypeLike) -> str:
    """The name of a dtype. As in TensorFlow, `float` is float32 and `int` is int32."""
    if isinstance(dtype, str):
        name = dtype.strip().lower()
        return dtypes.named(_ALIASES.get(name, name)).name
    if isinstance(dtype, int) and dtype in dtypes.BY_CODE:
        return dtypes.BY_CODE[dtype].name
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    if isinstance(dtype, type | np.dtype):
        return dtypes.name_of(np.dtype(dtype))
    raise InvalidArgument(f"{dtype!r} is not a dtype")


def as_shape(shape: ShapeLike) -> StaticShape:
    if shape is None:
        return None
    if not np.iterable(shape) or not all(
        size is None or (hasattr(size, "__index__") and size >= -1) for size in shape
    ):
        raise InvalidArgument(f"{shape!r} is not a shape: give sizes, with None where unknown")
    return tuple(None if size is None or size == -1 else int(size) for size in shape)


def compatible(a: StaticShape, b: StaticShape) -> bool:
    """Whether one tensor could have both shapes."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(
        x is None or y is None or x == y for x, y in zip(a, b, strict=True)
    )


def common_shape(a: StaticShape, b: StaticShape) -> StaticShape:
    """What is known of a tensor that has one shape or the other."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def fully_known(shape: StaticShape) -> tuple[int, ...] | None:
    return None if shape is None or None in shape else shape  # type: ignore[return-value]


def family(dtype: str) -> str:
    """`float`, `int` or `complex` for those of any width, and otherwise the dtype itself."""
    return next((kind for kind in ("float", "int", "complex") if kind in dtype), dtype)


def as_tensor(value: object, dtype: str | None = None) -> tuple[str, Array]:
    """Dtype name and array, perhaps a view. A conversion may round floats, and nothing more."""
    if value is None:
        raise InvalidArgument("None is not a tensor")
    try:
        found, array = arrays.normalize(value)
    except Unsupported as error:
        raise InvalidArgument(str(error)) from None
    if dtype is None:
        dtype = found if hasattr(value, "dtype") else _default_dtype(found, array)
    storage = dtypes.named(dtype).numpy
    if storage is not None and (array.dtype == storage or not array.size):
        return dtype, array.astype(storage, copy=False)
    source, target = family(found), family(dtype)
    if storage is not None and source in ("bool", "int", "float", target) and target != "string":
        with np.errstate(all="ignore"):
            converted = array.astype(storage)
            if target not in ("float", "complex"):
                kept = np.array_equal(converted, array)
            else:
                kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
        if kept:
            return dtype, converted
    raise InvalidArgument(f"these {found} values cannot be held as {dtype}")


def _default_dtype(found: str, array: Array) -> str:
    if found == "int64" and np.array_equal(array.astype(np.int32), array):
        return "int32"
    return {"float64": "float32", "complex128": "complex64"}.get(found, found)


def frozen(array: Array) -> Array:
    """`array` as a constant: nobody can change it afterwards, through us or behind us."""
    owner: object = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable and owner.base is not None:
        owner = owner.base
    if not isinstance(owner, bytes):
        array = array.copy()
        array.flags.writeable = False
    return array
