"""Attributes to and from TensorFlow's AttrValue, as entries of a NodeDef's map."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._core import arrays, dtypes
from ..._core.dtypes import Array
from ..._core.errors import ProtocolError, Unsupported
from ..._wire import proto
from ..._wire.messages import parse, tf
from ..._wire.tfdbg.listed_values import listed_values
from ..model._kernel_def import dtype_code
from ..model._op_def import Attr
from ..model._values import StaticShape, as_shape, fully_known

_CACHED_BYTES = 256


def _read_dtype(code: int) -> str:
    if code not in dtypes.BY_CODE:
        raise Unsupported(f"unsupported dtype number {int(code)}")
    return dtypes.BY_CODE[code].name


def _read_shape(shape: tf.TensorShapeProto) -> StaticShape:
    return None if shape.unknown_rank else as_shape([dim.size for dim in shape.dim])


def _write_shape(shape: StaticShape) -> tf.TensorShapeProto:
    sizes = [tf.TensorShapeProtoDim(-1 if size is None else size) for size in shape or ()]
    return tf.TensorShapeProto(sizes, unknown_rank=shape is None)


def _read_tensor(tensor: tf.TensorProto) -> Array:
    dtype = _read_dtype(tensor.dtype)
    shape = fully_known(_read_shape(tensor.tensor_shape or tf.TensorShapeProto()))
    if shape is None:
        raise ProtocolError("a constant's shape is not known")
    if tensor.tensor_content and dtype != "string":
        return arrays.from_bytes(dtype, shape, tensor.tensor_content)
    return listed_values(tensor, dtype, shape)


def _write_tensor(array: Array) -> tf.TensorProto:
    tensor = tf.TensorProto(dtype_code(dtypes.name_of(array.dtype)), _write_shape(array.shape))
    if array.dtype == object:
        tensor.string_val = list(array.ravel())
    else:
        tensor.tensor_content = array.tobytes()
    return tensor


class _Kind(NamedTuple):
    field: str
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]


_KINDS = {
    "int": _Kind("i", int, int),
    "float": _Kind("f", float, float),
    "bool": _Kind("b", bool, bool),
    "string": _Kind("s", bytes, lambda text: text.encode(errors="surrogateescape")),
    "type": _Kind("type", _read_dtype, dtype_code),
    "shape": _Kind("shape", _read_shape, _write_shape),
    "tensor": _Kind("tensor", _read_tensor, _write_tensor),
}


def read_value(data: arrays.Bytes) -> tf.AttrValue:
    """Shared between callers where it is small: graphs repeat a few values many times."""
    return _read_small(bytes(data)) if len(data) <= _CACHED_BYTES else parse(tf.AttrValue, data)


@functools.lru_cache(1024)
def _read_small(data: bytes) -> tf.AttrValue:
    return parse(tf.AttrValue, data)


def from_value(attr: Attr, value: tf.AttrValue) -> object:
    kind = _KINDS[attr.kind]
    held = value.list if attr.is_list else getattr(value, kind.field)
    if held is None:
        raise ProtocolError(f"attribute {attr.name!r} does not hold the {attr.kind} it should")
    return list(map(kind.read, getattr(held, kind.field))) if attr.is_list else kind.read(held)


def write_entry(attr: Attr, value: Any) -> bytes:
    """The field of a NodeDef that holds this attribute."""
    if attr.kind != "tensor":
        return _write_small(attr.name, attr.kind, attr.is_list, value)
    if attr.is_list or value.dtype == object or value.nbytes > _CACHED_BYTES:
        return _write(attr.name, attr.kind, attr.is_list, value)
    return _write_small_tensor(attr.name, value.dtype, value.shape, value.tobytes())


def _write(name: str, kind: str, is_list: bool, value: Any) -> bytes:
    field, _, write = _KINDS[kind]
    fields: dict[str, Any] = {field: list(map(write, value)) if is_list else write(value)}
    held = tf.AttrValue(list=tf.AttrValueListValue(**fields)) if is_list else tf.AttrValue(**fields)
    return proto.blob(5, proto.string(1, name) + proto.blob(2, bytes(held)))


_write_small = functools.lru_cache(1024)(_write)


@functools.lru_cache(1024)
def _write_small_tensor(name: str, dtype: np.dtype[Any], shape: arrays.Shape, data: bytes) -> bytes:
    return _write(name, "tensor", False, np.frombuffer(data, dtype).reshape(shape))
