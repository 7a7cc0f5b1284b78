"""The dtypes that can travel, by NumPy name, and their TensorFlow numbers."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import Unsupported

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    code: int  # TensorFlow's DataType; 0 where it has none

    @cached_property
    def numpy(self) -> np.dtype[Any] | None:
        """How its elements are stored; None for opaque handles."""
        if self.name in ("resource", "variant"):
            return None
        if self.name == "string":
            return np.dtype(object)
        # ml_dtypes takes longer to import than all the rest, and most jobs never need it.
        stored = self.name.removeprefix("q")
        kind: type = np.sctypeDict.get(stored) or getattr(import_module("ml_dtypes"), stored)
        return np.dtype(kind)


# In the order of TensorFlow's numbers, from 1.
_TENSORFLOW_NAMES = (
    *("float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64", "int64"),
    *("bool", "qint8", "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16"),
    *("complex128", "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
    *("int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
)
_OTHER_NAMES = ("float8_e3m4", "float8_e4m3", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn")

BY_CODE = {code: DType(name, code) for code, name in enumerate(_TENSORFLOW_NAMES, 1)}
BY_NAME = {dtype.name: dtype for dtype in BY_CODE.values()}
BY_NAME |= {name: DType(name, 0) for name in _OTHER_NAMES}
# The dtypes met so far whose arrays are sent as they are: fixed width, in native byte order.
PLAIN: dict[np.dtype[Any], str] = {}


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
    native = dtype.newbyteorder("=")
    if native.name in BY_NAME and BY_NAME[native.name].numpy == native:
        return PLAIN.setdefault(native, native.name)
    raise Unsupported(f"unsupported dtype {dtype}")
