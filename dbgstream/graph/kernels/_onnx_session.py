"""One ONNX Runtime session, and the conversion of values to and from it."""

import contextlib
import ctypes
import functools
import os
import re
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ..._core import arrays
from ..._core.dtypes import Array
from ..._core.errors import InvalidArgument
from ..model._values import ARRAYS

# An array or NumPy scalar; a list for a sequence, a dict for a map, None for an empty optional.
Value = Any

_COMPUTE_BOUND = re.compile("MatMul|Gemm|Conv|Einsum|Attention|LSTM|GRU|RNN|^(If|Loop|Scan)$")
_NUMPY_HAS = {"bool", "string", "float", "double", "float16"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

_wrap = onnxruntime.OrtValue.ortvalue_from_numpy


@functools.cache
def _share_one_arena() -> None:
    """Each node then reuses the memory that the last one freed. Without this, page faults add
    half to a transformer's time. It affects only the sessions that ask for it."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    # Older releases refuse if the host has registered one, which then does as well.
    with contextlib.suppress(RuntimeError):
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), onnxruntime.OrtArenaCfg({})
        )


class Session:
    """`large` inputs are worth threads. `external` holds initializers that the model leaves out."""

    def __init__(
        self, model: onnx.ModelProto, large: bool, external: dict[str, Array] | None = None
    ) -> None:
        _share_one_arena()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors are raised, and need no logging as well
        options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.use_env_allocators", "1")
        # Every session has its own threads. So they are few, and they rest between its runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # In small blocks, so that no share of the work waits for a thread that wakes late.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        if not large:
            options.intra_op_num_threads = 1
        elif not _COMPUTE_BOUND.search(model.graph.node[0].op_type):
            options.intra_op_num_threads = min(4, os.cpu_count() or 1)
        # Held, since the options refer to them without owning them.
        self._external = [_wrap(array) for array in (external or {}).values()]
        if external:
            options.add_external_initializers(list(external), self._external)
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]
        kinds = [output.type for output in self._session.get_outputs()]
        self._numeric = all(x.startswith("tensor(") and "string" not in x for x in kinds)
        self._raw = any(x.startswith("tensor(") and x[7:-1] not in _NUMPY_HAS for x in kinds)

    def run(self, feeds: dict[str, Value]) -> list[Value]:
        if not self._raw:
            results: list[Value] = self._session.run(self._outputs, feeds)
            return results if self._numeric else list(map(_from_runtime, results))
        wrapped = {name: _wrap(x) if isinstance(x, np.ndarray) else x for name, x in feeds.items()}
        return list(map(_from_memory, self._session.run_with_ort_values(None, wrapped)))


def is_native(array: Array | np.generic) -> bool:
    """Whether ONNX Runtime takes it as it is."""
    return bool(array.dtype.isbuiltin == 1 and array.dtype != object)


def _is_text(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def to_runtime(value: Value) -> Value:
    if isinstance(value, list):
        return [to_runtime(item) if _is_text(item) else item for item in value]
    if not isinstance(value, ARRAYS):
        return value
    array = np.asarray(value)
    if array.dtype == object:
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.ravel()]
        return np.array(texts, object).reshape(array.shape)
    if is_native(array):
        return array
    # The dtypes of ml_dtypes go in and out as ONNX stores them: those under 8 bits are packed.
    tensor = onnx.numpy_helper.from_array(array)
    held = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if held.tensor_size_in_bytes() != len(tensor.raw_data):
        raise InvalidArgument(f"ONNX Runtime lays out {array.dtype} in a way that is not known")
    ctypes.memmove(held.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return held


def _from_runtime(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_from_runtime, value))
    return arrays.normalize(value)[1] if _is_text(value) else value


def _from_memory(held: onnxruntime.OrtValue) -> Value:
    data = ctypes.string_at(held.data_ptr(), held.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=held.element_type(), dims=held.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
