"""The `Framework` of TensorFlow."""

from typing import Any

import numpy as np
import tensorflow as tf

from .._core import arrays, stats
from .._core.arrays import Shape
from .._core.dtypes import Array
from .._core.errors import Unsupported
from .._core.events import NOT_DENSE
from .._core.stats import Stats
from . import _compat

_SYMBOLIC = "inside a tf.function a tensor has no data yet: use dbgstream.tensorflow.tap"


def describe(value: Any) -> tuple[str, Shape | None]:
    shape = tf.TensorShape(value.shape)
    return str(value.dtype.name), tuple(shape) if shape.is_fully_defined() else None


def why_symbolic(value: Any) -> str:
    return "" if tf.executing_eagerly() or _compat.is_eager(value) else _SYMBOLIC


def is_on_device(value: Any) -> bool:
    """Statistics are always taken on the host."""
    return False


def summarize(value: Any) -> Stats:
    return stats.summarize(to_array(value)[1])


def to_array(value: Any) -> tuple[str, Array]:
    if isinstance(value, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        raise Unsupported(f"a {type(value).__name__} {NOT_DENSE}")
    if why_symbolic(value) or tf.is_symbolic_tensor(value):
        raise Unsupported(_SYMBOLIC)
    if value.dtype in (tf.resource, tf.variant):
        raise Unsupported(f"a {value.dtype.name} tensor has no value")
    with _compat.stop_recording():  # reading a variable would put it on the job's tape
        return arrays.normalize(_compat.view(tf.convert_to_tensor(value)))


def restore(original: Any, edited: Array) -> Any:
    """The edit's gradient goes to the original unchanged."""
    source = tf.convert_to_tensor(original)
    with tf.device(source.device):
        result = tf.constant(np.array(edited), source.dtype)
    _compat.record_operation("edit", [result], [source], lambda gradient: [gradient])
    return with_mask_of(original, result)


def with_mask_of(original: Any, result: Any) -> Any:
    """Keras passes masks from layer to layer on the tensors."""
    if (mask := getattr(original, "_keras_mask", None)) is not None:
        result._keras_mask = mask
    return result
