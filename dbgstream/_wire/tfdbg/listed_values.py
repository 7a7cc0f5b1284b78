"""The other form of a TensorProto: elements listed in `float_val` and its like."""

import numpy as np

from ..._core import arrays, dtypes
from ..._core.arrays import Shape
from ..._core.dtypes import Array
from ..._core.errors import ProtocolError, Unsupported
from ..messages import tf

# Where a tensor of each dtype lists its elements, and as what. Others use `int_val`.
_TYPED_FIELDS = {
    "float32": ("float_val", "f4"),
    "float64": ("double_val", "f8"),
    "complex64": ("scomplex_val", "f4"),
    "complex128": ("dcomplex_val", "f8"),
    "int64": ("int64_val", "i8"),
    "uint32": ("uint32_val", "u4"),
    "uint64": ("uint64_val", "u8"),
    "bool": ("bool_val", "?"),
    "float16": ("half_val", "u2"),
    "bfloat16": ("half_val", "u2"),
}


def listed_values(tensor: tf.TensorProto, dtype: str, shape: Shape) -> Array:
    count, listed = arrays.check_shape(shape), _listed_elements(tensor, dtype)
    arrays.check_size(count * listed.itemsize)
    if len(listed) > max(count, 1):
        raise ProtocolError(f"length {len(listed)} disagrees with shape {shape}")
    if len(listed) == 1:
        return np.broadcast_to(listed.reshape(()), shape)
    return np.concatenate([listed, listed[-1:].repeat(count - len(listed))]).reshape(shape)


def _listed_elements(tensor: tf.TensorProto, dtype: str) -> Array:
    """At least one. The last stands for all that are left out, and zero for none at all."""
    storage = dtypes.named(dtype).numpy
    if storage is None or tensor.tensor_content:
        raise Unsupported(f"a {dtype} constant in this form is not supported")
    if dtype == "string":
        return arrays.strings(tensor.string_val or [b""], (-1,))
    field, element = _TYPED_FIELDS.get(dtype, ("int_val", storage.name))
    data = tensor.float8_val or np.array(getattr(tensor, field)).astype(element).tobytes()
    if len(data) % storage.itemsize:
        raise ProtocolError(f"a {dtype} constant ends inside an element")
    return np.frombuffer(data or bytes(storage.itemsize), storage)
