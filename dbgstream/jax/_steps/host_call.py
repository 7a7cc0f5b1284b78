"""Hands arrays from compiled code to Python.

On the processor this goes through XLA's C interface. With one of JAX's own callbacks anywhere in
it, even in a branch that is never taken, a program is neither dispatched ahead nor kept in the
compilation cache.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import Array

_METADATA = 1
_API_VERSION = 0, 1
# By XLA's number for a type.
_WIDTHS = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 2, 8: 4, 9: 8, 10: 2, 11: 4, 12: 8, 15: 8}
_WIDTHS |= {16: 2, 18: 16}


# The leading fields of these structures of xla/ffi/api/c_api.h, which only ever grow.
class _Metadata(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("version_size", c_size_t), ("version_extension", c_void_p)),
        *(("major", c_int), ("minor", c_int), ("traits", ctypes.c_uint32)),
    )


class _Extension(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("type", c_int), ("next", c_void_p)),
        ("metadata", POINTER(_Metadata)),
    )


class _Buffer(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("extension", c_void_p), ("dtype", c_int), ("data", c_void_p)),
        *(("rank", c_int64), ("dims", POINTER(c_int64))),
    )


class _Buffers(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("extension", c_void_p), ("count", c_int64), ("types", c_void_p)),
        ("items", POINTER(POINTER(_Buffer))),
    )


class _Frame(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("extension", POINTER(_Extension)), ("api", c_void_p)),
        *(("context", c_void_p), ("stage", c_int), ("arguments", _Buffers), ("results", _Buffers)),
    )


class HostCall:
    """`function(arguments, results)` gets the bytes of each array, and fills in the results.

    They last until it returns. It must not raise.
    """

    def __init__(self, name: str, function: Callable[[list[Array], list[Array]], object]) -> None:
        self._name, self._function = name, function
        self._handler: Any = None

    def __call__(self, results: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """Traces a call. `results` are shapes and dtypes, and all dtypes must pass `fits`."""
        if jax.default_backend() != "cpu":
            return jax.pure_callback(partial(self._call_back, results), results, *arguments)
        if self._handler is None:
            self._handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))(self._handle)
            jax.ffi.register_ffi_target(self._name, jax.ffi.pycapsule(self._handler), "cpu")
        return jax.ffi.ffi_call(self._name, results)(*arguments)

    def _call_back(self, like: Sequence[Any], *arguments: Any) -> list[Array]:
        def flat(arrays: Sequence[Any]) -> list[Array]:
            return [np.asarray(each).reshape(-1).view(np.uint8) for each in arrays]

        results = [np.zeros(each.shape, each.dtype) for each in like]
        self._function(flat(arguments), flat(results))
        return results

    def _handle(self, pointer: Any) -> None:
        frame = pointer.contents
        if frame.extension and frame.extension.contents.type == _METADATA:
            metadata = frame.extension.contents.metadata.contents
            metadata.major, metadata.minor = _API_VERSION
            metadata.traits = 0
            return
        self._function(_arrays_in(frame.arguments), _arrays_in(frame.results))


def fits(dtype: np.dtype[Any]) -> bool:
    """The rest, such as float8 and int4, are exact in float32."""
    return dtype.itemsize > 1 or dtype.name in ("bool", "int8", "uint8")


def _arrays_in(buffers: _Buffers) -> list[Array]:
    arrays = []
    for pointer in buffers.items[: buffers.count]:
        buffer = pointer.contents
        size = math.prod(buffer.dims[: buffer.rank]) * _WIDTHS[buffer.dtype]
        memory = (ctypes.c_uint8 * size).from_address(buffer.data) if size else b""
        arrays.append(np.frombuffer(memoryview(memory), np.uint8))
    return arrays
