"""The dtypes that can travel, by NumPy name, and their TensorFlow numbers."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import Unsupported

Array = NDArray[Any]


class DType(NamedTuple):
    name: str
    code: int  # TensorFlow's DataType; 0 where it has none
    numpy: np.dtype[Any] | None  # None for opaque handles


# In the order of TensorFlow's numbers, from 1.
_TENSORFLOW_NAMES = (
    *("float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64", "int64"),
    *("bool", "qint8", "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16"),
    *("complex128", "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
    *("int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
)
_OTHER_NAMES = ("float8_e3m4", "float8_e4m3", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn")


def _storage(name: str) -> np.dtype[Any] | None:
    if name in ("resource", "variant"):
        return None
    if name == "string":
        return np.dtype(object)
    return np.dtype(getattr(ml_dtypes, name, name.removeprefix("q")))


BY_CODE = {
    code: DType(name, code, _storage(name)) for code, name in enumerate(_TENSORFLOW_NAMES, 1)
}
BY_NAME = {dtype.name: dtype for dtype in BY_CODE.values()} | {
    name: DType(name, 0, _storage(name)) for name in _OTHER_NAMES
}
# Fixed-width dtypes in native byte order: arrays of these are sent as they are.
PLAIN = {
    dtype.numpy: dtype.name
    for dtype in BY_NAME.values()
    if dtype.numpy is not None and dtype.numpy.name == dtype.name
}


def named(name: str) -> DType:
    try:
        return BY_NAME[name]
    except KeyError:
        raise Unsupported(f"unsupported dtype {name!r}") from None


def name_of(dtype: np.dtype[Any]) -> str:
    """Our name for a NumPy dtype in either byte order. Every kind of text is `string`."""
    if dtype in PLAIN:
        return PLAIN[dtype]
    if dtype.kind in "OSUT":
        return "string"
    # TensorFlow spells a quantized dtype as a record with one field of that name.
    if dtype.names and len(dtype.names) == 1:
        quantized = BY_NAME.get(dtype.names[0])
        if quantized and quantized.name.startswith("q") and quantized.numpy == dtype[0]:
            return quantized.name
    if dtype.newbyteorder("=") in PLAIN:
        return PLAIN[dtype.newbyteorder("=")]
    raise Unsupported(f"unsupported dtype {dtype}")
